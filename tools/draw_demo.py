"""Writes docs/prepare.svg: testdata/demo as `graphrewrite draw` shows it before and after."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADING_HEIGHT, GAP = 36, 24


def graphrewrite(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "graphrewrite", *map(str, arguments)], check=True)


def draw(model: Path, file: Path) -> tuple[int, int, str]:
    """The width, the height, and what is inside the svg element."""
    graphrewrite("draw", model, file, "--function=predict")
    found = re.search(
        r'<svg width="(\d+)pt" height="(\d+)pt".*?>(.*)</svg>', file.read_text(), re.S
    )
    return (
        int(found[1]),
        int(found[2]),
        re.sub(r'<!--.*?-->\n|<title>.*?</title>| id=".*?"', "", found[3]),
    )


def main() -> None:
    demo = ROOT / "testdata" / "demo"
    with tempfile.TemporaryDirectory() as scratch:
        prepared, file = Path(scratch, "prepared"), Path(scratch, "drawing.svg")
        graphrewrite("rewrite", demo, prepared)
        sides = {"Before": draw(demo, file), "After prepare": draw(prepared, file)}
    parts, left = [], 0
    for heading, (width, _, drawing) in sides.items():
        parts.append(
            f'<text x="{left + width // 2}" y="26" text-anchor="middle" font-size="18" '
            f'font-weight="bold" font-family="Helvetica,Arial,sans-serif">{heading}</text>\n'
            f'<g transform="translate({left} {HEADING_HEIGHT})">{drawing}</g>\n'
        )
        left += width + GAP
    height = HEADING_HEIGHT + max(height for _, height, _ in sides.values())
    (ROOT / "docs" / "prepare.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'viewBox="0 0 {left - GAP} {height}">\n<rect width="100%" height="100%" fill="white"/>\n'
        f"{''.join(parts)}</svg>\n",
        encoding="utf-8",
    )


if __name__ == "__main__":
    main()

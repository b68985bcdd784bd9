"""Writes docs/passes.md from the docstrings and options of the built-in passes.

python tools/generate_pass_reference.py [--check]
"""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from graphrewrite.passes.registry import PassTable
from graphrewrite.views.reference import Page, describe_step, sections_of

PAGE = Path(__file__).resolve().parent.parent / "docs" / "passes.md"
INTRODUCTION = """\
<!-- Written by tools/generate_pass_reference.py. Edit the docstring of the pass instead. -->

# Passes

The presets and passes that a [pipeline](command-line.md#pipelines) can name.
`graphrewrite passes NAME` prints one entry of this page. To add a pass, see
[Writing passes](writing-passes.md).

| Guarantee | What the model keeps |
| --- | --- |
| `exact` | The same values when nodes run where they are placed. It can still be trained. |
| `inference` | The same signature outputs, up to float rounding. |
| `approximate` | The same interface. Values move by an amount that the report states. |
| `edit` | Its interface or meaning changes, in the way that you ask for. |
"""


def format_manual(pages: Sequence[Page]) -> str:
    """The pages as Markdown: for each kind a table, and then its pages."""
    blocks = []
    for title, listed in sections_of(pages).items():
        rows = [(f"[`{p.name}`](#{p.name})", p.guarantee, p.summary) for p in listed]
        blocks += [f"## {title}", markdown_table(("Name", "Guarantee", "What it does"), rows)]
        blocks += map(markdown_page, listed)
    return "\n\n".join(blocks)


def markdown_page(page: Page) -> str:
    blocks = [f"### {page.name}", f"{page.summary} Guarantee: `{page.guarantee}`."]
    blocks.append(page.description)
    if page.steps:
        links = ", ".join(f"[`{name}`](#{name})" for name in page.steps)
        blocks.append(textwrap.fill(f"It runs: {links}.", 100))
    if page.options:
        rows = [
            (f"`{o.name}`", f"`{o.type}`", f"`{o.default}`" if o.default else "required", o.help)
            for o in page.options
        ]
        blocks.append(markdown_table(("Option", "Type", "Default", "Meaning"), rows))
    return "\n\n".join(filter(None, blocks))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/passes.md")
    args = parser.parse_args()
    pages = [describe_step(step) for _, step in sorted(PassTable().built_in.items())]
    text = f"{INTRODUCTION}\n{format_manual(pages)}\n"
    if not args.check:
        args.page.write_text(text, encoding="utf-8")
    elif not args.page.is_file() or args.page.read_text(encoding="utf-8") != text:
        sys.exit(f"{args.page} is out of date. Run tools/generate_pass_reference.py.")


if __name__ == "__main__":
    main()

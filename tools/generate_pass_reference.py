"""Writes docs/passes.md from the docstrings and options of the built-in passes.

python tools/generate_pass_reference.py [--check]
"""

import argparse
import sys
from pathlib import Path

from graphrewrite.passes.table import PassTable
from graphrewrite.views.reference import describe_step, format_manual

PAGE = Path(__file__).resolve().parent.parent / "docs" / "passes.md"
INTRODUCTION = """\
<!-- Written by tools/generate_pass_reference.py. Edit the docstring of the pass instead. -->

# Passes

A pipeline is a list of presets and passes, with options as Python literals:
`--passes="fold_device_index(device='CPU'),fold_branches"`. `graphrewrite passes NAME` prints one
entry of this page. To add a pass, see [Writing passes](writing-passes.md).

| Guarantee | What the model keeps |
| --- | --- |
| `exact` | The same values when nodes run where they are placed. It can still be trained. |
| `inference` | The same signature outputs, up to float rounding. |
| `edit` | Its interface or meaning changes, in the way that you ask for. |
"""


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

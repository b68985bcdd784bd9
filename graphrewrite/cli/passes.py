"""`graphrewrite passes [NAME]`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common
from graphrewrite.cli.common import Exit
from graphrewrite.passes.table import PassTable
from graphrewrite.pipeline.text import find_step
from graphrewrite.views.reference import describe_step, format_index, format_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a pass or preset to describe")
    common.add_json_flag(parser)


def run(args: argparse.Namespace) -> Exit:
    table = PassTable()
    steps = [find_step(args.name, table)] if args.name else table.values()
    pages = [describe_step(step) for step in steps]
    if args.json:
        common.print_json({"passes": [page.to_dict() for page in pages]})
    else:
        common.print_text(format_page(pages[0]) if args.name else format_index(pages))
    return Exit.OK

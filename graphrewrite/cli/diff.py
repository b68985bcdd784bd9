"""`graphrewrite diff A B`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.gc_pause import collector_paused
from graphrewrite.views.difference import compare
from graphrewrite.views.difference_text import format_difference

_STYLES = {r"^\S.*": "bold", r"^  -.*": "red", r"^  \+.*": "green", r"^  ~.*?:(?= |$)": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the model before")
    parser.add_argument("b", metavar="B", help="the model after")
    parser.add_argument("--all", action="store_true", help="list every change, uncut")
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the models") as say, collector_paused():
        a, b = common.load_model(args.a, args), common.load_model(args.b, args)
        say("Comparing")
        difference = compare(a, b)
    if args.json:
        common.print_json(difference.to_dict())
    else:
        terminal.show(format_difference(difference, in_full=args.all), _STYLES)
    return Exit.OK if difference.is_same else Exit.DIFFERENT

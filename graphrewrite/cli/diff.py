"""`graphrewrite diff A B`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit

_STYLES = {r"^\S.*": "bold", r"^  -.*": "red", r"^  \+.*": "green", r"^  ~.*?:(?= |$)": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the model before")
    parser.add_argument("b", metavar="B", help="the model after")
    parser.add_argument("--all", action="store_true", help="list every change, uncut")
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the models"):
        result = common.call(gr.diff, args)
    if args.json:
        common.print_json(result.to_dict())
    else:
        terminal.show(str(result), _STYLES)
    return Exit.OK if result.is_same else Exit.DIFFERENT

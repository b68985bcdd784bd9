"""`graphrewrite inspect MODEL`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.views.results import Inspection

_SUMMARY_STYLES = {r"^\S.{,12}": "bold cyan", r"(?<=^Unregistered  )(?!none$).*": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "--find",
        metavar="PATTERN",
        help="list the tensors with this in their address, or of this op; * and ? are wildcards",
    )
    view.add_argument("--function", metavar="NAME", help="print a function, one line for each node")
    view.add_argument("--nodes", action="store_true", help="print the whole model in that way")
    parser.add_argument(
        "--infer_shapes", action="store_true", help="with --find: ask TensorFlow for the shapes"
    )
    parser.add_argument("--all", action="store_true", help="cut no list short")
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the model"):
        result = common.call(gr.inspect, args)
    if isinstance(result, Inspection) and not args.json:
        terminal.show(result.format(terminal.page_width()), _SUMMARY_STYLES)
    else:
        common.print_result(result, args)
    return Exit.OK

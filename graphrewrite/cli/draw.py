"""`graphrewrite draw MODEL OUT`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.api.draw import DEFAULT_DEPTH
from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.views.drawing.collapsing import DEFAULT_MAX_VERTICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    parser.add_argument("output", metavar="OUT", help="a .svg, .png or .dot file")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--signature", metavar="KEY", help="default: serving_default, if it exists")
    part.add_argument("--function", metavar="NAME", help="draw one function")
    part.add_argument("--all", action="store_true", help="also what only saves or initializes")
    parser.add_argument("--around", metavar="NODE", help="draw only what is near a node or tensor")
    parser.add_argument(
        "--depth", type=int, metavar="N", help=f"how near, in edges (default: {DEFAULT_DEPTH})"
    )
    parser.add_argument(
        "--max_nodes",
        type=int,
        default=DEFAULT_MAX_VERTICES,
        metavar="N",
        help="collapse a larger graph by name scope (default: %(default)s)",
    )
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the model"):
        result = common.call(gr.draw, args)
    common.print_result(result, args)
    return Exit.OK

"""`graphrewrite bench A [B]`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.cli import common, measuring, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.measure.bench import DEFAULT_ROUNDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a model")
    parser.add_argument(
        "b", metavar="B", nargs="?", help="another, or an .onnx or .tflite file, to compare it with"
    )
    measuring.add_batch_size_flag(parser)
    parser.add_argument(
        "--rounds",
        type=int,
        default=DEFAULT_ROUNDS,
        metavar="N",
        help="how many fresh processes each model gets (default: %(default)s)",
    )
    measuring.add_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the models", is_long=True):
        result = common.call(gr.bench, args)
    common.print_result(result, args)
    return Exit.OK

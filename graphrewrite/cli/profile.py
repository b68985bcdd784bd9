"""`graphrewrite profile MODEL`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.cli import common, measuring, terminal
from graphrewrite.cli.common import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    measuring.add_batch_size_flag(parser)
    parser.add_argument(
        "--trace", metavar="FILE", help="also write one call's timeline, as JSON for Perfetto"
    )
    measuring.add_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the model"):
        result = common.call(gr.profile, args)
    common.print_result(result, args)
    return Exit.OK

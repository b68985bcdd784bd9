"""`graphrewrite reduce IN OUT`"""

from __future__ import annotations

import argparse
import contextlib
import sys

from graphrewrite.api.reduce import DEFAULT_SECONDS, reduce
from graphrewrite.cli import common, terminal, verify
from graphrewrite.cli.common import Exit
from graphrewrite.targets.registry import CONVERTERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser, "IN")
    parser.add_argument("output", metavar="OUT", help="where to write the small model")
    what = parser.add_argument_group("what fails").add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--passes",
        action=common.Once,
        metavar="TEXT",
        help="a pipeline, by an error or by other answers",
    )
    what.add_argument("--target", choices=list(CONVERTERS), help="the conversion to a runtime")
    what.add_argument(
        "--command",
        dest="shell_command",
        metavar="'CMD {}'",
        help="a shell command, by its exit code; {} stands for the model's path",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="N",
        help="when to stop, and write the smallest model so far (default: %(default)g)",
    )
    parser.add_argument("--signature", metavar="KEY", help="drop the other signatures first")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)
    verify.add_verify_flags(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    # What a plugin prints is no part of the result.
    with (
        terminal.progress("Reading the model", is_long=True),
        contextlib.redirect_stdout(sys.stderr),
    ):
        result = common.call(reduce, args, command=args.shell_command)
    common.print_result(result, args)
    return Exit.OK

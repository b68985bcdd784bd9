"""`graphrewrite check MODEL`"""

from __future__ import annotations

import argparse

from graphrewrite.api.check import TARGETS, check
from graphrewrite.cli import common
from graphrewrite.cli.common import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    parser.add_argument(
        "--target",
        choices=TARGETS,
        help="also list what would stop the model on such a host, in TF Serving or in a converter",
    )
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    result = common.call(check, args)
    common.print_result(result, args)
    return Exit.OK if result else Exit.DIFFERENT

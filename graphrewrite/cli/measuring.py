"""The flags that `bench`, `profile` and `tune` share."""

from __future__ import annotations

import argparse

from graphrewrite.cli import common
from graphrewrite.execution.options import DEFAULT_TIMEOUT


def add_batch_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch_size", type=int, metavar="N", help="default: that of the feeds, or else 1"
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--signature", metavar="KEY", help="what to call (default: serving_default)"
    )
    parser.add_argument(
        "--feeds",
        metavar="FILE",
        help="inputs as for verify, of which the first call is timed (default: generated)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the limit for a load, and for a few calls in a row (default: %(default)g)",
    )
    common.add_unsafe_flag(parser)
    common.add_json_flag(parser)
    common.add_model_flags(parser)

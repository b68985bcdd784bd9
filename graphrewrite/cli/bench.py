"""`graphrewrite bench A [B]`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common
from graphrewrite.cli.common import Exit
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Options
from graphrewrite.measure.bench import DEFAULT_ROUNDS, bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a model")
    parser.add_argument("b", metavar="B", nargs="?", help="another, to compare it with")
    parser.add_argument(
        "--signature", metavar="KEY", help="what to call (default: serving_default)"
    )
    parser.add_argument(
        "--feeds",
        metavar="FILE",
        help="inputs as for verify, of which the first call is timed (default: generated, batch 1)",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=DEFAULT_ROUNDS,
        metavar="N",
        help="how many fresh processes each model gets (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the limit for a load, and for a few calls in a row (default: %(default)g)",
    )
    parser.add_argument(
        "--allow_unsafe",
        action="store_true",
        help="run a model even if it touches files, Python or the network",
    )
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    options = Options(
        feeds=args.feeds,
        timeout=args.timeout,
        allow_unsafe=args.allow_unsafe,
        op_libraries=args.op_library,
    )
    result = bench(
        common.load_model(args.a, args),
        None if args.b is None else common.load_model(args.b, args),
        options,
        signature=args.signature,
        rounds=args.rounds,
        on_round=lambda number: common.print_message(f"Round {number + 1} of {args.rounds}"),
    )
    if args.json:
        common.print_json(result.to_dict())
    else:
        common.print_text(str(result))
    return Exit.OK

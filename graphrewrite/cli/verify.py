"""`graphrewrite verify A B`, or `graphrewrite verify A --feeds=FILE --expected=FILE`"""

from __future__ import annotations

import argparse
from typing import Any

from graphrewrite.cli import common
from graphrewrite.cli.common import Exit
from graphrewrite.execution.options import DEFAULT_TIMEOUT
from graphrewrite.verification.results import Outcome

EXITS = {
    Outcome.EQUAL: Exit.OK,
    Outcome.DIFFERENT: Exit.DIFFERENT,
    Outcome.UNVERIFIED: Exit.UNVERIFIED,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `verify`."""
    parser.add_argument("a", metavar="A", help="the model that is trusted")
    b = parser.add_argument(
        "b", metavar="B", help="the model, or .onnx or .tflite file, that should compute the same"
    )
    b.required = False  # With nargs="?", a flag between A and B would hide B before Python 3.12.
    parser.add_argument(
        "--expected", metavar="FILE", help="in place of B: the answers to --feeds, by output key"
    )
    parser.add_argument(
        "--shared",
        action="store_true",
        help="compare only the signatures and outputs that both have",
    )
    parser.add_argument(
        "--locate", action="store_true", help="name the first inner tensor that differs"
    )
    common.add_json_flag(parser)
    add_verify_flags(parser)
    common.add_model_flags(parser)


def add_verify_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that every command which verifies has."""
    group = parser.add_argument_group("verifying")
    group.add_argument(
        "--feeds",
        metavar="FILE",
        help="real inputs: .npz, JSON as in a predict request, tf.Examples or warm-up requests",
    )
    group.add_argument("--rtol", type=float, metavar="R", help="default: by the output's dtype")
    group.add_argument("--atol", type=float, metavar="A", help="default: R times its typical size")
    group.add_argument(
        "--min_cosine",
        type=float,
        metavar="C",
        help="judge floats by their cosine similarity, such as 0.999, and not by tolerance",
    )
    group.add_argument(
        "--min_top1",
        type=float,
        metavar="SHARE",
        help="judge scores and labels by how often the best class stays, such as 0.99",
    )
    group.add_argument("--seed", type=int, metavar="N", help="for generated inputs (default: 0)")
    group.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each load and each call (default: {DEFAULT_TIMEOUT:g})",
    )
    common.add_unsafe_flag(group)


def verify_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_verify_flags` that were given."""
    names = ("feeds", "rtol", "atol", "min_cosine", "min_top1", "seed", "timeout", "allow_unsafe")
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def run(args: argparse.Namespace) -> Exit:
    """Verifies, and prints the result."""
    # `rewrite` imports this module for its flags, and should not pay for the rest.
    from graphrewrite.api.verify import verify

    result = common.call(verify, args)
    common.print_result(result, args)
    return EXITS[result.outcome]

"""`graphrewrite tune IN OUT`"""

from __future__ import annotations

import argparse

import graphrewrite as gr
from graphrewrite.api.tune import DEFAULT_SECONDS
from graphrewrite.cli import common, measuring, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.measure.tune import DEFAULT_BATCH_SIZES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser, "IN")
    parser.add_argument(
        "output",
        metavar="OUT",
        help="for the fastest model; may end in .onnx or .tflite",
    )
    parser.add_argument(
        "--batch_sizes",
        action=common.Once,
        type=_sizes,
        metavar="N,...",
        help="the sizes that the model will get, which count equally "
        f"(default: those of the feeds, or {','.join(map(str, DEFAULT_BATCH_SIZES))})",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="N",
        help="for how long to search (default: %(default)g)",
    )
    parser.add_argument(
        "--allow_xla", action="store_true", help="also try XLA, which compiles for each new shape"
    )
    parser.add_argument(
        "--min_cosine",
        type=float,
        metavar="C",
        help="also try lower precision, if every row of --feeds keeps this cosine similarity",
    )
    parser.add_argument(
        "--min_top1",
        type=float,
        metavar="SHARE",
        help="also try lower precision, if this share of --feeds keeps its best class",
    )
    parser.add_argument(
        "--save_config",
        metavar="FILE",
        help="write the choice, for `rewrite --config` or `convert --config`",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    measuring.add_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    with terminal.progress("Reading the model", is_long=True):
        result = common.call(gr.tune, args)
    common.print_result(result, args)
    return Exit.OK


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",") if size.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of sizes, like 1,32") from None

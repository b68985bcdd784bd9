"""`graphrewrite convert IN OUT`"""

from __future__ import annotations

import argparse
import contextlib
import sys

from graphrewrite.api.convert import convert
from graphrewrite.cli import common, terminal, verify
from graphrewrite.cli.common import Exit
from graphrewrite.passes.registry import resolve_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser, "IN")
    parser.add_argument(
        "output", metavar="OUT", help="a file that ends in .onnx, .tflite, or .pb for OpenCV"
    )
    parser.add_argument(
        "--signature", metavar="KEY", help="default: the only one, or else serving_default"
    )
    parser.add_argument(
        "--passes",
        action=common.Once,
        metavar="TEXT",
        help="passes to run first, such as \"set_input_shapes(shapes={'x': [8, 100]})\"",
    )
    parser.add_argument(
        "--opset",
        type=int,
        metavar="N",
        help="for ONNX (default: the lowest from 17 on that has the model's ops)",
    )
    parser.add_argument(
        "--quantize",
        choices=("int8", "float16"),
        help="--feeds calibrate it; with --min_cosine or --min_top1, some layers may stay in float",
    )
    parser.add_argument("--config", metavar="FILE", help="repeat what `tune --save_config` wrote")
    parser.add_argument(
        "--preprocessing",
        metavar="DIR",
        help="write what the target has no ops for, such as parsing, as a SavedModel to run first",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)
    verify.add_verify_flags(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    progress = terminal.progress(f"Converting {args.model}", is_long=bool(args.quantize))
    # What a plugin prints is no part of the result.
    with progress, contextlib.redirect_stdout(sys.stderr):
        passes = resolve_pipeline(args.passes or "", plugins=args.plugins)
        result = common.call(convert, args, passes=passes)
    common.print_result(result, args)
    return verify.EXITS[result.verification.outcome]

"""Runs one suite of benchmarks, and prints Markdown tables.

    python tools/benchmark.py SUITE [--cache=FOLDER] ...

`SUITE --help` says what it measures.
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from stopwatch import Failure

# Each is a module of `benchmarks`, with `add_arguments(parser)` and `run(args)`.
SUITES = {
    "commands": "every command, from the command line and from Python",
    "passes": "every pass, from the command line and from Python",
    "startup": "whole processes, beside TensorFlow's own",
    "scale": "time and memory on graphs of 100,000 nodes and more",
    "checkpoint": "memory on a model that is too large for a protobuf",
    "serve": "served networks, beside TensorFlow's tools and ONNX Runtime",
    "applications": "public applications, served and in ONNX Runtime",
    "load": "the time to a served model's first answer, in both Python loaders",
    "recommenders": "served recommenders",
    "compress": "the size, accuracy and speed of compressed models",
    "batching": "what add_batching gains with concurrent callers",
    "fastest": "the speed, size and accuracy of what tune and convert --quantize write",
    "sinking": "what sink_into_branches gains",
    "jax_exports": "opened JAX exports, beside closed ones and those of TensorFlow",
}


def main(argv: list[str]) -> int | str | None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    layout = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(description=__doc__, **layout)
    suites = parser.add_subparsers(metavar="SUITE", required=True)
    for name, summary in SUITES.items():
        own = suites.add_parser(name, help=summary, **layout)
        if argv[:1] == [name]:  # Some import TensorFlow.
            suite = importlib.import_module(f"benchmarks.{name}")
            own.description = suite.__doc__
            own.add_argument("--cache", type=Path, help="a folder that keeps the built models")
            suite.add_arguments(own)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        args.cache = (args.cache or args.scratch / "cache").resolve()
        args.cache.mkdir(parents=True, exist_ok=True)
        try:
            return suite.run(args)
        except Failure as failure:
            return f"Failed: {failure}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

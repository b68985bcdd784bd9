"""Compares opened JAX exports with the closed ones, and with the same layers from TensorFlow.

The folder is one that tools/make_jax_models.py has filled. Each form of a model is loaded in a
fresh process, and the processes take turns, as in the suite `serve`. Exits with 1 if an answer
differs. `--check` also compares all three loaders at several batch sizes, and converts to ONNX.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import stopwatch
from make_jax_models import VOCABULARY

import graphrewrite as gr
from benchmarks.common import positive, print_header, print_row, rewrite
from benchmarks.serve import Contestant, check_answer, example_input, play_round

BATCH_SIZES = (1, 32)
CHECKED_BATCH_SIZES = (1, 2, 7, 33)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="keras_jax_*", help="a pattern for their names")
    parser.add_argument("--passes", default="serve(device='CPU')", help="what follows the opening")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--turns", type=positive, default=5)
    parser.add_argument("--check", action="store_true", help="check the models, and time nothing")


def run(args: argparse.Namespace) -> int:
    exports = sorted(args.folder.glob(args.models))
    if args.check:
        print_header("Model", "XLA ops left", "Loaders agree", "ONNX")
        return int(not all([check(export, args) for export in exports]))  # noqa: C419
    print_header("Model", "Measure", "Opened", "Speed against closed", "Against TensorFlow's")
    return int(not all([measure(export, args) for export in exports]))  # noqa: C419


def request(export: Path, batch_size: int) -> np.ndarray:
    x = example_input(export, (batch_size,))
    return x % VOCABULARY if x.dtype.kind == "i" else x


def check(export: Path, args: argparse.Namespace) -> bool:
    sys.path.insert(0, str(stopwatch.CHECKOUT))
    from tests.support.loaders import assert_same_results

    calls = [("serving_default", {"x": request(export, n)}) for n in CHECKED_BATCH_SIZES]
    left = 0
    for name, passes in (
        ("opened", "open_xla_modules"),
        ("served", f"open_xla_modules,{args.passes}"),
    ):
        path = rewrite(export, passes, args.scratch / f"{export.name}.{name}")
        left += sum(node.op.startswith("Xla") for graph in gr.load(path).graphs for node in graph)
        assert_same_results(export, path, calls, rtol=1e-4, atol=2e-5)
    conversion = gr.convert(export, args.scratch / f"{export.name}.onnx")
    print_row(export.name, left, "yes", "verified" if conversion else "failed")
    return bool(conversion) and not left


def measure(export: Path, args: argparse.Namespace) -> bool:
    def rewritten(name: str, source: Path, passes: str) -> Contestant:
        path = args.cache / f"{export.name}.{name}"
        return Contestant(name, path if path.exists() else rewrite(source, passes, path))

    opened = rewritten("opened", export, f"open_xla_modules,{args.passes}")
    others = [Contestant("closed", export)]
    twin = export.with_name(export.name.replace("keras_jax", "keras_tensorflow"))
    if twin != export and twin.exists():
        others.append(rewritten("tensorflow", twin, args.passes))
    contestants = [opened, *others]
    requests = {(size,): request(export, size) for size in BATCH_SIZES}
    for number in range(args.rounds):
        play_round(stopwatch.rotated(contestants, number), requests, args.turns)
    for one in others:
        for size, answer in one.answers.items() if not opened.failure else ():
            check_answer(one, answer, opened.answers[size])
    if failures := [f"{one.name}: {one.failure}" for one in contestants if one.failure]:
        print_row(export.name, "; ".join(failures))
        return False
    rows = {f"Batch of {size[0]}": [one.latency[size] for one in contestants] for size in requests}
    rows["First answer"] = [one.start for one in contestants]
    for title, (ours, *theirs) in rows.items():
        ratios = (f"{stopwatch.ratio(times, ours).wall:.2f}x" for times in theirs)
        print_row(export.name, title, f"{stopwatch.median(ours).wall * 1000:.2f} ms", *ratios)
    return True

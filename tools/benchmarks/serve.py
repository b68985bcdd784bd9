"""Compares `serve` with the export, with TensorFlow's own tools and with ONNX Runtime.

In each round, every contestant is loaded in a fresh process and answers one request. The processes
then take short turns at answering requests of each size, so that a change in the machine's speed
reaches all alike. A ratio is the median over pairs from the same round or turn. Other work on the
machine still distorts small models, whose threads then wait for a core.

Exits with 1 if `serve` fails or changes an answer; a missed target is only shown.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import keras_models
import numpy as np
import stopwatch
from stopwatch import Time, rotated, run_python

from benchmarks.common import (
    format_ratio,
    format_time,
    names_among,
    positive,
    print_header,
    print_row,
)
from benchmarks.serving_process import Failure, ServingProcess

PEERS = {
    "grappler": "Freeze + Grappler",
    "optimize_for_inference": "Freeze + `optimize_for_inference`",
    "onnxruntime": "ONNX Runtime",
}
TURN_SECONDS = 0.06
WARM_UP_SECONDS = 0.2
# Of the largest output. Folding weights moves these models by about a hundredth of that.
TOLERANCE = 1e-3

START_TARGETS = {"mobilenet_v2": 3, "resnet50": 3, "efficientnet_b0": 3}
# For each model, the leading dimensions of the requests that are timed, and the speedup to reach.
LATENCY_TARGETS = {
    "mobilenet_v2": {(1,): 1.1},
    "resnet50": {(1,): None},
    "efficientnet_b0": {(1,): 1.25},
    "convnext_tiny": {(1,): 2},
    "transformer": {(1, 16): 1.4, (8, 128): 1.15},
    "lstm": {(1,): 4, (32,): 0.95},
    "gru": {(1,): 2.5, (32,): 0.95},
    "masked_bilstm": {(1,): 2, (32,): 0.95},
}


@dataclass
class Contestant:
    """One form of a model, and the times measured for it."""

    name: str
    path: Path
    rewrite: list[Time] = field(default_factory=list)
    start: list[Time] = field(default_factory=list)
    latency: dict[tuple[int, ...], list[Time]] = field(default_factory=dict)
    answers: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)
    error: float = 0.0
    failure: str | None = None

    @contextlib.contextmanager
    def noting_failure(self):
        try:
            yield
        except Failure as failure:
            self.failure = str(failure)


def compare(model: str, args: argparse.Namespace, scratch: Path) -> list[Contestant]:
    """The export, `serve` and the peers, in this order."""
    with ServingProcess() as process:
        export = Contestant("export", process.call(keras_models.export, model, args.cache))
        requests = {
            size: process.call(example_input, export.path, size) for size in targets_of(model)
        }
    serve = Contestant("serve", scratch / f"{model}.serve")
    suffixes = {peer: "onnx" if peer == "onnxruntime" else peer for peer in args.peers}
    peers = [Contestant(p, args.cache / "peers" / f"{model}.{suffixes[p]}") for p in args.peers]
    contestants = [export, serve, *peers]

    # Fills the file cache for all, and graphrewrite's cache of TensorFlow's schema.
    run_python("-m", "graphrewrite", "rewrite", "--passes=", export.path, scratch / f"{model}.copy")
    (args.cache / "peers").mkdir(exist_ok=True)
    to_build = [peer for peer in peers if not (args.reuse_peers and peer.path.exists())]
    for number in range(args.rewrite_rounds):
        for one in working(rotated([serve, *to_build], number)):
            shutil.rmtree(one.path, ignore_errors=True)
            with one.noting_failure():
                words = rewrite_command(one, export.path, args.passes)
                one.rewrite.append(stopwatch.timed(functools.partial(run_python, *words)))

    for number in range(args.rounds):
        play_round(working(rotated(contestants, number)), requests, args.turns)
        if export.failure:
            sys.exit(f"The export of {model} does not run: {export.failure}")
        for one in working(contestants):
            for size, expected in export.answers.items():
                check_answer(one, one.answers[size], expected)
    return contestants


def targets_of(model: str) -> dict[tuple[int, ...], float | None]:
    return LATENCY_TARGETS[model.removesuffix("_keras2")]


def rewrite_command(one: Contestant, export: Path, passes: str) -> list:
    if one.name == "serve":
        return ["-m", "graphrewrite", "rewrite", f"--passes={passes}", export, one.path]
    if one.name == "onnxruntime":
        return ["-m", "graphrewrite", "convert", "--overwrite", export, one.path]
    return [Path(__file__).parent / "serve_peers.py", one.name, export, one.path]


def example_input(export: Path, leading: tuple[int, ...]) -> np.ndarray:
    import tensorflow as tf
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    [meta_graph] = parse_saved_model(str(export)).meta_graphs
    [info] = meta_graph.signature_def["serving_default"].inputs.values()
    shape = (*leading, *(dim.size for dim in info.tensor_shape.dim[len(leading) :]))
    return keras_models.random_input(tf.as_dtype(info.dtype).name, shape, np.random.default_rng(1))


def play_round(contestants: list[Contestant], requests: dict, turns: int) -> None:
    with contextlib.ExitStack() as stack:
        processes = {one.name: stack.enter_context(ServingProcess()) for one in contestants}
        for one in contestants:
            with one.noting_failure():
                one.start.append(
                    processes[one.name].start(one.path, next(iter(requests.values())))[0]
                )
        for size, value in requests.items():
            for one in working(contestants):
                with one.noting_failure():
                    one.answers[size] = processes[one.name].answer(value)
                    processes[one.name].latency(WARM_UP_SECONDS)
            for turn in range(turns):
                for one in working(rotated(contestants, turn)):
                    with one.noting_failure():
                        time = processes[one.name].latency(TURN_SECONDS)
                        one.latency.setdefault(size, []).append(time)


def check_answer(one: Contestant, answer: np.ndarray, expected: np.ndarray) -> None:
    if (answer.dtype, answer.shape) != (expected.dtype, expected.shape):
        one.failure = f"the answer is {answer.dtype} of shape {answer.shape}"
        return
    error = float(np.abs(answer - expected).max() / np.abs(expected).max())
    one.error = max(one.error, error)
    if not error <= TOLERANCE:  # NaN fails too.
        one.failure = f"the answer is off by {error:.2g} of the largest output"


def working(contestants: list[Contestant]) -> list[Contestant]:
    return [one for one in contestants if not one.failure]


def speed_row(contestants: list[Contestant], times_of: Callable, target: float | None) -> list:
    export, serve, *_ = contestants
    cells = [format_time(stopwatch.median(times_of(export)))]
    for one in contestants[1:]:
        if one.failure:
            cells.append("failed")
            continue
        ratio = stopwatch.ratio(times_of(export), times_of(one))
        cells.append(format_ratio(ratio, target if one is serve else None))
    return cells


def rewrite_cell(one: Contestant) -> str:
    if one.failure:
        return "failed"
    return format_time(stopwatch.median(one.rewrite)) if one.rewrite else "-"


def print_table(title: str, columns: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n{title}")
    print_header("Model", *columns)
    for model, cells in rows.items():
        print_row(model, *cells)


def print_report(
    results: dict[str, list[Contestant]], args: argparse.Namespace, load_average: float
) -> None:
    rewriters = [f"`{args.passes}`", *(PEERS[peer] for peer in args.peers)]
    print(
        f"TensorFlow {importlib.metadata.version('tensorflow')} on {os.cpu_count()} "
        f"{platform.machine()} cores. Rounds: {args.rounds} of loading and answering, "
        f"{args.rewrite_rounds} of rewriting. Load average before the run: {load_average:.1f}."
    )
    print_table(
        "Steady latency, as times faster than the export:",
        ["Export", *rewriters],
        {
            f"{model}, {' x '.join(map(str, size))}": speed_row(
                contestants, lambda one, size=size: one.latency[size], target
            )
            for model, contestants in results.items()
            for size, target in targets_of(model).items()
        },
    )
    print_table(
        "Load plus first answer, as times faster than the export:",
        ["Export", *rewriters],
        {
            model: speed_row(contestants, lambda one: one.start, START_TARGETS.get(model))
            for model, contestants in results.items()
        },
    )
    print_table(
        "Time of the rewrite, whole process:",
        rewriters,
        {model: list(map(rewrite_cell, contestants[1:])) for model, contestants in results.items()},
    )
    print_table(
        "Largest difference from the export's answer, as a share of its largest output:",
        rewriters,
        {
            model: ["failed" if one.failure else f"{one.error:.0e}" for one in contestants[1:]]
            for model, contestants in results.items()
        },
    )
    for model, contestants in results.items():
        for one in contestants:
            if one.failure:
                print(f"\n`{one.name}` failed on {model}: {one.failure}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", type=names_among(keras_models.MODELS), default=list(keras_models.MODELS))
    add("--peers", type=names_among(PEERS), default=list(PEERS))
    add("--passes", default="serve(device='CPU')", help="the pipeline to measure")
    add("--rounds", type=positive, default=3, help="how often each contestant is loaded")
    add("--turns", type=positive, default=12, help="how often it is timed in a round")
    add("--rewrite_rounds", type=positive, default=1, help="how often each rewrite is timed")
    add("--reuse_peers", action="store_true", help="take the peers from the cache, untimed")


def run(args: argparse.Namespace) -> int:
    results, load_average = {}, os.getloadavg()[0]
    for model in args.models:
        print(f"Measuring {model}", file=sys.stderr)
        results[model] = compare(model, args, args.scratch)
    print_report(results, args, load_average)
    return int(any(serve.failure for _, serve, *_ in results.values()))

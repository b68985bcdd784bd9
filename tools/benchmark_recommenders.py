"""Times recommenders before and after `serve`, with ONNX Runtime beside them where it runs.

    python tools/benchmark_recommenders.py [--models=hashed_columns] [--count=100] [--cache=FOLDER]

The export and its rewrites are loaded in one process, each in a Session, and answer the same
requests through a callable, in alternating turns. A ratio is the median over the turns.

Prints Markdown. Exits with 1 if an answer changes; a missed target is only shown.
"""

import argparse
import functools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from recommender_models import MODELS

import graphrewrite as gr

TURN_SECONDS = 0.05
TARGETS = {  # By batch size, for 100 features.
    "hashed_columns": {1: 5, 32: 1.8, 256: 1},
    "mixed_columns": {1: 3, 32: 1.5, 256: 1},
    "keras_hashing": {1: 3, 32: 1.7, 256: 0.95},
}

Request = dict[str, np.ndarray]
Contestant = Callable[[Request], Callable[[], list[np.ndarray]]]
"""Takes a request, and returns the call that answers it."""


def in_session(folder: Path) -> Contestant:
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.compat.v1.Session(graph=tf.Graph())
    meta_graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(folder))
    signature = meta_graph.signature_def["serving_default"]
    keys = sorted(signature.inputs)
    options = CallableOptions(
        feed=[signature.inputs[key].name for key in keys],
        fetch=[info.name for info in signature.outputs.values()],
    )
    # The public `make_callable` looks up each feed in Python on every call.
    call = session._make_callable_from_options(options)
    return lambda request: functools.partial(call, *(request[key] for key in keys))


def in_onnx_runtime(export: Path) -> Contestant:
    import onnxruntime

    path = export.with_suffix(".onnx")
    if not path.exists():
        command = ["-m", "tf2onnx.convert", f"--saved-model={export}", f"--output={path}"]
        command.append("--signature_def=serving_default")
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    # Its idle threads would otherwise take the cores during the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda request: functools.partial(session.run, None, request)


def seconds_per_call(call: Callable[[], object]) -> float:
    times = []
    deadline = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < deadline:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(contestants: list[Contestant], request: Request, turns: int) -> tuple[float, list[float]]:
    """The first contestant's seconds, and how many times as fast each of the others is."""
    calls = [contestant(request) for contestant in contestants]
    expected, *answers = (call()[0] for call in calls)
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-4 * np.abs(expected).max())
    rows = [list(map(seconds_per_call, calls)) for _ in range(turns + 1)][1:]
    ratios = [statistics.median(row[0] / row[i] for row in rows) for i in range(1, len(calls))]
    return statistics.median(row[0] for row in rows), ratios


def measure(name: str, args: argparse.Namespace, scratch: Path) -> None:
    model = MODELS[name](count=args.count, rows=args.rows)
    export = (args.cache or scratch) / f"{name}_{args.count}x{args.rows}"
    if not export.exists():
        model.export(export)
    contestants = [in_session(export)]
    for number, passes in enumerate(args.passes):
        rewritten = gr.load(export)
        gr.run(rewritten, passes)
        gr.save(rewritten, scratch / f"{name}.{number}")
        contestants.append(in_session(scratch / f"{name}.{number}"))
    if model.runs_in_onnx_runtime:
        contestants.append(in_onnx_runtime(export))
    for batch_size in args.batch_sizes:
        request = model.request(batch_size, np.random.default_rng(0))
        seconds, ratios = race(contestants, request, args.turns)
        cells = [f"{ratio:.2f}x" for ratio in ratios] + ["-"] * (not model.runs_in_onnx_runtime)
        target = TARGETS.get(name, {}).get(batch_size, 0)
        if args.count == 100 and ratios[0] < target:
            cells[0] += f" (misses {target})"
        print_row([name, str(batch_size), f"{seconds * 1000:.2f} ms", *cells])


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", type=lambda text: text.split(","), default=list(MODELS))
    add("--count", type=int, default=100, help="the number of features")
    add("--rows", type=int, default=2000, help="the rows of each table")
    add("--batch_sizes", type=lambda text: list(map(int, text.split(","))), default=[1, 32, 256])
    add("--passes", action="append", help="a pipeline to measure; may be repeated")
    add("--turns", type=int, default=15)
    add("--cache", type=Path, help="a folder that keeps the exports")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in MODELS]:
        parser.error(f"unknown models {unknown}; choose from {', '.join(MODELS)}")
    args.passes = args.passes or ["serve(device='CPU')"]
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)  # Each feature column says that it is deprecated.
    columns = ["Batch", "Export", *(f"`{passes}`" for passes in args.passes), "ONNX Runtime"]
    print_row(["Model", *columns])
    print_row(["---", *["---:"] * len(columns)])
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            measure(name, args, Path(scratch))


if __name__ == "__main__":
    main()

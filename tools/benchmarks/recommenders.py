"""Times recommenders before and after `serve`, with ONNX Runtime beside them where it runs.

The export and its rewrites are loaded in one process, each in a Session, and answer the same
requests through a callable.

Exits with 1 if an answer changes; a missed target is only shown.
"""

import argparse
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import stopwatch

from benchmarks.common import (
    format_ratio,
    format_time,
    names_among,
    positive,
    print_header,
    print_row,
    rewrite,
)
from benchmarks.recommender_models import MODELS
from benchmarks.serving_process import load_callable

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
    call, keys = load_callable(folder)
    return lambda request: functools.partial(call, *(request[key] for key in keys))


def in_onnx_runtime(export: Path) -> Contestant:
    import onnxruntime

    path = export.with_suffix(".onnx")
    if not path.exists():
        command = ["-m", "tf2onnx.convert", f"--saved-model={export}", f"--output={path}"]
        command.append("--signature_def=serving_default")
        stopwatch.run_python(*command)
    options = onnxruntime.SessionOptions()
    # Its idle threads would otherwise take the cores during the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda request: functools.partial(session.run, None, request)


def race(contestants: list[Contestant], request: Request, turns: int) -> list[list[stopwatch.Time]]:
    """The times of each contestant, once all are seen to give the first one's answer."""
    calls = [contestant(request) for contestant in contestants]
    expected, *answers = (call()[0] for call in calls)
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-4 * np.abs(expected).max())
    timers = [functools.partial(stopwatch.per_call, c, TURN_SECONDS, least=1) for c in calls]
    return stopwatch.in_turns(timers, turns)


def measure(name: str, args: argparse.Namespace) -> None:
    model = MODELS[name](count=args.count, rows=args.rows)
    export = args.cache / f"{name}_{args.count}x{args.rows}"
    if not export.exists():
        model.export(export)
    contestants = [in_session(export)]
    for number, passes in enumerate(args.passes):
        contestants.append(in_session(rewrite(export, passes, args.scratch / f"{name}.{number}")))
    if model.runs_in_onnx_runtime:
        contestants.append(in_onnx_runtime(export))
    for batch_size in args.batch_sizes:
        request = model.request(batch_size, np.random.default_rng(0))
        before, first, *others = race(contestants, request, args.turns)
        target = TARGETS.get(name, {}).get(batch_size) if args.count == 100 else None
        cells = [
            format_time(stopwatch.median(before)),
            format_ratio(stopwatch.ratio(before, first), target),
        ]
        cells += [format_ratio(stopwatch.ratio(before, each)) for each in others]
        print_row(name, batch_size, *cells, *["-"] * (not model.runs_in_onnx_runtime))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", type=names_among(MODELS), default=list(MODELS))
    add("--count", type=int, default=100, help="the number of features")
    add("--rows", type=int, default=2000, help="the rows of each table")
    add("--batch_sizes", type=lambda text: list(map(int, text.split(","))), default=[1, 32, 256])
    add("--passes", action="append", help="a pipeline to measure; may be repeated")
    add("--turns", type=positive, default=15)


def run(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)  # Each feature column says that it is deprecated.
    args.passes = args.passes or ["serve(device='CPU')"]
    print_header("Model", "Batch", "Export", *(f"`{each}`" for each in args.passes), "ONNX Runtime")
    for name in args.models:
        measure(name, args)

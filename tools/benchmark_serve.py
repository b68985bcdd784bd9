"""Compares `serve` with the export and with two recipes made of TensorFlow's own tools.

    python tools/benchmark_serve.py [--models=lstm,resnet50] [--rounds=3] [--cache=FOLDER]

In each round, every contestant is loaded in a fresh process with the Session loader and answers
one request of batch 1. The processes then take short turns at answering, so that a change in the
machine's speed reaches all alike. A ratio is the median over pairs from the same round or turn.
Other work on the machine still distorts small models, whose threads then wait for a core.

Prints Markdown. Exits with 1 if `serve` fails or changes an answer; a missed target is only shown.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import keras_models
import numpy as np
from serving_process import Failure, ServingProcess

PEERS = ("grappler", "optimize_for_inference")
TURNS = 12
TURN_SECONDS = 0.06
WARM_UP_SECONDS = 0.2
# Of the largest output. Folding weights moves these models by about a hundredth of that.
TOLERANCE = 1e-3

START_TARGETS = {"mobilenet_v2": 3, "resnet50": 3, "efficientnet_b0": 3}
LATENCY_TARGETS = {"mobilenet_v2": 1.1, "efficientnet_b0": 1.25, "convnext_tiny": 2}
LATENCY_TARGET_AGAINST_PEERS = 1 / 1.03


@dataclass
class Contestant:
    """One form of a model, and the seconds measured for it."""

    name: str
    path: Path
    rewrite: list[float] = field(default_factory=list)
    start: list[float] = field(default_factory=list)
    latency: list[float] = field(default_factory=list)
    answer: np.ndarray | None = None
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
        value = process.call(example_input, export.path)
    serve = Contestant("serve", scratch / f"{model}.serve")
    peers = [Contestant(peer, args.cache / "peers" / f"{model}.{peer}") for peer in PEERS]
    contestants = [export, serve, *peers]

    ours = ["-m", "graphrewrite", "rewrite", f"--passes={args.passes}"]
    # Fills the file cache for all, and graphrewrite's cache of TensorFlow's schema.
    run_python(*ours[:-1], "--passes=", export.path, scratch / f"{model}.copy")
    to_build = [peer for peer in peers if not (args.reuse_peers and peer.path.exists())]
    for number in range(args.rewrite_rounds):
        for one in working(rotated([serve, *to_build], number)):
            command = ours if one is serve else [Path(__file__).parent / "serve_peers.py", one.name]
            shutil.rmtree(one.path, ignore_errors=True)
            with one.noting_failure():
                one.rewrite.append(run_python(*command, export.path, one.path))

    for number in range(args.rounds):
        play_round(working(rotated(contestants, number)), value)
        if export.failure:
            sys.exit(f"The export of {model} does not run: {export.failure}")
        for one in working(contestants):
            check_answer(one, export.answer)
    return contestants


def example_input(export: Path) -> np.ndarray:
    import tensorflow as tf
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    [meta_graph] = parse_saved_model(str(export)).meta_graphs
    [info] = meta_graph.signature_def["serving_default"].inputs.values()
    shape = (1, *(dim.size for dim in info.tensor_shape.dim[1:]))
    return keras_models.random_input(tf.as_dtype(info.dtype).name, shape, np.random.default_rng(1))


def run_python(*arguments) -> float:
    """The seconds that the whole process takes."""
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode:
        last_words = result.stderr.strip().rpartition("\n")[2][:300]
        raise Failure(f"exit status {result.returncode}: {last_words}")
    return time.perf_counter() - start


def play_round(contestants: list[Contestant], value: np.ndarray) -> None:
    with contextlib.ExitStack() as stack:
        processes = {one.name: stack.enter_context(ServingProcess()) for one in contestants}
        for one in contestants:
            with one.noting_failure():
                seconds, one.answer = processes[one.name].start(one.path, value)
                one.start.append(seconds)
                processes[one.name].latency(WARM_UP_SECONDS)
        for turn in range(TURNS):
            for one in working(rotated(contestants, turn)):
                with one.noting_failure():
                    one.latency.append(processes[one.name].latency(TURN_SECONDS))


def check_answer(one: Contestant, expected: np.ndarray) -> None:
    if (one.answer.dtype, one.answer.shape) != (expected.dtype, expected.shape):
        one.failure = f"the answer is {one.answer.dtype} of shape {one.answer.shape}"
        return
    error = float(np.abs(one.answer - expected).max() / np.abs(expected).max())
    one.error = max(one.error, error)
    if not error <= TOLERANCE:  # NaN fails too.
        one.failure = f"the answer is off by {error:.2g} of the largest output"


def working(contestants: list[Contestant]) -> list[Contestant]:
    return [one for one in contestants if not one.failure]


def rotated(items: list, steps: int) -> list:
    return items[steps % len(items) :] + items[: steps % len(items)]


def speedup(one: Contestant, baseline: Contestant, figure: str) -> float:
    pairs = zip(getattr(baseline, figure), getattr(one, figure), strict=True)
    return statistics.median(theirs / ours for theirs, ours in pairs)


def judged(ratio: float, target: float | None) -> str:
    missed = target is not None and ratio < target
    return f"{ratio:.2f}x (misses {target:.3g})" if missed else f"{ratio:.2f}x"


def speed_row(contestants, figure, target, target_against_peers) -> list[str]:
    export, serve, *peers = contestants
    cells = [f"{statistics.median(getattr(export, figure)) * 1000:.1f} ms"]
    for one in (serve, *peers):
        own_target = target if one is serve else None
        cells.append("failed" if one.failure else judged(speedup(one, export, figure), own_target))
    if serve.failure or not working(peers):
        return [*cells, "-"]
    against_best = min(speedup(serve, peer, figure) for peer in working(peers))
    return [*cells, judged(against_best, target_against_peers)]


def rewrite_row(contestants) -> list[str]:
    _, serve, grappler, _ = contestants
    cells = [
        "failed"
        if one.failure
        else f"{statistics.median(one.rewrite):.1f} s"
        if one.rewrite
        else "-"
        for one in contestants[1:]
    ]
    comparable = grappler.rewrite and not (serve.failure or grappler.failure)
    return [*cells, judged(speedup(serve, grappler, "rewrite"), 1) if comparable else "-"]


def print_table(title: str, columns: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n{title}\n")
    lines = [["Model", *columns], ["---", *["---:"] * len(columns)]]
    for cells in lines + [[model, *cells] for model, cells in rows.items()]:
        print(f"| {' | '.join(cells)} |")


def print_report(
    results: dict[str, list[Contestant]], args: argparse.Namespace, load_average: float
) -> None:
    rewriters = [f"`{args.passes}`", "Freeze + Grappler", "Freeze + `optimize_for_inference`"]
    print(
        f"TensorFlow {importlib.metadata.version('tensorflow')} on {os.cpu_count()} "
        f"{platform.machine()} cores. Rounds: {args.rounds} of loading and answering, "
        f"{args.rewrite_rounds} of rewriting. Load average before the run: {load_average:.1f}."
    )
    for title, figure, targets, target_against_peers in (
        ("Load plus first answer", "start", START_TARGETS, 1),
        ("Steady latency", "latency", LATENCY_TARGETS, LATENCY_TARGET_AGAINST_PEERS),
    ):
        print_table(
            f"{title}, as times faster than the export:",
            ["Export", *rewriters, "Against the best peer"],
            {
                model: speed_row(contestants, figure, targets.get(model), target_against_peers)
                for model, contestants in results.items()
            },
        )
    print_table(
        "Time of the rewrite, whole process:",
        [*rewriters, "Against freeze + Grappler"],
        {model: rewrite_row(contestants) for model, contestants in results.items()},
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", type=lambda text: text.split(","), default=list(keras_models.MODELS))
    add("--passes", default="serve", help="the pipeline to measure")
    add("--rounds", type=int, default=3, help="how often each contestant is loaded")
    add("--rewrite_rounds", type=int, default=1, help="how often each rewrite is timed")
    add("--cache", type=Path, help="a folder that keeps the exports and the peers' results")
    add("--reuse_peers", action="store_true", help="take the peers from the cache, untimed")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in keras_models.MODELS]:
        parser.error(f"unknown models {unknown}; choose from {', '.join(keras_models.MODELS)}")
    if min(args.rounds, args.rewrite_rounds) < 1:
        parser.error("at least one round is needed")
    return args


def main() -> int:
    args = parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    results, load_average = {}, os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as scratch:
        args.cache = args.cache or Path(scratch)
        for model in args.models:
            print(f"Measuring {model}", file=sys.stderr)
            results[model] = compare(model, args, Path(scratch))
    print_report(results, args, load_average)
    return int(any(serve.failure for _, serve, *_ in results.values()))


if __name__ == "__main__":
    sys.exit(main())

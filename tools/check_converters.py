"""Prints the tables of docs/converters.md: what converts, and how fast the ONNX files are.

    python tools/check_converters.py --cache=FOLDER                # applications and corpus
    python tools/check_converters.py --cache=FOLDER --models=ranker,spliceai --targets=onnx

The applications are those of `tools/benchmark.py applications`, and FOLDER is its cache. The corpus
is the models in GRAPHREWRITE_CORPUS that run and keep no state. A model counts as converted only if
its runtime gives TensorFlow's answers, with its preprocessing split off if need be. Results stay in
--results, so a run that was interrupted goes on where it stopped.
"""

import argparse
import contextlib
import functools
import json
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import stopwatch
from applications.prepare import MANIFEST, SIGNATURE, prepare
from benchmarks.common import names_among, print_header, print_row

import graphrewrite as gr
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.runtime.worker.other_runtimes import OnnxFile
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.targets import refusals
from tests.support import corpus

TARGETS = {"onnx": "ONNX", "tflite": "TFLite", "pb": "OpenCV"}
CORPUS = {f"corpus-{name}": e for name, e in corpus.ENTRIES.items() if e["run"] == "plain"}
_TURNS, _TURN_SECONDS = 9, 0.03
_resources = contextlib.ExitStack()


class Subject(NamedTuple):
    model: gr.Model
    signature: str | None
    feeds: list[dict[str, np.ndarray]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everything = [*MANIFEST, *CORPUS]
    parser.add_argument("--cache", type=Path, required=True, help="where the applications are kept")
    parser.add_argument("--results", type=Path, help="a folder for the files and the results")
    parser.add_argument("--models", type=names_among(everything), default=everything)
    parser.add_argument("--targets", type=names_among(TARGETS), default=["onnx", "tflite"])
    parser.add_argument("--max_mb", type=float, default=np.inf, help="leaves larger models out")
    parser.add_argument("--jobs", type=int, default=1, help="conversions at a time")
    parser.add_argument("--no_speed", action="store_true", help="prints the coverage alone")
    args = parser.parse_args()
    for name in MANIFEST.keys() & args.models:
        prepare(name, args.cache)
    sizes = {name: _megabytes(name, args.cache) for name in args.models}
    names = sorted((name for name in sizes if sizes[name] <= args.max_mb), key=sizes.get)
    with tempfile.TemporaryDirectory() as scratch:
        args.results = args.results or Path(scratch)
        args.results.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.jobs, context, initializer=_keep_a_worker) as pool:
            outcomes = pool.map(functools.partial(convert, args), names)
            results = dict(zip(names, outcomes, strict=True))
        print_coverage(results, args.targets)
        if "onnx" in args.targets and not args.no_speed:
            print_speed([name for name in names if name in MANIFEST], args)


def _keep_a_worker() -> None:
    _resources.enter_context(shared_worker())


def _megabytes(name: str, cache: Path) -> float:
    path = cache / name if name in MANIFEST else corpus.path(CORPUS[name])
    return sum(file.stat().st_size for file in (path, *path.rglob("*"))) / 1e6


def _subject(name: str, cache: Path) -> Subject:
    if name in MANIFEST:
        return Subject(gr.load(cache / name), SIGNATURE, _requests(cache / name))
    entry = CORPUS[name]
    model, calls = corpus.load(entry), corpus.calls(entry)
    key = min(model.signatures, key=lambda key: key != SIGNATURE, default=None)
    _, feeds = calls[key] if key else next(iter(calls.values()))
    return Subject(model, key, [feeds] if feeds else [])


def _requests(export: Path) -> list[dict[str, np.ndarray]]:
    """One for each batch size that the application has."""
    return [
        {k: v.astype(object) if v.dtype.kind == "S" else v for k, v in np.load(file).items()}
        for file in sorted(export.glob("feeds_[0-9]*"))
    ]


def convert(args: argparse.Namespace, name: str) -> dict[str, dict]:
    """The outcome for each target. It is empty for a model that keeps state."""
    model, signature, _ = subject = _subject(name, args.cache)
    entry = interface_of(model).entries.get(signature)
    if entry and Scope.of(model, [entry]).updated_variables:
        return {}
    results = {}
    for target in args.targets:
        output = args.results / f"{name}.{target}"
        record = Path(f"{output}.json")
        if not record.exists():
            record.write_text(json.dumps(_outcome(subject, output)))
        results[target] = json.loads(record.read_text())
        print(f"{name} to {target}: {results[target]}", file=sys.stderr, flush=True)
    alone = args.results / f"{name}.alone.onnx"
    is_whole = results.get("onnx", {}).get("converts") and not results["onnx"]["is_split"]
    if name in MANIFEST and is_whole and not (args.no_speed or alone.exists()):
        _convert_alone(args.cache / name, alone)
    return results


def _outcome(subject: Subject, output: Path) -> dict:
    try:
        with mock.patch.object(refusals, "_remedies", lambda *_, **__: iter(())):  # To save time.
            result = gr.convert(
                subject.model,
                output,
                signature=subject.signature,
                feeds=subject.feeds or None,
                preprocessing=f"{output}.preprocessing",
                overwrite=True,
            )
    except Exception as error:  # A bug is one more cause, and does not end the run.
        lines = str(error).splitlines()
        causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return {"converts": False, "cause": [*causes, *lines, repr(error)][0]}
    if not result:
        found = result.verification
        return {"converts": False, "cause": (found.differences or found.obstacles)[0]}
    is_pinned = any("pinned to 1" in note for note in result.verification.notes)
    return {"converts": True, "is_split": bool(result.preprocessing), "is_pinned": is_pinned}


def _convert_alone(export: Path, output: Path) -> None:
    """As `python -m tf2onnx.convert` does. It leaves an empty file if that fails."""
    from tf2onnx import convert

    words = ["", f"--saved-model={export}", f"--signature_def={SIGNATURE}", f"--output={output}"]
    quicker = {"TF2ONNX_CATCH_ERRORS": "FALSE"}  # The same file, without copies of the graph.
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.dict(os.environ, quicker),
        mock.patch("tf2onnx.verbose_logging.basicConfig"),
        contextlib.suppress(Exception),
    ):
        convert.main()
    output.touch()


def print_coverage(results: dict[str, dict], targets: list[str]) -> None:
    print_header("Models", "Target", "Convert", "With `--preprocessing`", "Only at batch 1")
    for title, group in (("Applications", MANIFEST), ("Corpus", CORPUS)):
        for target in targets:
            own = [results[name][target] for name in group if results.get(name)]
            count, split, pinned = (
                sum(each.get(key, False) for each in own)
                for key in ("converts", "is_split", "is_pinned")
            )
            if own:
                share = f"{count} of {len(own)} ({count / len(own):.0%})"
                print_row(title, TARGETS[target], share, split, pinned)
    print_header("Not converted", "Target", "Cause")
    for name, outcomes in sorted(results.items()):
        if not outcomes:
            print_row(name, "Not counted", "It keeps state")
        for target, outcome in outcomes.items():
            if not outcome["converts"]:
                print_row(name, TARGETS[target], outcome["cause"][:160].replace("|", "/"))


def print_speed(names: list[str], args: argparse.Namespace) -> None:
    print_header("Application", "Batch", "tf2onnx alone, ms", "Speed-up of `convert`")
    means = []
    for name in sorted(names):
        rows = list(_timings(name, args))
        for batch, seconds, gain in rows:
            print_row(name, batch, f"{seconds * 1e3:.3g}", f"{gain:.2f}")
        means += [statistics.geometric_mean(gain for *_, gain in rows)] if rows else []
    if means:
        print_row(
            f"**Geometric mean** ({len(means)})", "", "", f"{statistics.geometric_mean(means):.2f}"
        )


def _timings(name: str, args: argparse.Namespace) -> Iterator[tuple[int, float, float]]:
    """For each request that both files answer: the batch size, tf2onnx's time, and our gain."""
    paths = [args.results / f"{name}{kind}.onnx" for kind in (".alone", "")]
    if not all(path.exists() for path in paths):
        return
    with contextlib.suppress(Exception):  # tf2onnx's file may not load or run.
        files = [OnnxFile(str(path)) for path in paths]
        for feeds in _requests(args.cache / name):
            lowered = {key.lower(): value for key, value in feeds.items()}  # As tf2onnx has them.
            calls = [file.bind(lowered | feeds) for file in files]
            turns = [
                functools.partial(stopwatch.per_call, c, _TURN_SECONDS, least=1) for c in calls
            ]
            theirs, ours = stopwatch.in_turns(turns, _TURNS)
            batch = max(len(value) for value in feeds.values() if value.ndim)
            yield batch, stopwatch.median(theirs).wall, stopwatch.ratio(theirs, ours).wall


if __name__ == "__main__":
    main()

"""Times public applications as exported, as rewritten, and in ONNX Runtime.

The first run fetches them into the cache. No rewrite may be designed on one that is held out.
"""

import argparse
import functools
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import stopwatch
import tensorflow as tf
from applications.prepare import MANIFEST, SIGNATURE, prepare

from benchmarks.common import names_among, print_header, print_row, rewrite
from benchmarks.serving_process import load_callable

_TOLERANCE = 1e-3  # Of an output's largest value.
_TURN_SECONDS = 0.03
_MIN_TURNS = 3

Gains = tuple[float | str, float | str]  # Ours and ONNX Runtime's; a text says why there is none.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=names_among(MANIFEST), default=list(MANIFEST))
    parser.add_argument("--passes", default="serve(device='CPU')")
    parser.add_argument("--tune", metavar="FLAGS", help="times what `tune` writes with these flags")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument("--one_request", action="store_true", help="times no batches")
    parser.add_argument("--no_onnx", action="store_true", help="leaves ONNX Runtime out")
    parser.add_argument(
        "--converter",
        type=Path,
        default=stopwatch.CHECKOUT,
        help="the checkout whose `convert` writes the ONNX files that the cache lacks",
    )


def run(args: argparse.Namespace) -> str | None:
    tf.get_logger().setLevel("ERROR")
    print_header("Application", "Batch", "Export, ms", "Rewritten", "ONNX Runtime")
    rows: dict[str, list[Gains]] = {}
    for name in sorted(args.models, key=lambda name: MANIFEST[name]["held_out"]):
        prepare(name, args.cache)
        title = name + " (held out)" * MANIFEST[name]["held_out"]
        for batch, seconds, gains in _measure(args.cache / name, args):
            print_row(title, batch, f"{seconds * 1e3:.3g}", *map(_cell, gains))
            rows.setdefault(name, []).append(gains)
    for title, kinds in (("Profiled", {False}), ("Held out", {True}), ("All", {False, True})):
        _print_means(title, {n: own for n, own in rows.items() if MANIFEST[n]["held_out"] in kinds})
    wrong = [name for name, own in rows.items() if any(ours == "differs" for ours, _ in own)]
    return f"These differ from their exports: {', '.join(wrong)}" if wrong else None


def _measure(export: Path, args: argparse.Namespace) -> Iterator[tuple[int, float, Gains]]:
    """For each request: its batch size, the export's seconds, and the speed-ups."""
    files = {int(path.stem.removeprefix("feeds_")): path for path in export.glob("feeds_[0-9]*")}
    batches = [1] if args.one_request else sorted(files)
    onnx = None if args.no_onnx else _in_onnx_runtime(export, args.converter)
    out = args.scratch / export.name
    if args.tune is None:
        rewrite(export, args.passes, out)
    else:
        words = ["tune", export, out, f"--feeds={files[1]}", *shlex.split(args.tune)]
        stopwatch.run_python("-m", "graphrewrite", *words)
    sessions = [load_callable(path) for path in (export, out)]
    shutil.rmtree(out)
    for batch in batches:
        feeds = {
            key: value.astype(object) if value.dtype.kind == "S" else value
            for key, value in np.load(files[batch]).items()
        }
        calls = [functools.partial(call, *map(feeds.get, keys)) for call, keys in sessions]
        if onnx:
            outputs = sorted(each.name for each in onnx.get_outputs())
            needed = {each.name: feeds[each.name] for each in onnx.get_inputs()}
            calls.append(functools.partial(onnx.run, outputs, needed))
        expected, *answers = (call() for call in calls)
        before, *after = in_turns(calls, args.seconds / len(batches))
        gains = [
            stopwatch.ratio(before, times).wall if _agree(expected, answer) else "differs"
            for times, answer in zip(after, answers, strict=True)
        ]
        yield batch, stopwatch.median(before).wall, (gains[0], gains[1] if onnx else "")


def plain_onnx_file(export: Path, converter: Path) -> Path:
    """The ONNX file is kept for later runs, and so is a refusal."""
    path = export.parent / "onnx" / f"{export.name}.onnx"
    refusal = path.with_suffix(".refused")
    if not path.exists() and not refusal.exists():
        path.parent.mkdir(exist_ok=True)
        words = [export, path, f"--signature={SIGNATURE}", f"--feeds={export / 'feeds_1.npz'}"]
        try:
            stopwatch.run_python("-m", "graphrewrite", "convert", *words, checkout=converter)
        except stopwatch.Failure as failure:
            refusal.write_text(str(failure))
    return path


def _in_onnx_runtime(export: Path, converter: Path) -> onnxruntime.InferenceSession | None:
    path = plain_onnx_file(export, converter)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Its idle threads would spin during the turns of the others.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options) if path.exists() else None


def in_turns(calls: list, seconds: float) -> list[list[stopwatch.Time]]:
    turns = [functools.partial(stopwatch.per_call, call, _TURN_SECONDS, least=1) for call in calls]
    one_round = stopwatch.timed(lambda: [turn() for turn in turns]).wall
    return stopwatch.in_turns(turns, max(_MIN_TURNS, int(seconds / one_round)), warm_up=False)


def _agree(expected: list, actual: list) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.dtype.kind != "f" or a.shape != b.shape:
            return np.array_equal(a, b)
        return np.allclose(a, b, rtol=0, atol=_TOLERANCE * np.abs(a).max(initial=0))

    return all(is_close(a, b) for a, b in zip(expected, actual, strict=True))


def _cell(gain: float | str) -> str:
    return gain if isinstance(gain, str) else f"{gain:.2f}"


def _print_means(title: str, rows: dict[str, list[Gains]]) -> None:
    """Each application counts once, with the geometric mean of its requests."""

    def has(name: str, column: int) -> bool:
        return all(isinstance(gains[column], float) for gains in rows[name])

    def mean(names: list[str], column: int) -> str:
        own = (statistics.geometric_mean(gains[column] for gains in rows[n]) for n in names)
        return _cell(statistics.geometric_mean(own))

    if ours := [name for name in rows if has(name, 0)]:
        print_row(f"**{title}** ({len(ours)})", "", "", mean(ours, 0), "")
    if both := [name for name in ours if has(name, 1)]:
        label = f"Those that ONNX Runtime runs ({len(both)})"
        print_row(label, "", "", mean(both, 0), mean(both, 1))

"""Times public applications as exported, after a pipeline, and in ONNX Runtime.

    python -m tools.applications FOLDER [--models=NAME,...] [--passes=TEXT | --tune=FLAGS]

The first run fetches them into FOLDER. No rewrite may be designed on one that is held out.
"""

import argparse
import contextlib
import functools
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

import graphrewrite as gr
from tools import stopwatch
from tools.applications.prepare import MANIFEST, SIGNATURE, prepare

_TOLERANCE = 1e-3  # Of an output's largest value.
_TURN_SECONDS = 0.02
_MIN_TURNS = 3


@contextlib.contextmanager
def in_session(path: Path):
    """A function from feeds to a call without arguments, which returns the outputs by key."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def
        inputs, outputs = signature[SIGNATURE].inputs, signature[SIGNATURE].outputs
        run = session._make_callable_from_options(
            config_pb2.CallableOptions(
                feed=[inputs[key].name for key in sorted(inputs)],
                fetch=[outputs[key].name for key in sorted(outputs)],
            )
        )
        yield lambda feeds: functools.partial(run, *(feeds[key] for key in sorted(inputs)))


def in_onnx(path: Path, feeds: dict):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Its idle threads would spin during the turns of the others.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    needed = {each.name: feeds[each.name] for each in session.get_inputs()}
    return functools.partial(session.run, sorted(o.name for o in session.get_outputs()), needed)


def convert(export: Path, converter: str) -> Path | None:
    """The ONNX file, which is kept for later runs, as a refusal is."""
    path = export.parent / "onnx" / f"{export.name}.onnx"
    refusal = path.with_suffix(".refused")
    if not path.exists() and not refusal.exists():
        path.parent.mkdir(exist_ok=True)
        words = ["convert", export, path, f"--signature={SIGNATURE}"]
        command = [*shlex.split(converter), *words, f"--feeds={export / 'feeds_1.npz'}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            refusal.write_text(done.stdout + done.stderr)
    return None if refusal.exists() else path


def rewrite(export: Path, out: Path, feeds: Path, args: argparse.Namespace) -> None:
    if args.tune is None:
        model = gr.load(export)
        gr.run(model, args.passes)
        gr.save(model, out)
    else:
        command = ["-m", "graphrewrite", "tune", export, out, f"--feeds={feeds}"]
        subprocess.run(
            [sys.executable, *command, *shlex.split(args.tune)], check=True, capture_output=True
        )


def agree(expected: list, actual: list) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.dtype.kind != "f" or a.shape != b.shape:
            return np.array_equal(a, b)
        return np.allclose(a, b, rtol=0, atol=_TOLERANCE * np.abs(a).max(initial=0))

    return all(is_close(a, b) for a, b in zip(expected, actual, strict=True))


def latencies(calls: list, seconds: float) -> list[float]:
    """The median seconds of each call. They take turns of about equal length."""
    once = stopwatch.medians(calls, 1)
    counts = [max(1, round(_TURN_SECONDS / each)) for each in once]

    def turn(call, count):
        return lambda: [call() for _ in range(count)]

    turns = max(_MIN_TURNS, round(seconds / np.dot(once, counts)))
    medians = stopwatch.medians(list(map(turn, calls, counts)), turns)
    return [median / count for median, count in zip(medians, counts, strict=True)]


def measure(export: Path, args: argparse.Namespace):
    """For each request: its name, the export's seconds, and the speed-ups, or why there is none."""
    files = sorted(export.glob("feeds_[0-9]*.npz"), key=lambda path: int(path.stem[6:]))
    files = files[:1] if args.one_request else files
    onnx = None if args.no_onnx else convert(export, args.converter)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        rewrite(export, out := Path(scratch) / "out", files[0], args)
        sessions = [stack.enter_context(in_session(path)) for path in (export, out)]
        for file in files:
            feeds = {
                key: value.astype(object) if value.dtype.kind == "S" else value
                for key, value in np.load(file).items()
            }
            calls = [bind(feeds) for bind in sessions] + ([in_onnx(onnx, feeds)] if onnx else [])
            expected, *answers = (call() for call in calls)
            before, *after = latencies(calls, args.seconds / len(files))
            gains = [
                before / each if agree(expected, answer) else "differs"
                for each, answer in zip(after, answers, strict=True)
            ]
            yield file.stem[6:], before, *[*gains, ""][:2]


def print_row(*cells) -> None:
    print(
        "|", " | ".join(f"{c:.2f}" if isinstance(c, float) else c for c in cells), "|", flush=True
    )


def print_means(title: str, rows: dict[str, list]) -> None:
    """Each application counts once, with the geometric mean of its requests."""

    def has(name: str, column: int) -> bool:
        return all(isinstance(gains[column], float) for gains in rows[name])

    def mean(names: list[str], column: int) -> float:
        return statistics.geometric_mean(
            statistics.geometric_mean(gains[column] for gains in rows[name]) for name in names
        )

    if ours := [name for name in rows if has(name, 0)]:
        print_row(f"**{title}** ({len(ours)})", "", "", mean(ours, 0), "")
    if both := [name for name in ours if has(name, 1)]:
        label = f"Those that ONNX Runtime runs ({len(both)})"
        print_row(label, "", "", mean(both, 0), mean(both, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the applications are kept")
    parser.add_argument("--models", type=lambda text: text.split(","), default=list(MANIFEST))
    parser.add_argument("--passes", default="serve(device='CPU')")
    parser.add_argument("--tune", metavar="FLAGS", help="time what `tune` writes with these flags")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument("--one_request", action="store_true", help="time no batches")
    parser.add_argument("--no_onnx", action="store_true", help="leave ONNX Runtime out")
    parser.add_argument(
        "--converter",
        default=f"{shlex.quote(sys.executable)} -m graphrewrite",
        help="the graphrewrite command whose `convert` writes the ONNX files that FOLDER lacks",
    )
    args = parser.parse_args()
    if unknown := set(args.models) - set(MANIFEST):
        parser.error(f"manifest.json has no {', '.join(sorted(unknown))}")
    tf.get_logger().setLevel("ERROR")

    print_row("Application", "Batch", "Export, ms", "Rewritten", "ONNX Runtime")
    print("|---|---:|---:|---:|---:|")
    rows: dict[str, list] = {}
    for name in sorted(args.models, key=lambda name: MANIFEST[name]["held_out"]):
        prepare(name, args.folder)
        for batch, seconds, *gains in measure(args.folder / name, args):
            mark = " (held out)" if MANIFEST[name]["held_out"] else ""
            print_row(name + mark, batch, f"{seconds * 1e3:.3g}", *gains)
            rows.setdefault(name, []).append(gains)
    for title, kinds in (("Profiled", {False}), ("Held out", {True}), ("All", {False, True})):
        print_means(title, {n: own for n, own in rows.items() if MANIFEST[n]["held_out"] in kinds})
    return int(any(ours == "differs" for own in rows.values() for ours, _ in own))


if __name__ == "__main__":
    sys.exit(main())

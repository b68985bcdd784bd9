"""Runs `tune` and `convert --quantize` on pretrained models, and judges them on other inputs.

The results stay in the cache, under `fastest`. Delete one to have it made again.
"""

import argparse
import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import stopwatch
from applications.prepare import prepare, samples

from benchmarks.applications import in_turns, plain_onnx_file
from benchmarks.common import folder_bytes, names_among, print_header, print_row
from benchmarks.serving_process import load_callable

_MINILM, _DISTILBERT = "all-MiniLM-L6-v2", "distilbert-base-uncased-finetuned-sst-2-english"


class Case(NamedTuple):
    """`against` is the export, the `plain` ONNX file, or the `float` file of the same format."""

    model: str
    batch: int
    command: str
    suffix: str
    flags: tuple[str, ...]
    against: str


_COSINE, _TOP1, _INT8 = ("--min_cosine=0.99",), ("--min_top1=0.99",), ("--quantize=int8",)
CASES = {
    "minilm_onnx": Case(_MINILM, 16, "tune", ".onnx", (), "plain"),
    "minilm_onnx_floor": Case(_MINILM, 16, "tune", ".onnx", _COSINE, "plain"),
    "distilbert_onnx_floor": Case(_DISTILBERT, 16, "tune", ".onnx", _TOP1, "plain"),
    "minilm_floor": Case(_MINILM, 16, "tune", "", _COSINE, "export"),
    "resnet_onnx": Case("resnet-50", 1, "convert", ".onnx", _INT8, "float"),
    "resnet_tflite": Case("resnet-50", 1, "convert", ".tflite", _INT8, "float"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", type=names_among(CASES), default=list(CASES))
    parser.add_argument("--seconds", type=float, default=8, help="of timing, for each case")
    parser.add_argument("--tune_seconds", type=float, default=300)
    parser.add_argument(
        "--converter",
        type=Path,
        default=stopwatch.CHECKOUT,
        help="the checkout whose `convert` writes the plain ONNX files that the cache lacks",
    )


def run(args: argparse.Namespace) -> None:
    print_header("Case", "Against", "Its ms", "Times as fast", "Size", "Lowest cosine", "Top-1")
    (args.cache / "fastest").mkdir(exist_ok=True)
    for name in args.cases:
        case = CASES[name]
        prepare(case.model, args.cache)
        export, (search, unseen) = args.cache / case.model, samples(case.model, args.cache)
        request = export / f"feeds_{case.batch}.npz"
        flags = [*case.flags, f"--feeds={search if case.flags else request}"]
        if case.command == "tune":
            flags += [f"--batch_sizes={case.batch}", f"--seconds={args.tune_seconds}"]
        ours = _made(case.command, export, f"{name}{case.suffix}", flags)
        if case.against == "float":
            rival = _made("convert", export, f"{name}_float{case.suffix}", [f"--feeds={request}"])
        else:
            rival = export if case.against == "export" else plain_onnx_file(export, args.converter)

        models, feeds = [_loaded(path) for path in (rival, ours)], dict(np.load(request))
        before, after = in_turns([functools.partial(each, feeds) for each in models], args.seconds)
        a, b = (_answers(each, dict(np.load(unseen)), case.batch) for each in models)
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        print_row(
            *(name, case.against, f"{stopwatch.median(before).wall * 1e3:.3g}"),
            f"{stopwatch.ratio(before, after).wall:.2f}",
            f"{_size(ours) / _size(rival):.2f}",
            f"{cosines.min():.4f}",
            f"{(a.argmax(1) == b.argmax(1)).sum()} of {len(a)}",
        )


def _made(command: str, export: Path, name: str, flags: list[str]) -> Path:
    """What the command printed is kept beside its result."""
    path = export.parent / "fastest" / name
    if not path.exists():
        printed = stopwatch.run_python("-m", "graphrewrite", command, export, path, *flags)
        path.with_name(f"{name}.txt").write_text(printed)
    return path


def _loaded(path: Path):
    """A function from the feeds to the only output."""
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
        return lambda feeds: session.run(None, feeds)[0]
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner()
        return lambda feeds: np.array(*runner(**feeds).values())
    call, keys = load_callable(path)
    return lambda feeds: call(*map(feeds.get, keys))[0]


def _answers(model, feeds: dict[str, np.ndarray], batch: int) -> np.ndarray:
    starts = range(0, len(next(iter(feeds.values()))), batch)
    return np.concatenate([model({k: x[i : i + batch] for k, x in feeds.items()}) for i in starts])


def _size(path: Path) -> int:
    return folder_bytes(path / "variables") if path.is_dir() else path.stat().st_size

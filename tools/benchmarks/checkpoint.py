"""Measures the memory that `serve` needs for a model too large for a protobuf.

Every layer is a matrix followed by a scale and a shift, so every weight has to be read, folded
and written again. Needs up to three times the size of the checkpoint under TMPDIR. Exits with 1 if
the rewrite fails, changes the answer or passes the memory limit.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import stopwatch

from benchmarks.common import folder_bytes, format_time, peak_memory, print_header, print_row
from benchmarks.serving_process import ServingProcess

MIB, GIB = 2**20, 2**30


def export(path: Path, layers: int, width: int) -> None:
    import tensorflow as tf

    tf.random.set_seed(0)
    module = tf.Module()
    module.layers = [
        [
            tf.Variable(tf.random.normal((width, width), stddev=width**-0.5)),
            tf.Variable(tf.random.uniform((width,), 0.8, 1.4)),
            tf.Variable(tf.random.normal((width,), stddev=0.1)),
        ]
        for _ in range(layers)
    ]

    @tf.function(input_signature=[tf.TensorSpec((None, width))], autograph=False)
    def serve(x):
        for kernel, scale, shift in module.layers:
            x = tf.tanh(x @ kernel * scale + shift)
        return x

    tf.saved_model.save(module, str(path), signatures=serve)


def answer(model: Path, value: np.ndarray) -> np.ndarray:
    with ServingProcess() as process:
        return process.start(model, value)[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tensor_mib", type=int, default=256, help="the size of each matrix")
    parser.add_argument("--limit_gib", type=float, default=1.5)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of the largest output")
    parser.add_argument("--passes", default="serve", help="the pipeline to measure")


def run(args: argparse.Namespace) -> int:
    width = math.isqrt(args.tensor_mib * MIB // np.float32().itemsize)
    value = np.random.default_rng(0).standard_normal((1, width), np.float32)
    source, target, peaks = args.scratch / "export", args.scratch / "rewritten", []
    with ServingProcess() as process:
        process.call(export, source, args.layers, width)
    words = ["rewrite", source, target, f"--passes={args.passes}"]
    time = stopwatch.timed(lambda: peaks.append(peak_memory(*words)))
    expected, actual = answer(source, value), answer(target, value)
    before, after = (folder_bytes(model / "variables") for model in (source, target))

    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print_header("Figure", f"`{args.passes}`")
    print_row(f"Checkpoint before, in tensors of {args.tensor_mib} MiB", f"{before / GIB:.2f} GiB")
    print_row("Checkpoint after", f"{after / GIB:.2f} GiB")
    print_row(f"Peak resident memory (limit {args.limit_gib:g} GiB)", f"{peaks[0] / GIB:.2f} GiB")
    print_row("Time of the rewrite", format_time(time))
    print_row("Largest difference, as a share of the largest output", f"{error:.0e}")
    return 0 if error <= args.tolerance and peaks[0] < args.limit_gib * GIB else 1

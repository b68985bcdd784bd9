"""Measures the memory that `serve` needs for a model too large for a protobuf.

    python tools/benchmark_large_checkpoint.py [--layers=12] [--tensor_mib=256]

Every layer is a matrix followed by a scale and a shift, so every weight has to be read, folded
and written again. Needs up to three times the size of the checkpoint under TMPDIR. Exits with 1 if
the rewrite fails, changes the answer or passes the memory limit.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from serving_process import Failure, ServingProcess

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


def rewrite(source: Path, target: Path, passes: str) -> tuple[float, int]:
    """The seconds and the peak resident bytes of the process."""
    command = [sys.executable, "-m", "graphrewrite", "rewrite", f"--passes={passes}"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, source, target], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Failure(f"the rewrite ended with status {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def checkpoint_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in model.glob("variables/*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tensor_mib", type=int, default=256, help="the size of each matrix")
    parser.add_argument("--limit_gib", type=float, default=1.5)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of the largest output")
    parser.add_argument("--passes", default="serve", help="the pipeline to measure")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    width = math.isqrt(args.tensor_mib * MIB // np.float32().itemsize)
    value = np.random.default_rng(0).standard_normal((1, width), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "export"), Path(scratch, "rewritten")
        with ServingProcess() as process:
            process.call(export, source, args.layers, width)
        seconds, peak = rewrite(source, target, args.passes)
        expected, actual = answer(source, value), answer(target, value)
        before, after = checkpoint_bytes(source), checkpoint_bytes(target)

    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"| Figure | `{args.passes}` |")
    print("| --- | ---: |")
    print(f"| Checkpoint before, in tensors of {args.tensor_mib} MiB | {before / GIB:.2f} GiB |")
    print(f"| Checkpoint after | {after / GIB:.2f} GiB |")
    print(f"| Peak resident memory (limit {args.limit_gib:g} GiB) | {peak / GIB:.2f} GiB |")
    print(f"| Time of the rewrite | {seconds:.1f} s |")
    print(f"| Largest difference, as a share of the largest output | {error:.0e} |")
    return 0 if error <= args.tolerance and peak < args.limit_gib * GIB else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"Failed: {failure}")

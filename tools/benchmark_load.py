"""Times loading a model plus its first answer, before and after `serve`, in both Python loaders.

    python tools/benchmark_load.py EXPORT... [--rounds=3]

Each measurement is a fresh fork of a process that has imported TensorFlow and run nothing. The
request is a batch of one with zeros. A ratio is the median over the rounds. Prints Markdown.
`python tools/keras_models.py` makes exports.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf


def zeros(shape, dtype):
    return np.zeros(
        [size or 1 for size in tf.TensorShape(shape)], tf.as_dtype(dtype).as_numpy_dtype
    )


def in_python(path):
    function = (loaded := tf.saved_model.load(path)).signatures["serving_default"]
    specs = function.structured_input_signature[1]
    function(**{key: tf.constant(zeros(spec.shape, spec.dtype)) for key, spec in specs.items()})
    return loaded


def in_session(path):
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        meta = tf.compat.v1.saved_model.load(session, ["serve"], path)
    signature = meta.signature_def["serving_default"]
    feeds = {info.name: zeros(info.tensor_shape, info.dtype) for info in signature.inputs.values()}
    session.run([info.name for info in signature.outputs.values()], feeds)
    return session


def seconds(loader, path):
    start = time.perf_counter()
    _kept = loader(path)  # Freeing it is no part of the time.
    return time.perf_counter() - start


def in_fork(loader, path):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(seconds, (loader, str(path)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Model | `tf.saved_model.load` | Session loader |\n|---|---|---|")
    for export in args.exports:
        with tempfile.TemporaryDirectory() as folder:
            served = Path(folder, "served")
            command = ["-m", "graphrewrite", "rewrite", export, served, "--passes=serve"]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            cells = []
            for loader in (in_python, in_session):
                pairs = [[in_fork(loader, p) for p in (export, served)] for _ in range(args.rounds)]
                ratio = statistics.median(before / after for before, after in pairs)
                cells.append(
                    f"{ratio:.1f} ({statistics.median(after for _, after in pairs):.2f} s)"
                )
        print(f"| {export.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

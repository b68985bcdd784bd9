"""Times loading a model plus its first answer, before and after `serve`, in both Python loaders.

Each measurement is a fresh fork of a process that has imported TensorFlow and run nothing. The
request is a batch of one with zeros. `python tools/keras_models.py` makes exports.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import stopwatch
import tensorflow as tf

from benchmarks.common import format_ratio, format_time, positive, print_header, print_row
from benchmarks.serving_process import ServingProcess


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


def in_new_process(loader, path):
    with ServingProcess() as process:
        return process.call(stopwatch.timed, functools.partial(loader, str(path)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--turns", type=positive, default=3)


def run(args: argparse.Namespace) -> None:
    print_header("Model", "`tf.saved_model.load`", "Times as fast", "Session", "Times as fast")
    for export in map(Path.resolve, args.exports):
        served, cells = args.scratch / "served", []
        words = ["rewrite", export, served, "--passes=serve", "--overwrite"]
        stopwatch.run_python("-m", "graphrewrite", *words)
        for loader in (in_python, in_session):
            loads = [functools.partial(in_new_process, loader, path) for path in (export, served)]
            before, after = stopwatch.in_turns(loads, args.turns, warm_up=False)
            cells += (
                format_time(stopwatch.median(after)),
                format_ratio(stopwatch.ratio(before, after)),
            )
        print_row(export.name, *cells)

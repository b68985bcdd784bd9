"""Times `sink_into_branches` on six 512x512 MatMul layers that one branch needs, at batch 256."""

import argparse

import numpy as np
import stopwatch
import tensorflow as tf

from benchmarks.common import format_ratio, format_time, positive, print_header, print_row, rewrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--turns", type=positive, default=200)


def run(args: argparse.Namespace) -> None:
    folder = args.scratch
    module = tf.Module()
    module.layers = [tf.Variable(tf.random.normal([512, 512], stddev=0.04)) for _ in range(6)]

    def predict(x, expensive):
        deep = x
        for layer in module.layers:
            deep = tf.nn.relu(deep @ layer)
        return tf.cond(expensive, lambda: deep, lambda: x + 1)

    specs = tf.TensorSpec([None, 512], name="x"), tf.TensorSpec([], tf.bool, "expensive")
    signature = tf.function(predict, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder / "before"), signatures=signature)
    rewrite(folder / "before", "sink_into_branches", folder / "after")

    x = tf.constant(np.random.default_rng(0).normal(size=(256, 512)), tf.float32)
    loaded = [tf.saved_model.load(str(folder / name)) for name in ("before", "after")]
    print_header("Branch", "Before", "Sunk", "Times as fast")
    for expensive in map(tf.constant, (False, True)):
        calls = [
            lambda m=m, e=expensive: m.signatures["serving_default"](x=x, expensive=e)
            for m in loaded
        ]
        np.testing.assert_allclose(*(call()["output_0"] for call in calls), rtol=1e-5, atol=1e-6)
        before, after = stopwatch.race(calls, args.turns)
        times = (format_time(stopwatch.median(each)) for each in (before, after))
        branch = "With the layers" if expensive else "The other"
        print_row(branch, *times, format_ratio(stopwatch.ratio(before, after)))

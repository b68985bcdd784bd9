"""Times `add_batching` on an MLP of four 2048x2048 layers, in a Session with concurrent callers.

Each caller sends one row of its own again and again, and every answer is checked.
"""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import stopwatch
import tensorflow as tf

from benchmarks.common import positive, print_header, print_row, rewrite

_WIDTH, _LAYERS, _REQUESTS = 2048, 4, 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--turns", type=positive, default=5)
    parser.add_argument("--options", default="max_batch_size=16", help="those of add_batching")


def run(args: argparse.Namespace) -> None:
    module, folder = tf.Module(), args.scratch
    shape = [_WIDTH, _WIDTH]
    module.layers = [tf.Variable(tf.random.normal(shape, stddev=0.03)) for _ in range(_LAYERS)]

    def predict(x):
        return {"y": functools.reduce(lambda h, w: tf.nn.relu(h @ w), module.layers, x)}

    spec = tf.TensorSpec([None, _WIDTH], name="x")
    signature = tf.function(predict, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, str(folder / "export"), signatures=signature)
    served = rewrite(folder / "export", "serve(device='CPU')", folder / "served")
    passes = f"add_batching({args.options}),serve(device='CPU')"
    batched = rewrite(folder / "export", passes, folder / "batched")
    calls = [_open(served), _open(batched)]
    rows = np.random.default_rng(0).normal(size=(16, 1, _WIDTH)).astype(np.float32)
    expected = [calls[0](row) for row in rows]

    def load(call, callers: int) -> None:
        def send(caller: int) -> None:
            for _ in range(_REQUESTS // callers):
                if np.abs(call(rows[caller]) - expected[caller]).max() > 1e-3:
                    raise stopwatch.Failure(f"caller {caller} got another answer")

        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(send, range(callers)))

    print_header("Callers", "`serve`, requests/s", "With `add_batching`", "Times as many")
    for callers in (1, 4, 16):
        works = [functools.partial(load, call, callers) for call in calls]
        before, after = stopwatch.race(works, args.turns)
        rates = (f"{_REQUESTS / stopwatch.median(each).wall:,.0f}" for each in (before, after))
        print_row(callers, *rates, f"{stopwatch.ratio(before, after).wall:.2f}")


def _open(folder: Path):
    session = tf.compat.v1.Session(graph=tf.Graph())
    meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
    signature = meta_graph.signature_def["serving_default"]
    return lambda x: session.run(signature.outputs["y"].name, {signature.inputs["x"].name: x})

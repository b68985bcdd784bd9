"""What sinking gains at run time, and what `prepare` costs as a whole process."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from stopwatch import medians, process

import graphrewrite as gr


def sinking(folder):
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
    model = gr.load(folder / "before")
    gr.run(model, "sink_into_branches")
    gr.save(model, folder / "after")

    x = tf.constant(np.random.default_rng(0).normal(size=(256, 512)), tf.float32)
    loaded = [tf.saved_model.load(str(folder / name)) for name in ("before", "after")]
    for expensive in map(tf.constant, (False, True)):
        calls = [
            lambda m=m, e=expensive: m.signatures["serving_default"](x=x, expensive=e)
            for m in loaded
        ]
        np.testing.assert_allclose(*(call()["output_0"] for call in calls), rtol=1e-5, atol=1e-6)
        before, after = medians(calls, rounds=200)
        branch = "the branch with the layers" if expensive else "the other branch"
        print(f"{branch}: {before * 1e3:.2f} ms, sunk {after * 1e3:.2f} ms, {before / after:.1f}x")


def start_up(export, folder):
    rewrite = process(
        sys.executable, "-m", "graphrewrite", "rewrite", export, folder / "out", "--overwrite"
    )
    ours, theirs = medians([rewrite, process(sys.executable, "-c", "import tensorflow")], rounds=5)
    print(f"rewrite: {ours:.2f} s, import tensorflow: {theirs:.2f} s, ratio {ours / theirs:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="a Keras ResNet50 export, as keras_models.py writes it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sinking(Path(folder))
        start_up(args.export, Path(folder))


if __name__ == "__main__":
    main()

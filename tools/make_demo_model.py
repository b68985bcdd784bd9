"""Writes testdata/demo, a small SavedModel on which every pass of `prepare` does something."""

import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_switch_case import execute_fn_for_device


class Demo(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4))

    @tf.function(jit_compile=True, autograph=False)
    def squash(self, x):
        return tf.tanh(x)

    @tf.function(
        input_signature=[tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([], tf.bool, "refine")],
        autograph=False,
    )
    def predict(self, x, refine):
        two = tf.constant(2.0, name="two")
        with tf.device("/CPU:0"):
            doubled = tf.multiply(x, two, name="doubled")
            on_device = {"CPU": lambda: tf.nn.relu(doubled), "GPU": lambda: tf.maximum(doubled, 0)}
            features = execute_fn_for_device(on_device, on_device["CPU"], name="features")
        refined = tf.sigmoid(tf.matmul(features, self.weights, name="dense"), name="refined")
        chosen = tf.cond(refine, lambda: refined, lambda: features, name="choice")
        return {"y": self.squash(chosen)}


def main():
    default = Path(__file__).resolve().parent.parent / "testdata" / "demo"
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else default
    demo = Demo()
    tf.saved_model.save(demo, str(folder), signatures=demo.predict)
    shutil.rmtree(folder / "assets")  # It is empty, and git would not keep it.


if __name__ == "__main__":
    main()

"""Writes the small models that docs/recipes.md edits.

python tools/make_recipe_models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

HIDDEN = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
HEAD = np.linspace(1, -0.5, 6, dtype="float32").reshape(3, 2)
COLOURS = ["red", "green", "blue"]


class Classifier(tf.Module):
    """Exported with a fixed batch size, a training flag and a check of its input."""

    def __init__(self):
        self.hidden = tf.Variable(HIDDEN, name="hidden")
        self.head = tf.Variable(HEAD, name="head")

    @tf.function(input_signature=[tf.TensorSpec([8, 4], name="x")], autograph=False)
    def embed(self, x):
        x = tf.debugging.check_numerics(x, "x is not finite")
        return tf.nn.relu(tf.matmul(x, self.hidden), name="hidden/Relu")

    @tf.function(
        input_signature=[tf.TensorSpec([8, 4], name="x"), tf.TensorSpec([], tf.bool, "training")],
        autograph=False,
    )
    def predict(self, x, training):
        features = self.embed(x)
        features = tf.cond(training, lambda: tf.nn.dropout(features, 0.5), lambda: features)
        return tf.nn.softmax(tf.matmul(features, self.head, name="head/logits"))


class Accelerated(tf.Module):
    """Exported on a GPU host, with a part that XLA compiles."""

    def __init__(self):
        self.hidden = tf.Variable(HIDDEN, name="hidden")

    @tf.function(jit_compile=True, autograph=False)
    def gelu(self, x):
        return 0.5 * x * tf.math.erfc(-x * 2**-0.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")], autograph=False)
    def predict(self, x):
        with tf.device("/GPU:0"):
            hidden = tf.matmul(x, self.hidden, transpose_b=False)
        return self.gelu(hidden)


class Colours(tf.Module):
    """Scores an image of pixels between -1 and 1 by its strongest colour."""

    def __init__(self):
        noise = np.random.default_rng(0).normal(0, 1e-4, (64 * 64 * 3, 3))
        self.kernel = tf.Variable((np.tile(np.eye(3), (64 * 64, 1)) / 1024 + noise).astype("f"))

    @tf.function(input_signature=[tf.TensorSpec([None, 64, 64, 3], name="image")], autograph=False)
    def predict(self, image):
        return {"scores": tf.nn.softmax(tf.reshape(image, [-1, 64 * 64 * 3]) @ self.kernel)}


class Normalizer(tf.Module):
    """Maps pixels from 0 to 255 onto -1 to 1."""

    @tf.function(input_signature=[tf.TensorSpec([None, 64, 64, 3], name="raw")], autograph=False)
    def predict(self, raw):
        return {"image": raw / 127.5 - 1}


class Decision(tf.Module):
    """Has a `__call__`, but is saved without a signature."""

    def __init__(self):
        self.threshold = tf.Variable(0.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="scores")], autograph=False)
    def __call__(self, scores):
        return {"is_sure": tf.reduce_max(scores, 1) > self.threshold}


class Fares(tf.Module):
    """Takes serialized tf.Examples, as the exports of Estimators and TFX do."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def predict(self, examples):
        features = {
            "miles": tf.io.FixedLenFeature([], tf.float32),
            "riders": tf.io.FixedLenFeature([], tf.int64, 1),
            "tolls": tf.io.VarLenFeature(tf.int64),
        }
        trip = tf.io.parse_example(examples, features)
        extras = trip["riders"] + tf.sparse.reduce_sum(trip["tolls"], 1)
        return {"fare": 2.5 * trip["miles"] + tf.cast(extras, tf.float32)}


class Smoother(tf.Module):
    """Keeps a moving average of its input from one call to the next."""

    def __init__(self):
        self.average = tf.Variable([[10.0, 10.0]], name="average")

    @tf.function(input_signature=[tf.TensorSpec([1, 2], name="x")], autograph=False)
    def predict(self, x):
        return {"deviation": x - self.average.assign(0.75 * self.average + 0.25 * x)}


def frozen_graph():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], name="Placeholder")
        features = tf.nn.relu(tf.matmul(x, HIDDEN), name="hidden/Relu")
        tf.nn.softmax(tf.matmul(features, HEAD, name="head/logits"))
    return graph.as_graph_def()


def write_untracked(folder, vocabulary):
    """A TF1 export whose table is filled from a file on the host that trained it."""
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None], name="words")
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
        fill = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=vocabulary, key_index=-2, value_index=-1
        )
        ids = tf.raw_ops.LookupTableFindV2(
            table_handle=table, keys=words, default_value=np.int64(-1)
        )
        v1.saved_model.simple_save(session, str(folder), {"words": words}, {"ids": ids}, fill)


def write_models(folder):
    folder = Path(folder)
    model = Classifier()
    signatures = {"predict": model.predict, "embed": model.embed}
    tf.saved_model.save(model, str(folder / "classifier"), signatures=signatures)
    model = Accelerated()
    tf.saved_model.save(model, str(folder / "accelerated"), signatures=model.predict)
    model = Colours()
    tf.saved_model.save(model, str(folder / "colours"), signatures=model.predict)
    model.kernel.assign(model.kernel * 2)
    tf.train.Checkpoint(model=model).save(str(folder / "training" / "ckpt"))
    model = Normalizer()
    tf.saved_model.save(model, str(folder / "normalizer"), signatures=model.predict)
    model = Fares()
    tf.saved_model.save(model, str(folder / "fares"), signatures=model.predict)
    model = Smoother()
    tf.saved_model.save(model, str(folder / "smoother"), signatures=model.predict)
    tf.saved_model.save(Decision(), str(folder / "decision"), signatures={})
    (folder / "labels.txt").write_text("".join(f"{name}\n" for name in COLOURS))
    write_untracked(folder / "untracked", "/training/labels.txt")
    (folder / "frozen.pb").write_bytes(frozen_graph().SerializeToString())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_models(sys.argv[1])

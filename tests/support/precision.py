"""A network with one layer that int8 harms, for the searches under a floor."""

import numpy as np
import tensorflow as tf

from tests.support.graphs import export


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def with_a_sensitive_layer(folder, width=64):
    """One feature in front of `second` is huge, and has no weights: it only takes up the range."""
    first, second, third = (normal(width, width, seed=n) / width**0.5 for n in range(3))
    second[0] = 0
    outlier = np.float32([300, *[0] * (width - 1)])

    def network(x):
        hidden = tf.tanh(tf.matmul(x, first, name="first")) + outlier
        hidden = tf.tanh(tf.matmul(hidden, second, name="second"))
        return {"y": tf.matmul(hidden, third, name="third")}

    return export(folder, network, tf.TensorSpec([None, width], name="x"))


def answers_of(path, x):
    """Of a SavedModel or a converted file with one output, with nothing of graphrewrite."""
    if path.suffix == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(str(path)).run(None, {"x": x})[0]
    if path.suffix == ".tflite":
        outputs = tf.lite.Interpreter(str(path)).get_signature_runner()(x=x)
    else:
        outputs = tf.saved_model.load(str(path)).signatures["serving_default"](x=x)
    return np.array(*outputs.values())


def lowest_cosine(source, result, x):
    a, b = (answers_of(path, x).reshape(len(x), -1) for path in (source, result))
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()

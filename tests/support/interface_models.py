"""One network as a TF1 and as a TF2 SavedModel, with what it computes written in NumPy."""

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.support.loaders import PYTHON_LOADERS, assert_same_values, run_saved_model

v1 = tf.compat.v1

W = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
A = np.linspace(-2, 3, 8, dtype="float32").reshape(2, 4)
B = np.linspace(5, -1, 8, dtype="float32").reshape(2, 4)
FEEDS = {"a": A, "b": B, "flag": True}


def hidden(a=A, b=B):
    return np.maximum((a - b) @ W, 0)


def results(a=A, b=B, flag=True):
    return {"y": hidden(a, b) * (10 if flag else -1) + 3, "size": np.int32(len(a))}


def _layer(x, w):
    return tf.nn.relu(tf.matmul(x, w), name="dense/Relu")


def _head(h, flag):
    h = tf.cond(flag, lambda: tf.multiply(h, 10.0, name="boosted"), lambda: -h)
    h = tf.identity(h, name="chosen")
    step = lambda i, v: (i + 1, tf.add(v, 1.0, name="step"))  # noqa: E731
    y = tf.while_loop(lambda i, _: i < 3, step, (0, h))[1]
    return {"y": y, "size": tf.raw_ops.Shape(input=y)[0]}


def export_tf2(folder):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.layer = tf.function(lambda x: _layer(x, module.w), autograph=False)
    specs = [tf.TensorSpec([2, 4], name="a"), tf.TensorSpec([2, 4], name="b")]

    @tf.function(input_signature=[*specs, tf.TensorSpec([], tf.bool, "flag")], autograph=False)
    def predict(a, b, flag):
        return _head(module.layer(tf.subtract(a, b, name="difference")), flag)

    @tf.function(input_signature=[tf.TensorSpec([2, 4], name="c")], autograph=False)
    def other(c):
        return {"z": tf.square(c, name="only_other") + module.w[0, 0]}

    module.predict = predict
    tf.saved_model.save(module, str(folder), {"serving_default": predict, "other": other})
    return folder


def export_tf1(folder):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            w = v1.Variable(W, name="w", use_resource=False)
            a, b, c = (v1.placeholder(tf.float32, [2, 4], f"in_{name}") for name in "abc")
            flag = v1.placeholder(tf.bool, [], "in_flag")
            outputs = _head(_layer(tf.subtract(a, b, name="difference"), w), flag)
            z = tf.square(c, name="only_other") + w[0, 0]
            session.run(w.initializer)
            signature = v1.saved_model.predict_signature_def
            signatures = {
                "serving_default": signature({"a": a, "b": b, "flag": flag}, outputs),
                "other": signature({"c": c}, {"z": z}),
            }
            builder = v1.saved_model.Builder(str(folder))
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            builder.save()
    finally:
        v1.enable_control_flow_v2()
    return folder


def edit(source, passes, target):
    """Rewrites `source` into `target`, and returns the model as loaded again and the warnings."""
    model = gr.load(source)
    report = gr.run(model, passes)
    gr.save(model, target)
    return gr.load(target), "\n".join(text for entry in report.passes for text in entry.warnings)


def assert_answers(folder, feeds, expected, key="serving_default", loaders=PYTHON_LOADERS):
    for loader in loaders:
        (actual,) = run_saved_model(folder, [(key, feeds)], loader)
        assert_same_values(expected, actual, rtol=1e-5, atol=1e-5, where=loader)


def assert_object_intact(folder):
    """The TF2 model's method and variable are as they were."""
    loaded = tf.saved_model.load(str(folder))
    np.testing.assert_array_equal(loaded.w, W)
    np.testing.assert_allclose(loaded.predict(A, B, True)["y"], results()["y"], rtol=1e-5)
    return loaded

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import assert_same_values, run_graph
from tests.support.sequence_models import ops
from tests.support.verifying import worker  # noqa: F401


def dense(x, width=4):
    weights = np.linspace(-1, 1, x.shape[-1] * width, dtype="f").reshape(-1, width)
    rows = tf.reshape(x, [-1, x.shape[-1]]) @ weights
    return tf.reshape(rows, tf.concat([tf.shape(x)[:2], [width]], 0))


def through(step):
    def build():
        x = placeholder("x", tf.float32, [None, None, 4])
        other = placeholder("other", tf.float32, [None, None, 4])
        tf.identity(dense(dense(step(dense(x), other))), name="y")

    return graph_def(build)


def merged(before, x_shape=(2, 3, 4), other_shape=(2, 3, 4)):
    model = gr.from_proto(before, inputs=["x", "other"], outputs=["y"])
    gr.run(model, "merge_shapes,prune")
    random = np.random.default_rng(0)
    feeds = {"x:0": random.normal(size=x_shape), "other:0": random.normal(size=other_shape)}
    expected, actual = (run_graph(graph, "y:0", feeds) for graph in (before, model.to_proto()))
    assert_same_values(expected, actual)
    return model


def measured(model):
    return {node.inputs[0].node.name for node in model.graph.find("Shape")}


@pytest.mark.parametrize(
    "step",
    [
        lambda h, _: tf.tanh(h) + h,
        lambda h, _: h - tf.reduce_mean(h, -1, keepdims=True),
        lambda h, _: tf.transpose(h, [1, 0, 2]),
        lambda h, _: tf.nn.softmax(tf.matmul(h, h, adjoint_b=True)) @ h,
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4)])
def test_all_sizes_come_from_the_input(step, shape):
    assert measured(merged(through(step), shape)) == {"x"}


def test_a_size_that_may_be_broadcast_is_measured_again():
    model = merged(through(lambda h, other: tf.add(h, other, name="sum")), x_shape=(1, 1, 4))

    assert measured(model) == {"x", "sum"}


def test_a_reduction_along_an_unknown_axis_keeps_no_size():
    def reduce(h, other):
        total = tf.reduce_sum(h, tf.size(other) % 2, keepdims=True)
        return tf.ensure_shape(total, [None, None, 4])

    assert len(measured(merged(through(reduce)))) == 2


def test_an_effect_that_only_a_shape_waits_for_stays():
    def build():
        x = placeholder("x", tf.float32, [None, None, 4])
        placeholder("other", tf.float32, None)
        with tf.control_dependencies([tf.debugging.Assert(tf.size(x) > 0, [x])]):
            checked = -x
        tf.reshape(dense(x), tf.shape(checked), name="y")

    assert "Assert" in ops(merged(graph_def(build)))


def test_contract():
    assert_pass_contract(through(tf.maximum), "merge_shapes", outputs=["y"])

import tensorflow as tf

from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import graph_def, placeholder


def test_readers_of_a_tensor_list_are_sunk():
    def build():
        x, taken = placeholder("x", shape=[3, 2]), placeholder("taken", tf.bool)
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[2], name="items")
        stack = tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=[2], element_dtype=tf.float32, name="stack"
        )
        tf.identity(tf.raw_ops.TensorListLength(input_handle=items), name="length")
        tf.identity(tf.cond(taken, lambda: stack + 1, lambda: x), name="y")

    model = assert_pass_contract(graph_def(build), "sink_into_branches", outputs=["y", "length"])
    assert "items" in model.graph
    assert "stack" not in model.graph


def test_the_identity_that_hides_a_fed_tensor_from_grappler_stays():
    def build():
        x, taken = placeholder("x"), placeholder("taken", tf.bool)
        sine = tf.sin(tf.negative(x, name="inner"), name="sine")
        tf.identity(tf.cond(taken, lambda: sine + 1, lambda: x), name="y")

    ends = {"inputs": ["x", "taken", "inner"], "outputs": ["y"]}
    model = assert_pass_contract(graph_def(build), "sink_into_branches", **ends)
    assert "sine" not in model.graph
    assert [node.op for node in model.graph["inner"].consumers] == ["Identity"]

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import graph_session

KERNEL, BIAS = np.arange(24, dtype=np.float32).reshape(4, 6), np.arange(6, dtype=np.float32)
LAYERS = {
    "product": lambda x: x @ KERNEL,
    "bias": lambda x: x @ KERNEL + BIAS,
    "activation": lambda x: tf.tanh(x @ KERNEL + BIAS),
}


def heads(layer, batch_from="x"):
    def build():
        inputs = {name: placeholder(name, shape=[None, 5, 4]) for name in ("x", "other")}
        target = [tf.shape(inputs[batch_from])[0], -1, 2, 3]
        tf.sin(tf.reshape(layer(inputs["x"]), target), name="y")

    return graph_def(build)


def answer(graph, batch, *, grappler):
    x = np.linspace(0, 0.1, batch * 20).reshape(batch, 5, 4)
    with graph_session(graph, grappler=grappler) as session:
        return session.run("y:0", {"x:0": x, "other:0": x})


def test_grappler_infers_another_size_for_an_empty_batch():
    graph = heads(lambda x: tf.tanh(tf.tensordot(x, KERNEL, 1)))

    assert answer(graph, 0, grappler=False).shape == (0, 5, 2, 3)
    assert answer(graph, 0, grappler=True).shape == (0, 1, 2, 3)  # Else the workaround can go.


@pytest.mark.parametrize("passes", ["fuse_attention,simplify_ops", "serve"])
@pytest.mark.parametrize("batch_from", ["x", "other"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_new_reshape_leaves_the_size_that_the_next_one_infers(name, batch_from, passes):
    original = heads(LAYERS[name], batch_from)

    gr.run(model := gr.from_proto(original, inputs=["x", "other"], outputs=["y"]), passes)

    assert any(model.graph.find("MatMul"))
    for batch in (0, 2):
        expected = answer(original, batch, grappler=False)
        actual = answer(model.to_proto(), batch, grappler=True)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not gr.run(model, passes).changed

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import graph_session

BIAS = np.float32([1, 2, 3])
SUMS = {
    "a matrix after": lambda x, v: tf.nn.bias_add(x, BIAS) + np.float32([[5]]),
    "a vector after": lambda x, v: tf.nn.bias_add(x, v * BIAS) + np.float32([5]),
    "a vector before": lambda x, v: tf.nn.bias_add(x + v, BIAS),
}
FEEDS = {"x:0": np.ones((2, 3)), "v:0": [7]}


def answer(graph, *, grappler):
    with graph_session(graph, grappler=grappler) as session:
        return session.run("y:0", FEEDS)


@pytest.mark.parametrize("name", SUMS)
def test_an_addend_that_broadcasts_stays_out_of_a_bias_add(name):
    def build():
        # Grappler does not trust the rank of a placeholder.
        x, v = (tf.sin(placeholder(name, shape=None)) for name in "xv")
        x, v = tf.reshape(x, [-1, 3]), tf.reshape(v, [1])
        tf.multiply(tf.sin(SUMS[name](x, v)), tf.constant(2.0) * 2, "y")

    original = graph_def(build)
    with pytest.raises(tf.errors.OpError):  # Once this passes, the workaround can go.
        answer(original, grappler=True)

    model = gr.from_proto(original, inputs=["x", "v"], outputs=["y"])
    gr.run(model, "serve")

    expected = answer(original, grappler=False)
    np.testing.assert_allclose(answer(model.to_proto(), grappler=True), expected, atol=1e-5)
    assert not gr.run(model, "serve").changed

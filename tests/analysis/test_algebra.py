"""`ctx.linear` and `ctx.formula`."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.formulas import sigmoid, tanh
from tests.support.folding import random
from tests.support.loaders import run_graph
from tests.support.verifying import graph, placeholder

W = random(4, 6)


def context_for(build, shape=(None, 2, 2, 4)):
    model = graph(lambda: build(placeholder(shape=shape)))
    return model, model.graph.value("y"), gr.Context(model)


@pytest.mark.parametrize(
    ("build", "axes"),
    [
        (lambda x: (tf.tensordot(x, W, 1) - random(6)) / 3, 1),
        (lambda x: tf.nn.conv2d(x, W[None, None], 1, "SAME") * random(1, 6), 1),
        (lambda x: tf.einsum("dce,abcd->abe", random(4, 2, 3), x), 1),
        (lambda x: tf.einsum("abcd,edf->abcfe", x, random(2, 4, 3)) + random(3, 1), 2),
        (lambda x: tf.split(tf.matmul(x, W.T, transpose_b=True), [2, -1], -1)[1], 1),
        (lambda x: tf.reshape(x @ W, [-1, 2, 3])[:, ::-1, 1], 1),
        (lambda x: x @ W - tf.tanh(x) @ tf.constant(random(4, 12))[:, 6:], 1),
    ],
)
def test_a_linear_form_computes_its_value(build, axes):
    model, y, ctx = context_for(build)
    rebuilt = gr.Builder(model.graph).linear(ctx.linear(y, axes=axes))

    expected, actual = run_graph(
        model.to_proto(), [y.name, rebuilt.name], {"x:0": random(3, 2, 2, 4)}
    )
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.nn.conv2d(x, random(2, 1, 4, 6), 1, "SAME"),
        lambda x: tf.nn.conv2d(x, random(1, 1, 2, 6), 1, "SAME"),
        lambda x: x @ W + random(2, 1),
        lambda x: x @ W + 12582912.0,
        lambda x: (x @ W)[:, :1],
        lambda x: x @ W + x[:, :1] @ W,
        lambda x: random(6) / (x @ W),
        lambda x: x @ random(2, 4, 6),
    ],
)
def test_what_is_no_product_of_rows_has_no_linear_form(build):
    _, y, ctx = context_for(build)
    assert ctx.linear(y) is None


def swish(x, *, slope):
    return x * sigmoid(slope * x)


@pytest.mark.parametrize(
    ("build", "slope"),
    [
        (lambda x: tf.sigmoid(x * 1.7) * x, 1.7),
        (lambda x: x / 2 + tf.tanh(x) * x / 2, 2),
        (lambda x: x * (1 - tf.sigmoid(-x / 4)), 0.25),
        (lambda x: tf.sigmoid(x) * tf.abs(x), None),
        (lambda x: tf.sigmoid(x + 1) * x, None),
        (lambda x: tf.sigmoid(x) * x * np.ones([3, 1, 1, 1, 1], "float32"), None),
        (lambda x: tf.sigmoid(x) * x + 2.0**23 - 2.0**23, None),
    ],
)
def test_a_formula_binds_values_and_constants(build, slope):
    model, y, ctx = context_for(build)
    match = ctx.formula(y, swish)
    found = match and (match["x"], match["slope"])
    assert found == (slope and (model.graph.value("x"), pytest.approx(slope)))


def test_a_formula_of_several_values_binds_the_nearest():
    def cell(x):
        i, f, g, c = (tf.add(x, n + 1.0, name) for n, name in enumerate("ifgc"))
        return tf.tanh(g) * tf.sigmoid(i) + c * tf.sigmoid(f)

    _, y, ctx = context_for(cell)
    match = ctx.formula(y, lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * tanh(g))
    assert [match[name].node.name for name in "ifgc"] == list("ifgc")
    assert match.is_exclusive

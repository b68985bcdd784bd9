"""Tests fuse_attention, and with it the passes for the rest of a transformer block."""

import random as python_random

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.loaders import LOADERS, assert_same_values, run_graph
from tests.support.sequence_models import (
    FEATURES,
    export,
    keras_version,
    ops,
    reasons,
    rewritten,
    sequences,
)
from tests.support.verifying import worker  # noqa: F401


@pytest.mark.parametrize("seed", range(2, 6))
def test_blocks_with_random_options(seed, tmp_path):
    choice, random = python_random.Random(seed), np.random.default_rng(seed)
    keras = keras_version(2 + seed % 2)
    layers = keras.layers
    length, is_cross = choice.choice([None, None, 5]), choice.random() < 0.3
    x = keras.Input((length, FEATURES), name="x")
    y = layers.Masking()(x) if choice.random() < 0.5 else x
    memory = layers.Dense(4)(y) if is_cross else y
    attention = layers.MultiHeadAttention(
        choice.choice([1, 2, 3]),
        4,
        value_dim=choice.choice([None, None, 2]),
        use_bias=choice.random() < 0.7,
    )
    y = layers.Add()([y, attention(y, memory, use_causal_mask=choice.random() < 0.5)])
    norm = {"epsilon": choice.choice([1e-3, 1e-6]), "center": choice.random() < 0.8}
    y = layers.LayerNormalization(**norm)(y)
    approximate = choice.random() < 0.5
    y = layers.Dense(8, activation=lambda v: keras.activations.gelu(v, approximate=approximate))(y)
    source = export(keras, x, y, tmp_path / "model", seed)
    sizes = [(3, 7), (1, 1), (0, 2)]
    feeds = [{"x": sequences(random, batch, length or steps)} for batch, steps in sizes]

    model, report = rewritten(source, "serve(device='CPU')", feeds, loaders=[LOADERS[seed % 3]])

    counts = {name: n for step in report.passes for name, n in step.counts.items()}
    assert not {"Einsum", "Erfc", "FusedBatchNormV3"} & set(ops(model))
    assert counts["GELUs"] and counts["layer norms"], counts
    assert "take its scale" not in str(reasons(report, "fuse_attention"))
    if not is_cross:
        assert counts["projections merged"]


def graph_of(build, shape):
    with tf.Graph().as_default() as graph:
        tf.identity(build(tf.compat.v1.placeholder(tf.float32, shape, name="x")), name="y")
    return graph.as_graph_def()


def weights(*shape):
    return tf.constant(np.random.default_rng(shape).normal(0, 0.5, shape), tf.float32)


def run(build, passes, shape=(None, None, 4), fed=(2, 3, 4)):
    graph_def = graph_of(build, shape)
    model = gr.from_proto(graph_def, outputs=["y"])
    report = gr.run(model, passes)
    feed = {"x:0": np.random.default_rng(0).normal(1, 2, fed)}
    # Grappler joins Reshapes, even where that changes the shape of an empty batch.
    expected = run_graph(graph_def, "y:0", feed, grappler=0 not in fed)
    actual = run_graph(model.to_proto(), "y:0", feed)
    assert_same_values(expected, actual, rtol=1e-4, atol=1e-5)
    assert not gr.run(model, passes).changed
    return model, report.passes[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.einsum("...c,dce->...ed", x, weights(2, 4, 3)) + weights(3, 1),
        lambda x: tf.einsum("dc,abc->abd", weights(5, 4), x) + weights(3, 5),
        lambda x: tf.einsum("abc,c->ab", x, weights(4)) + 1.0,
        lambda x: tf.einsum("abc,adc->dab", x, tf.tanh(x)),
        lambda x: tf.einsum("abc,abd->adc", x, tf.tanh(x)),
        lambda x: tf.einsum("abc,acd->abd", x, weights(2, 4, 5)),
    ],
)
def test_einsums(build):
    assert "Einsum" not in ops(run(build, "fuse_attention")[0])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: tf.einsum("abc,cd->ad", x, weights(4, 2)), "only one operand"),
        (lambda x: tf.einsum("abc,cdd->abd", x, weights(4, 2, 2)), "diagonal"),
        (lambda x: tf.einsum("abc,bd->adc", x, weights(3, 2)), "last axes"),
        (lambda x: tf.einsum("abc,abc->ab", x, tf.tanh(x)), "stacks of matrices"),
    ],
)
def test_other_einsums_get_a_reason(build, reason):
    model, report = run(build, "fuse_attention")

    assert "Einsum" in ops(model)
    assert reason in report.skips[0].reason


def attention_as_in_bert(x):
    def heads(seed):
        rows = tf.nn.bias_add(tf.reshape(x, [-1, 4]) @ weights(4, 6), np.float32([seed] * 6))
        return tf.transpose(tf.reshape(rows, [tf.shape(x)[0], -1, 2, 3]), [0, 2, 1, 3])

    scores = tf.matmul(heads(0.1), heads(0.2), transpose_b=True) / 3**0.5
    return tf.nn.softmax(scores) @ heads(0.3)


def test_attention_without_einsum():
    model, report = run(attention_as_in_bert, "fuse_attention")

    assert report.counts == {"scales folded": 1, "projections merged": 3}
    assert ops(model).count("MatMul") == 1


def test_a_scale_on_a_square_stays():
    def build(x):
        rows = tf.reshape(tf.reshape(x, [-1, 4]) @ weights(4, 4), [-1, 2, 2])
        return (rows @ rows) * 0.5

    assert not run(build, "fuse_attention")[1].changed


def test_a_scale_on_a_layer_that_one_product_reads_twice_stays():
    def build(x):
        rows = tf.nn.bias_add(x[0] @ weights(4, 4), weights(4))
        return tf.matmul(rows, rows, transpose_b=True) / 0.07

    assert not run(build, "fuse_attention")[1].changed


def packed_and_split(x):
    parts = tf.split(tf.tensordot(x, weights(4, 18), 1) + weights(18), 3, -1)
    return [
        tf.transpose(tf.reshape(p, [*tf.unstack(tf.shape(p))[:2], 2, 3]), [0, 2, 1, 3])
        for p in parts
    ]


def packed_and_indexed(x):
    packed = tf.reshape(tf.tensordot(x, weights(4, 18), 1), [tf.shape(x)[0], -1, 3, 2, 3])
    packed = tf.transpose(packed, [2, 0, 3, 1, 4])
    return packed[0], packed[1], packed[2]


def from_flat_rows(x):
    rows, shape = tf.reshape(x, [-1, 4]), [tf.shape(x)[0], -1, 2, 3]
    return [
        tf.transpose(tf.reshape(rows @ (weights(4, 6) + n), shape), [0, 2, 1, 3]) for n in range(3)
    ]


def stacked_on_the_batch(x):
    return [tf.concat(tf.split(tf.tensordot(x, weights(4, 6) + n, 1), 2, 2), 0) for n in range(3)]


@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize(
    "heads", [packed_and_split, packed_and_indexed, from_flat_rows, stacked_on_the_batch]
)
def test_any_spelling_of_heads_ends_in_one_product_and_no_scale(heads, batch):
    def build(x):
        q, k, v = heads(x)
        return tf.nn.softmax(0.3 * (q @ tf.linalg.matrix_transpose(k))) @ v

    model, _ = run(build, "serve", fed=(batch, 3, 4))

    floats = [node.op for node in model.graph if node.outputs[0].dtype is gr.DType.FLOAT32]
    assert [floats.count(op) for op in ("MatMul", "Transpose", "Mul")] == [1, 1, 0]


def dense(x):
    rows = tf.nn.bias_add(tf.reshape(x, [-1, 4]) @ weights(4, 4), weights(4))
    return tf.reshape(rows, tf.shape(x))


@pytest.mark.parametrize(
    ("activation", "is_gelu"),
    [
        (lambda x: 0.5 * x * tf.math.erfc(-x * 0.5**0.5), True),
        (lambda x: x * ((tf.math.erf(x / 2**0.5) + 1) / 2), True),
        (lambda x: 0.5 * x * (1 + tf.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
        (lambda x: x * tf.sigmoid(1.5957691 * x + 0.07135482 * x**3), True),
        (lambda x: (x + x * tf.math.erf(x / 1.41421)) * 3, True),
        (lambda x: 0.5 * x * tf.math.erfc(-x * 0.7), False),
        (lambda x: 0.5 * x * (1 - tf.math.erf(x / 2**0.5)), False),
    ],
)
def test_gelus(activation, is_gelu):
    assert run(lambda x: activation(dense(x)), "simplify_gelus")[1].changed == is_gelu


def with_moments(x, axis=-1):
    mean, variance = tf.nn.moments(x, [axis], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, weights(1, 4), weights(4), 1e-5)


def with_mean_square(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.maximum(tf.reduce_mean(tf.square(x), -1, keepdims=True) - tf.square(mean), 0.0)
    scale = tf.math.rsqrt(variance + 1e-3) * weights(4)
    return x * scale + (-mean * scale + 0.5)


def with_sums(x):
    centered = x - tf.expand_dims(tf.reduce_sum(x, 2) / 4, -1)
    deviation = (tf.reduce_sum(centered**2, 2) / 3 + 1e-3) ** 0.5
    return weights(4) * centered / tf.reshape(deviation, [tf.shape(x)[0], tf.shape(x)[1], 1])


def broadcast_wrongly(x):
    """The mean lacks its axis, so it is subtracted from the wrong elements."""
    centered = x[0, :1] - tf.reduce_mean(square := tf.tile(x[0, :1], [4, 1]), -1) + square
    return centered / tf.sqrt(tf.reduce_mean(centered, -1, keepdims=True) ** 2 + 1)


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (with_moments, "layer norms"),
        (with_mean_square, "layer norms"),
        (with_sums, "layer norms"),
        (lambda x: x / tf.sqrt(tf.reduce_mean(x * x, -1, True) + 0.1) * weights(4), "RMS norms"),
        (lambda x: with_moments(x, 1), "other axes"),
        (lambda x: (with_moments(x) + 49152.0) - 49152.0, "to round"),
        (lambda x: x / (tf.math.reduce_std(x, -1, True) + 0.1), "not part of"),
        (broadcast_wrongly, "not the root of a variance"),
    ],
)
def test_a_norm_is_rewritten_or_gets_a_reason(build, found):
    _, report = run(build, "simplify_layer_norms")
    assert report.changed == found.endswith("norms")
    assert found in (report.counts if report.changed else report.skips[0].reason)


@pytest.mark.parametrize("size", [3, 256])
def test_a_keras_2_layer_norm_over_two_axes(size):
    def build(x):
        rows = tf.reshape(x, [1, -1, size * size, 1])
        ones = tf.ones(tf.shape(rows)[1:2])
        y = tf.compat.v1.nn.fused_batch_norm(rows, ones, tf.zeros_like(ones), data_format="NCHW")
        return tf.reshape(y[0], tf.shape(x)) * weights(size, size) + weights(size, size)

    model, _ = run(build, "serve(device='CPU')", (None, size, size), (2, size, size))

    assert "FusedBatchNormV3" not in ops(model)


def test_a_layer_norm_whose_mean_is_read_gets_a_reason():
    def build(x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, weights(4), weights(4), 0.1) * mean

    model = gr.from_proto(graph_of(build, (None, 4)), outputs=["y"])

    found = reasons(gr.run(model, "simplify_layer_norms"), "simplify_layer_norms")
    assert found == {"other nodes read the statistics of this layer norm"}


def test_contract():
    def block(x):
        y = 0.5 * (y := dense(with_moments(x))) * tf.math.erfc(-y * 0.5**0.5)
        return attention_as_in_bert(y)

    passes = "fuse_attention,simplify_gelus,simplify_layer_norms"
    assert_pass_contract(graph_of(block, (None, 3, 4)), passes, outputs=["y"])

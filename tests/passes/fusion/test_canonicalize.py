import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.verifying import placeholder

raw = tf.raw_ops
SHAPE = [None, 3, 4]


def shifted(x, axis=-1):
    return x - tf.expand_dims(tf.maximum(-np.inf, tf.reduce_max(x, axis)), axis)


def softmax(x, axis=-1):
    powers = tf.exp(shifted(x, axis))
    return powers / tf.reduce_sum(powers, axis, keepdims=True)


def log_softmax(x):
    x = shifted(x)
    return x - tf.math.log(tf.reduce_sum(tf.exp(x), 2))[..., None]


def erfc(x, threshold=2.0):
    """As JAX expands it."""

    def polynomial(x, coefficients):
        first, *rest = map(float, coefficients.split())
        return functools.reduce(lambda total, c: total * x + c, rest, first)

    square, size = x * x, abs(x)
    near = "7.85386146e-5 -8.0101937e-4 .00518832775 -.0268538129 .112835854 -.37612626 1.12837911"
    middle = """.0232682 -.138703942 .368742466 -.582473278 .621000468 -.494451523 .340488
        -.274112701 .563825965"""
    far = "-10.477664 12.9772 -7.49551868 2.92101908 -1.01526523 .42184633 -.282076746 .564189494"
    tail = tf.where(size < threshold, *(polynomial(1 / square, each) for each in (middle, far)))
    tail = tf.where(-square < -88.7228394, 0.0, tf.exp(-square) * (1 / size) * tail)
    return tf.where(size < 1, 1 - x * polynomial(square, near), tf.where(x < 0, 2 - tail, tail))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: raw.Div(x=raw.Add(x=1.0, y=x), y=x), {"AddV2": 1, "RealDiv": 1}),
        (lambda x: x / tf.sqrt(x * x), {"Mul": 2, "Rsqrt": 1}),
        (lambda x: tf.reduce_sum(x, [1, -1]) / 12, {"Mean": 1}),
        (lambda x: tf.reduce_sum(x, [0, -1]) / 4, {"Sum": 1, "RealDiv": 1}),
        (lambda x: (0.25 * tf.reduce_sum(x, 2))[..., None], {"Mean": 1}),
        (lambda x: tf.reduce_max(x, 2)[:, None], {"Max": 1, "ExpandDims": 1}),
        (lambda x: -tf.squeeze(tf.expand_dims(x, 1), 1), {"Neg": 1}),
        (lambda x: tf.expand_dims(tf.reshape(x, [-1, 12]), 0), {"Reshape": 1}),
        (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [0, 2, 1]), {"Transpose": 1}),
        (lambda x: x @ tf.transpose(x, [0, 2, 1]), {"BatchMatMulV2": 1}),
        (lambda x: -tf.stack(tf.unstack(x, axis=1), 1), {"Neg": 1}),
        (lambda x: tf.stack(tf.unstack(x, axis=1), 2), {"Unpack": 1, "Pack": 1}),
        (lambda x: x @ tf.stack([tf.constant(random(4, 2))]), {"BatchMatMulV2": 1}),
        (lambda x: tf.minimum(tf.maximum(0.0, x + 1), 6.0), {"AddV2": 1, "Relu6": 1}),
        (lambda x: tf.maximum(x, 0.0), {"Maximum": 1}),
        (lambda x: tf.maximum(x, [0.0] * 4), {"Maximum": 1}),
        (lambda x: tf.maximum(tf.minimum(x, 1.0), 0.0), {"Maximum": 1, "Minimum": 1}),
        (lambda x: 1 / (1 + tf.exp(-x)), {"Sigmoid": 1}),
        (lambda x: tf.where(x > 0, x, tf.math.expm1(tf.where(x > 0, 0.0, x))), {"Elu": 1}),
        (softmax, {"Softmax": 1}),
        (
            lambda x: softmax(x, 1),
            dict.fromkeys(["Max", "ExpandDims", "Sub", "Exp", "Sum", "RealDiv"], 1),
        ),
        (log_softmax, {"LogSoftmax": 1}),
        (erfc, {"Erfc": 1}),
    ],
)
def test_spellings(build, expected):
    feeds = random(2, 3, 4), random(0, 3, 4)
    model, _ = rewrite(
        lambda: build(placeholder(shape=SHAPE)), "canonicalize", *feeds, tolerance=1e-6
    )
    assert computing_ops(model) == expected


@pytest.mark.parametrize("activation", [lambda x: tf.maximum(x + 1, 0.0), softmax])
@pytest.mark.parametrize("is_filled", [True, False])
def test_an_activation_stays_spelled_out_where_the_model_uses_nan(activation, is_filled):
    def build():
        x = placeholder(shape=SHAPE)
        y = activation(tf.where(x < 9, x, np.nan) if is_filled else x)
        return y if is_filled else tf.where(tf.math.is_nan(y), -1.0, y)

    model, _ = rewrite(build, "canonicalize", random(2, 3, 4))

    assert not {"Relu", "Softmax"} & set(computing_ops(model))


def test_a_near_miss_of_erfc_stays():
    model, _ = rewrite(lambda: erfc(placeholder(shape=SHAPE), 1.5), "canonicalize", random(2, 3, 4))
    assert "Erfc" not in computing_ops(model)


def test_a_reshape_infers_the_same_size_for_an_empty_batch():
    def build():
        x = placeholder(shape=[None, None, 4])
        return tf.reshape(tf.reshape(x, [-1, 4]), [tf.shape(x)[0], -1, 2])

    model, _ = rewrite(build, "canonicalize", random(0, 3, 4), random(2, 3, 4))
    assert computing_ops(model)["Reshape"] == 2

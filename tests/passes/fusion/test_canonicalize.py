import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.verifying import placeholder

raw = tf.raw_ops
SHAPE = [None, 3, 4]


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
    ],
)
def test_spellings(build, expected):
    feeds = random(2, 3, 4), random(0, 3, 4)
    model, _ = rewrite(
        lambda: build(placeholder(shape=SHAPE)), "canonicalize", *feeds, tolerance=1e-6
    )
    assert computing_ops(model) == expected


def test_a_reshape_infers_the_same_size_for_an_empty_batch():
    def build():
        x = placeholder(shape=[None, None, 4])
        return tf.reshape(tf.reshape(x, [-1, 4]), [tf.shape(x)[0], -1, 2])

    model, _ = rewrite(build, "canonicalize", random(0, 3, 4), random(2, 3, 4))
    assert computing_ops(model)["Reshape"] == 2

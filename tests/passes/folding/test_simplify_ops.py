import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import nodes_of, placeholder

PASS = "simplify_ops"
raw = tf.raw_ops


def simplify(build, shape, value, **options):
    return rewrite(lambda: build(placeholder("x", shape=shape)), PASS, value, **options)[0]


def test_ops_that_do_nothing_go():
    def build(x):
        x = raw.Cast(x=tf.stop_gradient(x), DstT=tf.float32)
        return tf.reshape(tf.transpose(1.0 * x, [0, 1]), [-1, 2]) / tf.stop_gradient(1.0)

    assert not computing_ops(simplify(build, [None, 2], [[np.nan, -np.inf], [1.0, 2.0]]))


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ([2, 2], lambda x: x * [[[1.0]]]),
        ([2, 2], lambda x: 1.0 / x),
        ([2, 2], lambda x: x + 0.0),
        ([2, 2], lambda x: tf.transpose(x, [1, 0])),
        ([None, None], lambda x: tf.reshape(x, [-1, 1])),
        ([2, 2], lambda x: tf.cast(x, tf.float64)),
    ],
)
def test_ops_that_only_look_idle_stay(shape, build):
    assert len(computing_ops(simplify(build, shape, random(2, 2)))) == 1


@pytest.mark.parametrize("op", [raw.Conv2D, raw.DepthwiseConv2dNative])
@pytest.mark.parametrize(
    ("size", "stride", "pads", "is_same"),
    [
        (6, 2, [0, 1], True),
        (7, 2, [1, 1], True),
        (None, 1, [1, 1], True),
        (6, 2, [1, 1], False),
        (None, 2, [0, 1], False),
    ],
)
def test_a_pad_goes_only_where_it_is_same_padding(op, size, stride, pads, is_same):
    def build(x):
        x = tf.pad(x, [[0, 0], pads, pads, [0, 0]])
        strides = [1, stride, stride, 1]
        return op(input=x, filter=random(3, 3, 2, 2), strides=strides, padding="VALID")

    image = random(2, size or 7, size or 7, 2)
    model = simplify(build, [None, size, size, 2], image, tolerance=1e-5)
    assert bool(nodes_of(model, "Pad")) != is_same


@pytest.mark.parametrize(("target", "before"), [([2, -1, 4], "MatMul"), ([2, -1, 2], "Reshape")])
def test_a_bias_moves_up_if_its_axis_is_the_products(target, before):
    def build(x):
        return tf.nn.bias_add(tf.reshape(x @ random(3, 4), target), random(target[-1]))

    (bias,) = nodes_of(simplify(build, [None, 3], random(6, 3)), "BiasAdd")
    assert bias.inputs[0].node.op == before


@pytest.mark.parametrize(
    ("width", "constant", "widened"),
    [
        (32, (3,), (32, 3)),
        (32, (1, 1, 1, 3), (1, 1, 32, 3)),
        (None, (3,), (3,)),
        (32, (3, 1, 1), (3, 1, 1)),
    ],
)
def test_a_constant_for_each_colour_is_repeated_along_the_row(width, constant, widened):
    model = simplify(lambda x: x / random(*constant), [None, 3, width, 3], random(2, 3, 32, 3))
    assert nodes_of(model, "RealDiv")[0].inputs[1].constant.shape == widened


def test_the_scales_of_compressed_weights_stay_narrow():
    def build(x):
        return x + tf.cast(np.ones((1, 1, 32, 3), np.int8), tf.float32) * random(3)

    model = simplify(build, [None, 3, 32, 3], random(2, 3, 32, 3))
    assert nodes_of(model, "Mul")[0].inputs[1].constant.shape == (3,)


@pytest.mark.parametrize("is_inferred", [False, True])
def test_a_bias_stays_before_a_reshape_that_infers_a_size(is_inferred):
    def build(x):
        batch, length = tf.shape(x)[0], tf.shape(x)[1]
        rows = tf.matmul(tf.reshape(x, [-1, 4]), random(4, 4))
        # No analysis knows that this is the batch size.
        rows = tf.reshape(rows, [tf.abs(batch), length, 4]) + random(4)
        return tf.reshape(rows, [batch, -1 if is_inferred else length, 2, 2])

    model = simplify(build, [None, None, 4], np.zeros([0, 3, 4], np.float32))

    assert ("AddV2" in computing_ops(model)) == is_inferred

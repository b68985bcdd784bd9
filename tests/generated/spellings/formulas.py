"""Layer norms, RMS norms and GELUs."""

import math

import tensorflow as tf

from tests.generated.spellings import linear
from tests.generated.spellings.network import at_any_rank


def _mean(net, x, axis):
    match net.usually("Mean", "Mean", "Sum", "ExpandDims"):
        case "Sum" if count := x.shape[axis]:
            total = tf.reduce_sum(x, axis, keepdims=True)
            return net.scale(total, 1 / net.near(count, count + 1))
        case "ExpandDims":
            return net.shared(tf.expand_dims(tf.reduce_mean(x, axis), axis))
    return net.shared(tf.reduce_mean(x, axis, keepdims=True))


def _moments(net, x, axis):
    if net.chance(0.25):
        if net.usually(True, False):
            return map(net.shared, tf.nn.moments(x, [axis], keepdims=True))
        return (tf.expand_dims(each, axis) for each in tf.nn.moments(x, [axis]))
    mean = _mean(net, x, axis)
    match net.choose("centered", "difference", "squares", "squares"):
        case "centered":
            return mean, _mean(net, net.square(net.near(x - mean, x + mean, x)), axis)
        case "difference":
            return mean, _mean(net, tf.math.squared_difference(x, mean), net.near(axis, 0))
    variance = net.near(tf.subtract, tf.add)(_mean(net, net.square(x), axis), net.square(mean))
    return mean, tf.maximum(variance, net.near(0.0, 0.5)) if net.chance(0.3) else variance


def _inverse_root(net, variance):
    radicand = net.add(variance, net.choose(0.1, 0.1, 0.03, 1.0))
    spellings = [tf.math.rsqrt, lambda v: 1 / tf.sqrt(v), lambda v: v**-0.5]
    wrong = [tf.sqrt, lambda v: 1 / (tf.sqrt(v) + 0.1), tf.math.reciprocal]
    return net.shared(net.near(net.usually(*spellings), *wrong)(radicand))


def _normalized(net, x):
    axis = net.near(net.choose(-1, x.shape.rank - 1), max(x.shape.rank - 2, 0))
    mean, variance = _moments(net, x, axis)
    centered = net.near(x, tf.sin(x), -x)
    match net.usually(net.choose("factor", "factor", "rsqrt"), "rsqrt", "sqrt"):
        case "factor":  # As `tf.nn.batch_normalization` and Keras 3 have it.
            factor = net.mul(_inverse_root(net, variance), net.per_channel(x))
            return net.add(net.mul(centered, factor), net.per_channel(x) - net.mul(mean, factor))
        case "rsqrt":
            y = net.mul(net.shared(centered - mean), _inverse_root(net, variance))
        case _:
            y = net.shared((centered - mean) / tf.sqrt(net.add(variance, 0.1)))
    y = net.rounded(y)
    y = net.mul(y, net.near(net.per_channel, tf.cos)(x)) if net.chance(0.8) else y
    return net.bias(y) if net.chance(0.8) else y


def _as_batch_norm(net, x):
    """Keras 2 normalizes each row as a channel."""
    shape = tf.shape(x)
    rows = tf.reduce_prod(shape[:-1])
    image = tf.reshape(x, [1, rows, x.shape[-1], 1])
    scale, offset = tf.fill([rows], net.near(1.0, 2.0)), tf.fill([rows], net.near(0.0, 1.0))
    y, mean, _ = tf.compat.v1.nn.fused_batch_norm(
        image, scale, offset, epsilon=0.1, data_format="NCHW"
    )
    net.shared(mean)
    return net.bias(net.mul(tf.reshape(net.shared(y), shape), net.per_channel(x)))


@at_any_rank
def layer_norm(net, x):
    return net.rounded((_as_batch_norm if net.chance(0.15) else _normalized)(net, x))


@at_any_rank
def rms_norm(net, x):
    squares = _mean(net, net.square(x), net.near(-1, 0))
    y = net.mul(net.mul(x, _inverse_root(net, squares)), net.per_channel(x))
    return net.rounded(y)


def _tanh_argument(net, x):
    cubic, scale = net.near(0.044715, 0.05, 0.44715), net.near(math.sqrt(2 / math.pi), 0.8, 1)
    match net.choose("Pow", "Pow", "products", "factored"):
        case "Pow":
            cube = net.shared(x ** net.near(3.0, 2.0))
        case "products":
            cube = net.mul(net.square(x), x)
        case _:
            return net.mul(net.scale(x, scale), net.add(net.scale(net.square(x), cubic), 1.0))
    return net.scale(net.add(x, net.scale(cube, cubic)), scale)


@at_any_rank
def gelu(net, x):
    if x.shape.rank > 1 and net.chance(0.5):  # As a Dense layer of Keras 2 has it.
        product = tf.tensordot(x, net.weight(net.width, net.width), 1)
        x = net.shared(tf.nn.bias_add(product, net.weight(net.width)))
    elif net.chance(0.8):
        x = linear.affine(net, x, net.width)
    inner = net.near(x, tf.abs(x), -x)
    root = net.near(net.usually(math.sqrt(2), 1.41421), 1.4, 2)
    match net.choose("Erf", "Erfc", "Erfc", "Erfc", "Tanh", "Tanh", "library"):
        case "Erf":
            gate = net.add(net.shared(tf.math.erf(net.scale(inner, 1 / root))), net.near(1.0, 0.9))
        case "Erfc":
            negated = net.scale(-inner, 1 / root) if net.chance(0.5) else inner * (-1 / root)
            gate = net.shared(tf.math.erfc(negated))
        case "Tanh":
            squash = net.near(tf.tanh, tf.math.erf, tf.sigmoid)
            gate = net.add(net.shared(squash(_tanh_argument(net, inner))), 1.0)
        case _:
            return net.rounded(tf.nn.gelu(x, approximate=net.chance(0.5)))
    half, (first, second) = net.near(0.5, 0.505, 0.51, 1), net.rng.sample([x, net.rounded(gate)], 2)
    if net.chance(0.3):
        return net.scale(net.mul(first, second), half)
    return net.rounded(net.mul(net.scale(first, half), second))

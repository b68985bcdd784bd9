"""Blocks of image networks: PReLUs, norms after them, odd convolutions, and channels first."""

import numpy as np
import tensorflow as tf

from tests.generated.spellings import linear

_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def prelu(net, x):
    slopes = net.near(net.per_channel(x), 2 * net.per_channel(x), 0.0)
    slopes = slopes if net.chance(0.8) else 0.2
    relu, other = (lambda v: net.shared(tf.nn.relu(v))), net.near(x, x + 1, tf.sin(x))
    match net.choose("keras", "keras", "abs", "extremes", "where"):
        case "keras":
            return net.add(relu(x), net.mul(-slopes, relu(-other)))
        case "abs":
            return net.add(relu(x), net.scale(net.mul(slopes, x - abs(other)), net.near(0.5, 1)))
        case "extremes":
            return net.add(tf.maximum(x, net.near(0.0, 1.0)), net.mul(slopes, tf.minimum(other, 0)))
    return tf.where(x > 0, x, net.mul(other, slopes))


def _quantized(net, *shape):
    weights = net.stored(net.array(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5))
    if net.chance(0.4):
        return weights
    low, high = (net.stored(np.array(bound, "f")) for bound in (-0.5, 0.75))
    return tf.quantization.fake_quant_with_min_max_vars(weights, low, high, net.choose(8, 10))


def _convolve(net, x, window, count, padding="SAME"):
    y = tf.nn.conv2d(x, _quantized(net, *window, x.shape[-1], count), 1, padding)
    return net.bias(net.shared(y)) if net.chance(0.7) else y


def _image(net, h, height):
    """The sequence's mean as an image of a fixed size."""
    pixels = net.array(height, 2, net.width) * tf.reduce_mean(h, 1)[:, None, None]
    return tf.ensure_shape(pixels, [None, height, 2, net.width])


def image_block(net, h):
    """An activation and a norm, and then a convolution on a tiny image or with few filters."""
    is_tiny = net.chance(0.6)
    if is_tiny:
        x = _image(net, h, net.choose(1, 2, 2, 3))
    else:
        x = _convolve(net, h[:, None] * tf.sin(h)[:, :, None], [1, 1], 12)
    x = linear.batch_norm(net, prelu(net, x) if net.chance(0.8) else tf.nn.relu(x))
    if net.chance(0.25):
        x = net.shared(net.choose(tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, [1, 2], 1, "SAME"))
    if not is_tiny:
        return h + tf.reduce_mean(_convolve(net, x, [net.choose(3, 4), 3], 1), 2)
    window, padding = net.choose(([3, 3], "SAME"), ([5, 4], "SAME"), (x.shape[1:3], "VALID"))
    y = net.choose(tf.tanh, tf.identity)(_convolve(net, x, window, net.width, padding))
    return h + tf.reduce_sum(y * net.array(*y.shape[1:]), [1, 2])[:, None]


def channels_first(net, h):
    """A CPU cannot run these ops, so the model that gives the right answers transposes for each."""

    def windowed(op, x, *operands):
        with tf.name_scope("windowed"):  # The two models must name their outputs alike.
            if net.has_gpu:
                return tf.identity(op(x, *operands, data_format="NCHW"))
            return tf.identity(tf.transpose(op(tf.transpose(x, _TO_LAST), *operands), _TO_FIRST))

    def convolve(x):
        filters = _quantized(net, net.choose(1, 2), 2, x.shape[1], net.width)
        y = net.shared(windowed(tf.nn.conv2d, x, filters, 1, "SAME"))
        return tf.nn.bias_add(y, net.weight(net.width), "NCHW") if net.chance(0.6) else y

    x = convolve(tf.transpose(tf.stack([h, tf.sin(h)], 1), _TO_FIRST))
    for _ in range(net.choose(1, 2, 3)):
        match net.choose("prelu", "prelu", "pool", "residual", "gate", "joined", "pad", "softmax"):
            case "prelu":
                x = tf.nn.relu(x) - net.mul(net.weight(net.width, 1, 1), tf.nn.relu(-x))
            case "pool":
                x = windowed(net.choose(tf.nn.max_pool2d, tf.nn.avg_pool2d), x, [2, 1], 1, "SAME")
            case "residual":
                x = net.add(x, convolve(tf.tanh(x)))
            case "gate":
                x = net.mul(x, tf.reduce_mean(x, net.choose([2, 3], [1], [-1]), keepdims=True))
            case "joined":
                x = convolve(tf.concat([*tf.split(x, 2, 1)[::-1], tf.cos(x)], 1))
            case "pad":
                x = tf.pad(x, [[0, 0], [0, 0], [1, 0], [0, 0]])
            case "softmax":
                x = tf.nn.softmax(x)
    return tf.transpose(tf.reduce_mean(x, 2), [0, 2, 1])

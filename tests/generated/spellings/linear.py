"""Dense layers, convolutions and batch norms."""

import numpy as np
import tensorflow as tf

from tests.generated.spellings.network import at_any_rank


def product(net, x, width, spelling=None):
    """`x @ weights` along the last axis. Siblings pass one `spelling`, as a seed."""
    *leading, depth = x.shape
    ways = ["tensordot", "einsum", "einsum", "rows", "rows", "matmul", "matmul", "convolution"]
    spelling = net.rng.randrange(2**16) if spelling is None else spelling
    way, is_transposed = ways[spelling % len(ways)], spelling // len(ways) % 4 == 0
    if way == "convolution" and len(leading) in (2, 3):
        image = x if len(leading) == 3 else tf.expand_dims(x, 1)
        y = tf.nn.conv2d(image, net.weight(1, 1, depth, width), 1, net.choose("SAME", "VALID"))
        return net.shared(y if len(leading) == 3 else tf.squeeze(y, 1))
    kernel = net.weight(width, depth) if is_transposed else net.weight(depth, width)
    if way == "einsum":
        axes, weights = net.choose("...", "abcd"[: len(leading)]), "oi" if is_transposed else "io"
        if net.chance(0.15):
            return net.shared(tf.einsum(f"{weights},{axes}i->{axes}o", kernel, x))
        return net.shared(tf.einsum(f"{axes}i,{weights}->{axes}o", x, kernel))
    if way == "tensordot" or not leading:
        return net.shared(tf.tensordot(x, kernel, [[len(leading)], [int(is_transposed)]]))
    if way == "rows" and len(leading) > 1:
        rows = net.shared(tf.matmul(tf.reshape(x, [-1, depth]), kernel, transpose_b=is_transposed))
        sizes = [net.size(x, axis) for axis in range(len(leading))]
        return net.shared(tf.reshape(rows, [*sizes, width]))
    return net.shared(tf.matmul(x, kernel, transpose_b=is_transposed))


def affine(net, x, width, spelling=None):
    y = product(net, x, width, spelling)
    return net.bias(y) if net.chance(0.75) else y


@at_any_rank
def dense(net, x):
    y = affine(net, x, net.width)
    if net.chance(0.3):
        y = net.scale(y, net.choose(0.5, -2, 1))
    activation = net.choose(tf.nn.relu, tf.tanh, tf.nn.elu, tf.nn.leaky_relu, tf.identity)
    return activation(net.rounded(y))


def computed_weights(net, h):
    """A dense layer whose matrix or bias differs from call to call."""
    rows = tf.reshape(h, [-1, net.width])
    computed = tf.tanh(tf.matmul(rows, rows, transpose_a=True) / 8)
    if net.chance(0.25):
        return net.add(product(net, h, net.width), computed[0])
    if net.chance(0.6):
        return net.bias(tf.tensordot(h, computed, 1))
    return net.bias(tf.einsum("bti,io->bto", h, computed) if net.chance(0.5) else h @ computed)


def batch_norm(net, x):
    width = x.shape[-1]
    variance = net.stored(np.abs(net.array(width)) + 0.5)
    if x.shape.rank == 4 and net.chance(0.6):
        op = net.choose(tf.raw_ops.FusedBatchNormV3, tf.raw_ops.FusedBatchNorm)
        weights = {key: net.weight(width) for key in ("scale", "offset", "mean")}
        options = {"epsilon": 0.1, "is_training": net.near(False, True)}
        return net.shared(op(x=x, variance=variance, **weights, **options).y)
    if net.chance(0.5):
        mean, offset, scale = (net.per_channel(x) for _ in range(3))
        return net.shared(tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3))
    centered = net.shared(net.near(tf.subtract, lambda a, b: b - a)(x, net.per_channel(x)))
    return net.bias(net.mul(net.shared(centered / tf.sqrt(variance)), net.per_channel(x)))


@at_any_rank
def normalized_dense(net, x):
    if net.chance(0.2):
        return affine(net, batch_norm(net, x), net.width)
    y = net.near(net.shared, tf.nn.relu)(net.rounded(affine(net, x, net.width)))
    return net.rounded(batch_norm(net, y))


def convolution(net, h):
    """Plain, grouped or depthwise, at times padded by hand, and with a batch norm on one side."""
    width, window = net.width, net.choose(1, 2, 3)
    image = tf.stack([h, tf.sin(h)], 1) if net.chance(0.5) else tf.expand_dims(h, 1)
    if net.chance(0.15):
        image = batch_norm(net, image)
    padding = net.choose("SAME", "SAME", "by hand", "explicit")
    if padding != "SAME":
        before = net.near((window - 1) // 2, window - 1)
        sizes = [[0, 0], [0, 0], [before, window - 1 - before], [0, 0]]
        if padding == "by hand":
            image = net.shared(tf.pad(image, sizes, constant_values=net.near(0, 1)))
        padding = "VALID" if padding == "by hand" else sizes
    if groups := net.choose(0, 1, 2, 2, 2, width, width):
        y = tf.nn.conv2d(image, net.weight(1, window, width // groups, width), 1, padding)
    else:
        padding = "SAME" if isinstance(padding, list) else padding  # oneDNN aborts on that one.
        y = tf.nn.depthwise_conv2d(image, net.weight(1, window, width, 1), [1] * 4, padding)
    y = net.bias(net.shared(y)) if net.chance(0.5) else y
    y = batch_norm(net, y) if net.chance(0.7) else y
    return tf.reduce_mean(net.choose(tf.nn.relu6, tf.identity)(y), 1)

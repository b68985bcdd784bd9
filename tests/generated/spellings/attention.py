"""Attention, and other products of a sequence with itself."""

import numpy as np
import tensorflow as tf

from tests.generated.spellings import linear

_HEADS_FIRST = [0, 2, 1, 3]


def attention(net, h):
    heads, depth = net.choose(1, 2, 2, 3), net.choose(2, 3)
    q, k, v = _projections(net, h, heads, depth)
    k = net.near(k, q, v)  # Then one value has two roles.
    if net.chance(0.3):
        q = tf.reduce_sum(q, 2, keepdims=True) / 2
    factor, scaled = depth**-0.5, net.choose("q", "q", "k", "both", *["scores"] * 4, "masked", "")
    q = _scale(net, q, factor) if scaled in ("q", "both") else q
    k = _scale(net, k, factor) if scaled in ("k", "both") else k
    scores = _similarities(net, q, k)
    scores = _scale(net, scores, factor) if scaled == "scores" else scores
    scores = _masked(net, scores, h)
    scores = _scale(net, scores, factor) if scaled == "masked" else scores
    weights = net.shared(tf.nn.softmax(scores, net.near(-1, 2)))
    mixed = weights @ v if net.chance(0.5) else tf.einsum("bhqk,bhkd->bhqd", weights, v)
    if mixed.shape[2] is not None and mixed.shape[2] != h.shape[1]:
        mixed = tf.reduce_mean(mixed, 2, keepdims=True)
    if net.chance(0.4):
        y = net.bias(tf.einsum("bhtd,hdo->bto", mixed, net.weight(heads, depth, net.width)))
    else:
        sizes = [net.size(mixed, 0), net.size(mixed, 2), heads * depth]
        y = linear.affine(net, tf.reshape(tf.transpose(mixed, _HEADS_FIRST), sizes), net.width)
    return h + y


def _projections(net, h, heads, depth):
    """The query, key and value, each of shape [batch, heads, time, depth]."""
    width, leading = heads * depth, net.leading(h)
    spelling, has_own_sizes = net.rng.randrange(2**16), net.chance(0.3)

    def split(y):
        sizes = [net.size(y, 0), net.size(y, 1)] if has_own_sizes else leading
        if heads == depth and net.near(False, True):
            return tf.transpose(tf.reshape(y, [*sizes, depth, heads]), [0, 3, 1, 2])
        y = net.shared(tf.reshape(y, [*sizes, heads, depth]))
        return net.shared(tf.transpose(y, _HEADS_FIRST))

    def by_einsum():
        kernel = net.weight(net.width, heads, depth)
        if spelling % 2:
            y = tf.einsum("bti,ihd->bhtd", h, kernel)
            return net.add(y, net.weight(heads, 1, depth)) if net.chance(0.5) else y
        y = net.add(tf.einsum("bti,ihd->bthd", h, kernel), net.weight(heads, depth))
        return tf.transpose(y, _HEADS_FIRST)

    match net.choose(*["separate"] * 4, "einsum", "einsum", "split", "sliced", "indexed", "stack"):
        case "separate":
            sources = [net.near(h, tf.sin(h)) for _ in range(3)]
            return [split(linear.affine(net, x, width, spelling)) for x in sources]
        case "einsum":
            return [by_einsum() for _ in range(3)]
        case "split":
            return [*map(split, tf.split(linear.affine(net, h, 3 * width), 3, net.choose(-1, 2)))]
        case "sliced":
            packed = linear.affine(net, h, 3 * width)
            starts = [0, net.near(width, 0, 1), 2 * width]
            return [split(packed[..., start : start + width]) for start in starts]
        case "indexed":
            packed = tf.reshape(linear.affine(net, h, 3 * width), [*leading, 3, heads, depth])
            packed = net.shared(tf.transpose(packed, [2, 0, 3, 1, 4]))
            return tf.unstack(packed) if net.chance(0.4) else [packed[k] for k in range(3)]
    return [tf.stack(tf.split(linear.affine(net, h, width), heads, 2), 1) for _ in range(3)]


def _scale(net, x, factor):
    if net.near(False, True):  # A factor for each head, or a quotient the other way round.
        return x * net.weight(x.shape[1], 1, 1) if net.chance(0.6) else factor / (2 + tf.sin(x))
    return net.scale(x, factor)


def _similarities(net, q, k):
    match net.choose("adjoint", "transpose", "einsum", "einsum"):
        case "adjoint":
            return net.shared(tf.matmul(q, k, transpose_b=True))
        case "transpose":
            return net.shared(q @ tf.transpose(k, [0, 1, 3, 2]))
    if net.chance(0.3):
        return net.shared(tf.einsum("bhkd,bhqd->bhqk", k, q))
    return net.shared(tf.einsum("bhqd,bhkd->bhqk", q, k))


def _masked(net, scores, h):
    """With a mask that is smaller than the scores, or as large, or larger if there is one query."""
    is_kept, length = net.inputs["x"][:, :, 0] > -0.5, tf.shape(h)[1]
    kinds = ["", "padding", "causal", "select", "learned"]
    match net.choose(*kinds, *["each query"] * (10 if scores.shape[2] == 1 else 1)):
        case "padding":
            # Not so large that a row without any kept step loses the digits of its scores.
            return net.add(scores, (1 - tf.cast(is_kept, tf.float32))[:, None, None] * -30)
        case "causal":
            lower = tf.linalg.band_part(tf.ones([length, length]), -1, 0)
            return net.add(scores, (1 - lower) * -1e9)
        case "select":
            return tf.where(is_kept[:, None, None], scores, -1e9)
        case "learned":
            return net.add(scores, net.weight(scores.shape[1], 1, h.shape[1] or 1))
        case "each query":
            return net.add(scores, h[:, None, :, :1] * h[:, None, None, :, 1])
    return scores


def stacked_heads(net, h):
    """Attention with its heads along the batch."""
    q, k, v = (tf.concat(tf.split(linear.affine(net, h, 4), 2, 2), 0) for _ in range(3))
    scores = net.scale(q @ tf.transpose(net.near(k, q), [0, 2, 1]), 0.7)
    mixed = tf.concat(tf.split(tf.nn.softmax(scores) @ v, 2, 0), 2)
    return h + linear.affine(net, mixed, net.width)


def similarity(net, h):
    """One node reads a projection twice, and a scale follows or goes before."""
    x = h if net.chance(0.5) else h[:, 0]
    y = linear.affine(net, x, net.width)
    y = net.scale(y, 0.5) if net.chance(0.2) else y
    match net.choose("einsum", "einsum", "matmul", "elementwise"):
        case "einsum":
            pairs = tf.einsum("bid,bjd->bij" if x is h else "id,jd->ij", y, y)
        case "matmul":
            pairs = tf.matmul(y, y, transpose_b=True)
        case _:
            pairs = net.choose(tf.multiply, tf.add, tf.maximum)(y, y)
    pairs = net.scale(pairs, net.choose(0.25, -0.5, np.pi / 8))
    summary = tf.reduce_sum(tf.nn.softsign(pairs), -1, keepdims=True)
    return h + (summary if x is h else summary[:, None])

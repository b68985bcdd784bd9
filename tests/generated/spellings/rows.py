"""Layers of which few rows matter: one position, repeated rows, and padded sequences."""

import numpy as np
import tensorflow as tf

from tests.generated.spellings import attention, formulas, linear, lookups
from tests.generated.spellings.network import ID_LIMIT

_HEADS_FIRST = [0, 2, 1, 3]


def _row_wise(net, h):
    layer = net.choose(linear.dense, linear.dense, formulas.layer_norm, formulas.gelu)
    y = net.near(layer, lambda _, x: tf.cumsum(x, 1), lambda _, x: tf.nn.softmax(x, 1))(net, h)
    return tf.nn.softsign(y)


def _one_position(net, y):
    """Of shape [batch, width]."""
    length, batch = net.size(y, 1), net.size(y, 0)
    each = tf.cast(net.inputs["ids"][:, 0], tf.int32) % length
    return net.choose(
        lambda: y[:, 0],
        lambda: y[:, -1, :],
        lambda: tf.squeeze(y[:, 0:1, :], 1),
        lambda: tf.reduce_sum(y[:, net.near(-1, -2, 1) :], 1),
        lambda: y[:, length - 1],
        lambda: y[:, tf.reduce_sum(each) % length - length],
        lambda: tf.slice(y, [0, net.choose(0, length - 1), 0], [-1, 1, -1])[:, 0],
        lambda: tf.gather(y, net.choose(0, length - 1), axis=1),
        lambda: tf.gather(y, each, batch_dims=1),
        lambda: tf.gather(y, tf.cast(each[:, None], tf.int64), batch_dims=1)[:, 0],
        lambda: tf.gather_nd(y, tf.stack([tf.range(batch) * net.near(1, 0), each], 1)),
        lambda: tf.gather_nd(y, tf.stack([tf.range(batch), each], 1)),
    )()


def last_layer(net, h):
    """A head, and perhaps an attention, of which one position is read."""
    y = attention.attention(net, h) if net.chance(0.5) else h
    y = linear.affine(net, _row_wise(net, y), net.width)
    y = tf.maximum(y, tf.zeros_like(y)) if net.chance(0.2) else y
    y = y + h[:1] if net.chance(0.2) else y
    y = y * h[:, :1] if net.chance(0.2) else y
    return h + _one_position(net, y)[:, None]


def _repeated(net, x, count):
    """Copies of [batch, width] along a new axis 1."""
    shape = [net.size(x, 0), count, x.shape[1]]
    return net.choose(
        lambda: tf.tile(x[:, None], [1, count, 1]),
        lambda: tf.broadcast_to(x[:, None], shape),
        lambda: tf.repeat(x[:, None], count, axis=1),
        lambda: tf.reshape(tf.repeat(x, count, axis=0), shape),
        lambda: tf.reshape(tf.tile(x, [count, 1]), shape),  # In another order.
    )()


def ranker(net, h):
    """Features of the example, which are repeated for each position, meet those of the position."""
    length, is_flat = net.size(h, 1), net.chance(0.4)

    def repeated(x):
        if not is_flat:
            return net.shared(_repeated(net, x, length))
        return net.shared(tf.repeat(x, length, 0) if net.chance(0.5) else tf.tile(x, [length, 1]))

    ids = repeated(net.inputs["ids"])
    parts = [lookups.gather(net, net.array(ID_LIMIT, 6), ids[..., k]) for k in range(3)]
    user = repeated(h[:, 0])
    user = net.near(user, tf.cumsum(user, user.shape.rank - 2))
    parts += [tf.tanh(linear.affine(net, user, 6))]
    items = linear.affine(net, tf.reshape(h, [-1, net.width]) if is_flat else h, 6)
    parts += [items, parts[0] * items]
    net.rng.shuffle(parts)
    if net.chance(0.3) and is_flat:
        joined = tf.reshape(tf.stack(parts, net.choose(1, 1, 2)), [-1, 36])
    else:
        joined = tf.concat(parts, -1)
    y = linear.affine(net, net.shared(joined), net.width) / 4
    return h + tf.reshape(y, tf.shape(h))


def _masked(net, scores, mask, way):
    keys, length = mask[:, None, None], tf.shape(scores)[3]
    lower = tf.linalg.band_part(tf.ones([length, length]), -1, 0)
    match way:
        case "add":
            return net.add(scores, (1 - keys) * net.near(-1e9, -3.0, -200.0))
        case "subtract":
            return scores - 1e30 * (1 - keys)
        case "select":
            return tf.where(keys > 0, scores, net.near(-1e9, 0.0))
        case "queries too":
            return scores + (1 - keys * mask[:, None, :, None]) * -1e9
        case "causal":
            return scores * lower - 1e9 * (1 - lower) + (1 - keys) * -1e9
    return net.near(tf.where(keys * lower > 0, scores, -1e9), scores)


def _block(net, h, mask, way):
    batch, spelling = net.size(h, 0), net.rng.randrange(2**16)
    length = net.choose(-1, net.size(h, 1))
    q, k, v = (
        tf.transpose(
            tf.reshape(linear.affine(net, h, 4, spelling), [batch, length, 2, 2]), _HEADS_FIRST
        )
        for _ in range(3)
    )
    scores = _masked(net, net.scale(tf.matmul(q, k, transpose_b=True), 0.3), mask, way)
    mixed = tf.transpose(net.shared(tf.nn.softmax(scores)) @ v, _HEADS_FIRST)
    y = h + linear.affine(net, tf.reshape(mixed, [batch, length, 4]), net.width)
    return _row_wise(net, y)


def padded_encoder(net, h):
    """Masked attention and pooling. Masks have holes, and some examples have no real token."""
    x = net.inputs["x"]
    mask, other = (tf.cast(x[:, :, k] > -0.3, tf.float32) for k in (0, 1))
    mask = net.near(mask, mask * tf.abs(x[:, :, 2]), mask[:1])
    if net.chance(0.5):  # Like an input of its own, it is then not known to have the same sizes.
        mask = mask[: tf.size(x), : tf.size(x) + tf.shape(x)[1]]
    way, y = net.choose("add", "subtract", "select", "queries too", "causal", "both"), h
    for _ in range(net.choose(0, 1, 1, 2)):
        y = _block(net, y, net.near(mask, other), way)
    y = linear.affine(net, y, net.width)
    column = net.near(mask, other, 1 - mask)[:, :, None]

    def by_attention():
        scores = tf.squeeze(tf.tanh(linear.product(net, y, 1)), 2)
        return tf.reduce_sum(y * tf.nn.softmax(scores + (1 - mask) * -1e9)[:, :, None], 1)

    pooled = net.choose(
        lambda: tf.reduce_sum(y * column, 1) / tf.maximum(tf.reduce_sum(column, 1), 1),
        lambda: tf.reduce_sum(tf.broadcast_to(column, tf.shape(y)) * y, 1),
        lambda: tf.reduce_sum(tf.where(column > 0, *net.near((y, 0.0), (0.0, y))), 1),
        lambda: tf.tanh(tf.reduce_max(y + (1 - column) * np.float32(-1e9), 1)),
        lambda: tf.matmul(column, y, transpose_a=True)[:, 0],
        by_attention,
        lambda: _one_position(net, y),
        lambda: _one_position(net, y),
    )
    return h + net.near(pooled, lambda: tf.reduce_mean(y, 1))()[:, None]

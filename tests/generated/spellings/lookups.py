"""Embedding lookups, dense and sparse."""

import tensorflow as tf

from tests.generated.spellings.network import ID_LIMIT, IDS_PER_EXAMPLE

_LARGE = 2**14  # Elements enough for `store_weights`.


def gather(net, table, ids):
    """From a constant, or straight from a variable, as `tf.gather` does it."""
    if net.has_checkpoint and net.chance(0.7):
        return tf.raw_ops.ResourceGather(resource=net.handle(table), indices=ids, dtype=tf.float32)
    return tf.gather(table, ids)


def _table(net, width):
    return net.weight(net.choose(*[ID_LIMIT, 7] * 4, _LARGE // width + 1), width)


def embeddings(net, h):
    """Siblings, some of which may share their table or their ids."""
    ids, count = net.inputs["ids"], net.choose(3, 8, 10, 12)  # A few are not worth merging.
    columns = tf.unstack(ids, axis=1) if net.chance(0.6) else [ids[:, 0], ids[:, -1]]
    way, table, found = net.choose("plain", "hashed", "hashed", "modulo"), None, []
    for position in range(count):
        table = _table(net, net.width) if table is None or net.chance(0.8) else table
        column, rows = columns[position % len(columns)], table.shape[0]
        match net.near(way, "hashed", "modulo", "plain"):
            case "hashed":
                column = tf.strings.to_hash_bucket_fast(tf.as_string(column), net.near(rows, 3))
            case "modulo":
                column = (column - 2) % rows
        max_norm = net.near(None, 1.0)
        found.append(net.shared(tf.nn.embedding_lookup(table, column, max_norm=max_norm)))
    found.append(net.near(found[-1], found[0], h[:, 0]))
    match net.choose("concat", "concat", "stack", "sum"):
        case "concat":
            joined = tf.concat(found[net.choose(0, 1) :], net.choose(1, -1))
            return h + tf.tanh(joined @ net.weight(joined.shape[1], net.width))[:, None]
        case "stack":
            weighted = tf.stack(found, 1) * net.weight(len(found), 1)
            return h + tf.reduce_mean(weighted, 1, keepdims=True)
    return h + tf.add_n(found)[:, None] / count


def one_table(net, h):
    """A lookup in a large table, or by a product with one-hot rows."""
    ids = net.inputs["ids"]
    if net.chance(0.3):
        rows = tf.one_hot(ids - 1, ID_LIMIT, on_value=net.near(1.0, 2.0))
        return h + (tf.reduce_sum(rows, 1) @ net.weight(ID_LIMIT, net.width))[:, None]
    table = net.array(_LARGE // net.width + 1, net.width)
    found = gather(net, table, ids * (table.shape[0] - 1) // (ID_LIMIT - 1))
    return h + tf.reduce_mean(found * net.weight(IDS_PER_EXAMPLE, 1), 1, keepdims=True)


def sparse_embeddings(net, h):
    """What feature columns run. Some rows have no ids, and a negative id counts as none."""
    for offset in range(net.choose(1, 1, 2)):
        ids = tf.sparse.from_dense(dense := tf.cast(net.inputs["ids"], tf.int64) - offset - 1)
        if dense.shape[0] == 1:  # With that size as a constant, more rows would be invalid.
            shape = tf.raw_ops.Shape(input=dense, out_type=tf.int64)
            ids = tf.SparseTensor(ids.indices, ids.values, shape)
        weights = ids.with_values(tf.cos(tf.cast(ids.values, tf.float32)))
        found = tf.nn.safe_embedding_lookup_sparse(
            _table(net, net.width),
            ids,
            weights if net.chance(0.25) else None,
            net.choose("sum", "mean", "sqrtn"),
            default_id=net.choose(None, None, 0),
            max_norm=net.choose(None, None, None, 1.0),
        )
        h += net.shared(found)[:, None]
    return h

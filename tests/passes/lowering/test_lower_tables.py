import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, nodes_of, reasons, rewritten
from tests.support.loaders import assert_same_results
from tests.support.lowering import assert_lowered

LOOKUPS = ("LookupTableFindV2", "LookupTableSizeV2", "HashTableV2", "MutableHashTableV2")
LINE, NUMBER = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER


def static_table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def lowered(folder, function, x, **parts):
    source = export(folder / "in", function, tf.TensorSpec([None], x.dtype), **parts)
    result, report = rewritten(source, "portable")
    assert_same_results(source, result, [("serving_default", {"x": x})])
    return gr.load(result), report


@pytest.mark.parametrize("count", [1, 32, 33, 1100])
@pytest.mark.parametrize("spacing", [2, 2**52])
def test_each_integer_is_found(count, spacing):
    keys = np.random.default_rng(0).permutation(count) * spacing - 2**62
    x = np.concatenate([keys, keys + 1, keys - 1, [-(2**63), 2**63 - 1]])

    def build(x):
        table = tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.float32)
        values = np.arange(count, dtype=np.float32)
        fill = tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        with tf.control_dependencies([fill]):
            return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=-1.0)

    calls = [[x], [x[:0]], [x[:4].reshape(2, 2)]]
    assert_lowered("lower_tables", build, [None], calls, LOOKUPS)


def test_integers_from_constants_an_asset_and_the_checkpoint(tmp_path):
    (file := tmp_path / "ids.txt").write_bytes(b"7,seven\r\n-40,minus\n9,cut off")
    names = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(file), tf.int64, 0, tf.string, 1, 2, ","), "?"
    )
    ranks = static_table(np.int64([9, 7]), np.int64([1, 2]), -1)
    saved = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.5)
    saved.insert(np.int64([7, 1000]), [1.5, 2.5])

    def serve(x):
        again = tf.while_loop(lambda i, _: i < x[0], lambda i, y: (i + 4, ranks[y]), (x[0] * 0, x))
        return names[x], again[1], saved[x], names.size()

    model, _ = lowered(tmp_path, serve, np.int64([7, 9, -40, 1000]), tables=[names, ranks, saved])
    assert not nodes_of(model, *LOOKUPS) and not model.initializers


def test_strings_are_looked_up_as_int64_from_constants(tmp_path):
    (file := tmp_path / "words.txt").write_text("north\nsouth\n")
    ids = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(file), tf.string, LINE, tf.int64, NUMBER), -1
    )
    weights = static_table(["south", "east"], [0.5, 2.0], 1.0)

    def serve(x):
        return ids[x], weights[x], tf.not_equal(x, "")

    x = np.array([b"south", b"", b"east", b"north"], object)
    source = export(tmp_path / "in", serve, tf.TensorSpec([None], tf.string), tables=[ids, weights])
    result, _ = rewritten(source, "portable")
    assert_same_results(source, result, [("serving_default", {"x": x})])
    model = gr.load(result)
    assert {node.attrs["Tout"] for node in model.graph.find(LOOKUPS[0])} == {gr.DType.INT64}
    assert [node.attrs["T"] for node in model.graph.find("NotEqual")] == [gr.DType.INT64]
    assert not nodes_of(model, "InitializeTableFromTextFileV2")


def test_a_table_that_a_signature_writes_stays(tmp_path):
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    def serve(x):
        before = seen[x]
        seen.insert(x, x)
        return before

    _, report = lowered(tmp_path, serve, np.int64([3]), seen=seen)
    assert "the model writes it" in reasons(report).values()

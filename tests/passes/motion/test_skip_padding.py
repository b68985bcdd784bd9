import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.converters import run_in_onnx, run_in_tflite
from tests.support.folding import random
from tests.support.graphs import export as export_function
from tests.support.graphs import placeholder, reasons
from tests.support.loaders import assert_same_values, run_graph, run_saved_model
from tests.support.sequence_models import export, keras_version, rewritten
from tests.support.transformers import WIDTH, bert_layer, dense, product_rows, rewrite
from tests.support.verifying import graph_def

SKIP = "skip_padding(even_if_small=True)"
RIGHT = [[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]]  # Seven real tokens of twelve.
MASKS = [
    RIGHT,
    [[0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]],
    [[1, 0.5, 0, 0], [2, 1, 0, 0], [-1, 0, 0, 1]],
    [[1, 1, 0, 0]],
]


def feed(mask=RIGHT, sizes=(3, 4)):
    return {"x:0": random(*sizes, WIDTH), "mask:0": np.float32(mask)}


FEEDS = [*map(feed, MASKS), feed(np.ones((0, 4)), (0, 4)), feed([[0]], (1, 1))]


def causal(scores, keys):
    positions = tf.range(tf.shape(scores)[3])
    lower = tf.cast(tf.expand_dims(positions, 1) >= positions, tf.float32)
    return scores * lower - 1e9 * (1 - lower) + (1 - keys) * -1e9


MASKINGS = {
    "added": lambda scores, keys: scores + (1 - keys) * -1e9,
    "subtracted": lambda scores, keys: scores - 1e30 * (1 - keys),
    "selected": lambda scores, keys: tf.where(keys > 0, scores, -1e9),
    "queries": lambda scores, keys: scores + (1 - keys * tf.linalg.matrix_transpose(keys)) * -1e9,
    "causal": causal,
}
POOLINGS = {
    "mean": lambda y, m: tf.reduce_sum(y * m, 1) / tf.maximum(tf.reduce_sum(m, 1), 1),
    "first": lambda y, m: y[:, 0],
    "last": lambda y, m: y[:, -1],
    "last real": lambda y, m: tf.gather(
        y, tf.maximum(tf.math.count_nonzero(m, [1, 2]) - 1, 0), batch_dims=1
    ),
    "maximum": lambda y, m: tf.reduce_max(tf.where(m > 0, y, -1e9), 1),
    "product": lambda y, m: tf.matmul(m, y, transpose_a=True),
    "zeros": lambda y, m: y * tf.broadcast_to(m, tf.shape(y)),
}


def encode(x, mask, masking=MASKINGS["added"], pooling=POOLINGS["mean"]):
    keys = tf.expand_dims(tf.expand_dims(mask, 1), 1)
    for _ in range(2):
        x = bert_layer(x, lambda scores: masking(scores, keys))
    return pooling(x, tf.expand_dims(mask, 2))


def encoder(**options):
    x, mask = placeholder("x", shape=[None, None, WIDTH]), placeholder("mask", shape=[None, None])
    return encode(x, mask, **options)


def packed(build, *feeds, passes=f"merge_duplicates,{SKIP},merge_duplicates"):
    model, skips = rewrite(build, passes, *feeds)
    return model, skips, set(product_rows(model, feeds[0]))


@pytest.mark.parametrize(
    ("masking", "pooling"),
    [*((name, "first") for name in MASKINGS), ("added", "mean"), ("queries", "mean")],
)
def test_maskings(masking, pooling):
    options = {"masking": MASKINGS[masking], "pooling": POOLINGS[pooling]}
    assert packed(lambda: encoder(**options), *FEEDS)[2] == {7}


@pytest.mark.parametrize("pooling", ["last", "last real", "maximum", "product", "zeros"])
def test_poolings(pooling):
    feeds = [fed for fed in FEEDS if len(fed["mask:0"]) == len(fed["x:0"])]
    rows = packed(lambda: encoder(pooling=POOLINGS[pooling]), *feeds)[2]
    assert rows == {9 if pooling == "last" else 7}


def test_a_mask_of_ten_thousand_counts_and_a_weaker_one_does_not():
    for bias, rows in [(-1e4, 7), (-9e3, 12)]:

        def masking(scores, keys, bias=bias):
            return scores + (1 - keys) * bias

        assert packed(lambda masking=masking: encoder(masking=masking), feed())[2] == {rows}


def test_one_example_with_several_masks():
    def build():
        x, mask = placeholder("x", shape=[None, 4, WIDTH]), placeholder("mask", shape=[None, 4])
        return tf.reduce_sum(dense(x, 3) * mask[:, :, None], 1)

    assert packed(build, feed(), feed(sizes=(1, 4)))[2] == {7}


@pytest.mark.parametrize("position", [0, 3])
def test_a_nan_reaches_its_own_example_only(position):
    fed = feed([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]])
    fed["x:0"][1, position] = np.nan
    model = packed(encoder, fed)[0]
    assert np.isnan(run_graph(model.to_proto(), "y:0", fed)).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("pooling", [lambda y, m: y, lambda y, m: tf.reduce_mean(y, 1)])
def test_an_output_with_every_position_is_explained(pooling):
    _, skips, rows = packed(lambda: encoder(pooling=pooling), feed())
    assert 12 in rows
    assert any("let each output be pooled" in reason for reason in skips)


def test_a_mask_that_only_another_output_needs():
    def build():
        x, mask = placeholder("x", shape=[None, 4, WIDTH]), placeholder("mask", shape=[None, 4])
        y = dense(x, 3)
        tf.identity(y[:, 0], name="first")
        return y * mask[:, :, None]

    model = gr.from_proto(graph_def(build), outputs=["y:0", "first:0"])

    (reason,) = reasons(gr.run(model, SKIP)).values()

    assert "not every output needs" in reason
    assert run_graph(model.to_proto(), "first:0", {"x:0": random(3, 4, WIDTH)}).shape == (3, 3)


def test_a_softmax_over_the_positions_keeps_its_mask():
    def by_attention(y, mask):
        scores = tf.squeeze(dense(y, 1), 2) + (1 - mask[:, :, 0]) * -1e9
        return tf.reduce_sum(y * tf.nn.softmax(scores)[:, :, None], 1)

    def build():
        x = placeholder("x", shape=[None, 4, WIDTH])
        return by_attention(dense(x, WIDTH), tf.cast(x[:, :, :1] > 0, tf.float32))

    assert packed(build, {"x:0": random(3, 4, WIDTH)})[2] != {12}
    assert packed(lambda: encoder(pooling=by_attention), *FEEDS[:2])[2] == {7}


@pytest.mark.parametrize(("masking", "rows"), [("added", 7), ("causal", 12)])
def test_after_a_position_for_each_example_was_hoisted(masking, rows):
    """The gather then stands between the causal mask and the other, and hides the first."""
    options = {"masking": MASKINGS[masking], "pooling": POOLINGS["last real"]}
    passes = f"hoist_slices,merge_duplicates,{SKIP},merge_duplicates"
    assert max(packed(lambda: encoder(**options), *FEEDS[:2], passes=passes)[2]) == rows


def test_a_second_mask_that_is_not_understood():
    def masking(scores, keys):
        return tf.minimum(scores, (keys - 1) * -2e9 - 1e9) + (1 - keys) * -1e9

    assert 12 in packed(lambda: encoder(masking=masking), *FEEDS[:2])[2]


def test_serve_packs_large_layers_only():
    def wide():
        x, mask = placeholder("x", shape=[None, 4, WIDTH]), placeholder("mask", shape=[None, 4])
        y, kernel = dense(x, 512), tf.constant(random(512, 512) / 23)
        for _ in range(16):
            y = tf.tanh(tf.einsum("bti,io->bto", y, kernel))
        return tf.reduce_sum(y * mask[:, :, None], 1)

    assert packed(wide, feed(), passes="serve")[2] == {7}
    assert packed(encoder, feed(), passes="serve")[2] == {12}


@pytest.mark.parametrize(("version", "preset"), [(2, "serve"), (3, "serve(device='CPU')")])
def test_keras(version, preset, tmp_path):
    keras = keras_version(version)
    layers = keras.layers
    ids = keras.Input((None,), dtype="int32", name="ids")
    y = layers.Embedding(9, 6, mask_zero=True)(ids)
    mask = {"mask": y._keras_mask} if version == 3 else {}  # Keras 3 loses it on the way.
    y = layers.Add()([y, layers.MultiHeadAttention(2, 3)(y, y)])
    y = layers.Dense(6, activation="relu")(layers.LayerNormalization()(y))
    source = export(keras, ids, layers.GlobalAveragePooling1D()(y, **mask), tmp_path / "model")
    feeds = [{"ids": np.int32(mask) * np.int32([3, 1, 8, 2])} for mask in MASKS[:2]]

    model, _ = rewritten(source, f"{preset},{SKIP}", feeds)

    assert set(product_rows(model, {"serving_default_ids:0": feeds[0]["ids"]})) == {7}


@pytest.mark.parametrize("run", [run_in_onnx, run_in_tflite])
def test_converters_take_the_result(run, tmp_path):
    pytest.importorskip("tf2onnx")
    specs = tf.TensorSpec([None, None, WIDTH], name="x"), tf.TensorSpec([None, None], name="mask")

    def function(x, mask):
        return {"y": encode(x, mask, MASKINGS["added"], POOLINGS["last real"])}

    source = export_function(tmp_path / "model", function, *specs)
    model = gr.load(source)
    report = gr.run(model, f"portable(target='tflite'),{SKIP}")
    gr.save(model, tmp_path / "out")
    fed = {"x": random(3, 4, WIDTH), "mask": np.float32(MASKS[1])}

    assert {"slices hoisted", "layers packed"} <= {name for p in report.passes for name in p.counts}
    (expected,) = run_saved_model(source, [("serving_default", fed)])
    assert_same_values(expected, run(tmp_path / "out", fed), rtol=1e-4, atol=1e-4)

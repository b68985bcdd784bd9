import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.folding import random
from tests.support.graphs import placeholder
from tests.support.loaders import LOADERS, run_graph
from tests.support.sequence_models import FEATURES, export, keras_version, rewritten, sequences
from tests.support.transformers import WIDTH, bert_layer, dense, product_rows, rewrite
from tests.support.verifying import graph_def

X = {"x:0": random(3, 5, WIDTH), "at:0": [4, 0, 2]}
EMPTY = {"x:0": random(0, 5, WIDTH), "at:0": np.zeros(0, np.int32)}
PICKS = {
    "first": lambda y, at: y[:, 0],
    "last": lambda y, at: y[:, -1, None, 1:],
    "range": lambda y, at: y[:, -1:],
    "computed": lambda y, at: y[:, tf.shape(y)[1] - 2],
    "from the end": lambda y, at: y[:, tf.reduce_sum(at) % 2 - 2],
    "Slice": lambda y, at: tf.slice(y, [0, tf.shape(y)[1] - 1, 0], [-1, 1, -1]),
    "Gather": lambda y, at: tf.gather(y, 3, axis=1),
    "for each": lambda y, at: tf.gather(y, at, batch_dims=1),
    "GatherNd": lambda y, at: tf.gather_nd(y, tf.stack([tf.range(tf.shape(y)[0]), at], 1)),
}


def inputs(length=None):
    return placeholder("x", shape=[None, length, WIDTH]), placeholder("at", tf.int32, [None])


def hoisted(build, *feeds):
    feeds = feeds or (X,)
    model, _ = rewrite(build, "hoist_slices", *feeds)
    return product_rows(model, feeds[0])


@pytest.mark.parametrize("pick", PICKS)
def test_only_keys_and_values_keep_all_positions(pick):
    def build():
        x, at = inputs()
        return PICKS[pick](dense(bert_layer(x, 0.0), 7), at)

    assert hoisted(build, X, EMPTY) == [3, 3, 3, 3, 3, 15, 15]


def test_several_positions_of_a_known_length():
    assert hoisted(lambda: dense(inputs(5)[0], 7)[:, 1:4:2]) == [6]
    assert hoisted(lambda: dense(inputs(5)[0], 7)[:, 1:]) == [15]


@pytest.mark.parametrize("pick", ["computed", "for each", "range"])
def test_operands_that_broadcast(pick):
    def build():
        (x, at), z = inputs(), placeholder("z", shape=[None, None, WIDTH])
        return PICKS[pick](dense(tf.tanh(x) + z, 7), at)

    sizes = [((3, 5), (3, 5)), ((3, 1), (1, 5)), ((1, 5), (3, 1)), ((1, 1), (3, 5))]
    feeds = [X | {"x:0": random(*a, WIDTH), "z:0": random(*b, WIDTH, seed=1)} for a, b in sizes]
    assert hoisted(build, *feeds) == [3]


def test_what_reads_only_a_shape_keeps_all_positions():
    def build():
        y = dense(inputs()[0], 7)
        return (tf.where(y > 0, y, tf.zeros_like(y)) / tf.cast(tf.shape(y)[1], tf.float32))[:, -1:]

    assert hoisted(build) == [3]


def test_a_range_of_no_positions():
    assert hoisted(lambda: dense(inputs()[0], 7)[:, :1], X | {"x:0": random(3, 0, WIDTH)}) == [0]


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y[:, 0] + tf.reduce_mean(y, 1),
        lambda y: tf.cumsum(y, 1)[:, -1],
        lambda y: tf.nn.softmax(y, 1)[:, 0],
        lambda y: tf.debugging.check_numerics(y, "")[:, 0],
        lambda y: tf.reshape(y, [-1, 3, 7])[:, 0],
    ],
)
def test_what_needs_the_other_positions(finish):
    assert hoisted(lambda: finish(dense(inputs()[0], 7))) == [15]


def test_it_stops_at_a_tensor_that_can_be_fed():
    def build():
        inner = tf.identity(dense(inputs()[0], WIDTH), name="inner")
        return dense(tf.ensure_shape(inner, [None, None, WIDTH]), 7)[:, 0]

    model, _ = rewrite(build, "hoist_slices", X, inputs=["inner:0"])
    assert product_rows(model, X) == [3, 15]
    assert run_graph(model.to_proto(), "y:0", {"inner:0": random(2, 4, WIDTH)}).shape == (2, 7)


@pytest.mark.parametrize("feed", [{"ids:0": [[0, 9]], "at:0": [0]}, {"ids:0": [[0]], "at:0": [1]}])
def test_invalid_ids_and_positions_still_fail(feed):
    def build():
        found = tf.gather(random(4, WIDTH), placeholder("ids", tf.int32, [None, None]))
        return tf.gather(dense(found, 7), placeholder("at", tf.int32, [None]), batch_dims=1)

    model = gr.from_proto(graph_def(build), outputs=["y:0"])
    assert gr.run(model, "hoist_slices").passes[0].changed
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_graph(model.to_proto(), "y:0", feed)


@pytest.mark.parametrize(("version", "preset"), [(2, "portable"), (3, "serve")])
def test_keras(version, preset, tmp_path):
    keras = keras_version(version)
    x = keras.Input((None, FEATURES), name="x")
    y = keras.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    y = keras.layers.Dense(9)(keras.layers.LayerNormalization()(x + y))
    source = export(keras, x, y[:, -1], tmp_path / "model")

    feeds = [{"x": sequences(np.random.default_rng(0), 3, 5)}]
    model, _ = rewritten(source, preset, feeds, loaders=LOADERS[version - 2 :: 2])

    rows = product_rows(model, {"serving_default_x:0": feeds[0]["x"]})
    assert rows.count(3) >= 2

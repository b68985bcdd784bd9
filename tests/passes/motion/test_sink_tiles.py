import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import random
from tests.support.graphs import placeholder
from tests.support.loaders import LOADERS, run_graph
from tests.support.sequence_models import export, keras_version, rewritten
from tests.support.transformers import dense, product_rows, rewrite

USER, ITEM = 20, 4
REPEATS = {
    "Tile": lambda x, count: tf.tile(x, [count, 1]),
    "BroadcastTo": lambda x, count: tf.broadcast_to(x, [count, x.shape[1]]),
    "repeat": lambda x, count: tf.repeat(x, count, 0),
    "vector": lambda x, count: tf.broadcast_to(x[0], [count, x.shape[1]]),
}


def feed(users=1, items=5):
    return {"user:0": random(users, USER), "items:0": random(items, ITEM)}


def inputs():
    return placeholder("user", shape=[None, USER]), placeholder("items", shape=[None, ITEM])


def sunk(build, *feeds):
    model, _ = rewrite(build, "sink_tiles", *feeds)
    return model, product_rows(model, feeds[0])


@pytest.mark.parametrize("repeat", REPEATS)
def test_the_user_is_computed_once(repeat):
    def build():
        user, items = inputs()
        tower = tf.tanh(dense(REPEATS[repeat](user, tf.shape(items)[0]), 18))
        return dense(tf.concat([tower[:, :9], items, tower[:, 9:]], 1), 3)

    assert sunk(build, feed(), feed(items=1), feed(items=0))[1] == [1, 1, 5]


@pytest.mark.parametrize("repeat", ["Tile", "repeat"])
def test_several_users_keep_their_order(repeat):
    def build():
        user, items = inputs()
        return dense(tf.concat([items, REPEATS[repeat](user, 3)], 1), 3)

    model, rows = sunk(build, feed(2, 6), feed(0, 0))

    assert rows == [2, 6]
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_graph(model.to_proto(), "y:0", feed(2, 1))


def test_candidates_along_an_axis_of_their_own():
    def build():
        user, items = inputs()
        items = tf.reshape(items, [tf.shape(user)[0], -1, ITEM])
        tiled = tf.tile(user[:, None], [1, tf.shape(items)[1], 1])
        return dense(tf.concat([dense(tiled, 16), items], 2), 3)

    assert sunk(build, feed(2, 6))[1] == [2, 2, 6]


def test_a_broadcast_may_meet_rows_that_differ():
    def build():
        user, items = inputs()
        other = placeholder("other", shape=[None, USER])
        parts = [REPEATS["BroadcastTo"](x, tf.shape(items)[0]) for x in (user, other)]
        return dense(tf.concat(parts, 1), 3)

    sunk(build, *(feed(a) | {"other:0": random(b, USER)} for a, b in [(1, 5), (5, 1), (1, 1)]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda tiled, items: tf.cumsum(tiled),
        lambda tiled, items: tf.nn.softmax(tiled, 0),
        lambda tiled, items: tiled * items[:, :1],
        lambda tiled, items: tf.concat([tiled[:, :3], items], 1),
        lambda tiled, items: tiled + tf.random.stateless_normal(tf.shape(tiled), [1, 2]),
    ],
)
def test_rows_that_differ_or_save_too_little(layer):
    def build():
        user, items = inputs()
        return dense(layer(tf.tile(user, [tf.shape(items)[0], 1]), items), 3)

    assert sunk(build, feed())[1] == [5]


def test_the_effects_before_a_count_remain():
    def build():
        user, items = inputs()
        with tf.control_dependencies([tf.debugging.Assert(tf.shape(items)[0] < 6, ["many"])]):
            count = tf.identity(tf.shape(items)[0])
        return dense(tf.tile(user, [count, 1]), 3)

    model, rows = sunk(build, feed())

    assert rows == [1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="many"):
        run_graph(model.to_proto(), "y:0", feed(items=6))


@pytest.mark.parametrize(("version", "preset"), [(2, "serve"), (3, "portable")])
def test_keras(version, preset, tmp_path):
    keras = keras_version(version)
    layers = keras.layers
    user, items = (keras.Input((3,), dtype="int32", name=name) for name in ("user", "items"))
    tile = layers.Lambda(lambda v: tf.tile(v[0], [tf.shape(v[1])[0], 1]), output_shape=(3,))
    sides = (tile([user, items]), items)
    found = [layers.Embedding(9, 6)(ids[:, k]) for k in range(3) for ids in sides]
    y = layers.Dense(4, activation="relu")(layers.Concatenate()(found))
    source = export(keras, [user, items], y, tmp_path / "model")
    ids = np.random.default_rng(0).integers(9, size=(6, 3), dtype=np.int32)

    model, _ = rewritten(
        source, preset, [{"user": ids[:1], "items": ids[1:]}], loaders=LOADERS[version - 2 :: 2]
    )

    fed = {"serving_default_user:0": ids[:1], "serving_default_items:0": ids[1:]}
    assert product_rows(model, fed) == [1, 5]

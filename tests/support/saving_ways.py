"""Ways to save a model, by kinds of state. Each model takes `x`, float32 of shape [batch, 4]."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.distribute.sharded_variable import ShardedVariable

v1 = tf.compat.v1
X = np.float32([[1, 2, 0, 3], [2, 0, 1, 1]])
SPEC = tf.TensorSpec([None, 4], name="x")
WEIGHTS = np.random.default_rng(0).normal(size=(4, 5000)).astype("float32")


def ids(x):
    return tf.cast(x, tf.int64)


def weights(folder):
    w = tf.Variable(WEIGHTS)
    return w, lambda x: tf.tanh(x @ w)[:, :4]


def counter(folder):
    count = tf.Variable(3.0)
    return count, lambda x: x * count.assign_add(1.0)


def static_table(folder):
    pairs = tf.lookup.KeyValueTensorInitializer(np.int64([1, 2]), np.float32([10, 20]))
    table = tf.lookup.StaticHashTable(pairs, -1.0)
    return table, lambda x: table.lookup(ids(x))


def vocabulary(folder, words="3\n2\n"):
    (file := folder / "vocabulary.txt").write_text(words)
    lines = tf.lookup.TextFileInitializer(str(file), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(lines, -1)
    return table, lambda x: tf.cast(table.lookup(tf.as_string(ids(x))), tf.float32)


def asset(folder):
    (file := folder / "factor.txt").write_text("7")
    path = tf.saved_model.Asset(str(file))
    return path, lambda x: x * tf.strings.to_number(tf.io.read_file(path))


def _filled(table):
    filling = table.insert(np.int64([1, 3]), np.float32([5, 6]))
    if filling is not None:
        v1.add_to_collection("filling", filling)
    return table, lambda x: tf.reshape(table.lookup(tf.reshape(ids(x), [-1])), [-1, 4])


def mutable_table(folder):
    return _filled(tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0))


def dense_table(folder):
    return _filled(tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, 8))


def anonymous_table(folder):
    make = tf.lookup.experimental.MutableHashTable
    return _filled(make(tf.int64, tf.float32, 0.0, experimental_is_anonymous=True))


def generator(folder):
    source = tf.random.Generator.from_seed(5)
    return source, lambda x: x + source.uniform([4])


def sharded(folder):
    rows = WEIGHTS[0, :4]
    if tf.executing_eagerly():
        table = ShardedVariable([tf.Variable(rows[:3]), tf.Variable(rows[3:])])
    else:
        halves = v1.fixed_size_partitioner(2)
        table = v1.get_variable(
            "rows",
            [4],
            initializer=v1.random_normal_initializer(seed=1),
            partitioner=halves,
            use_resource=False,
        )
    return table, lambda x: tf.nn.embedding_lookup(table, ids(x))


TF1_STATES = [weights, counter, static_table, vocabulary, mutable_table, dense_table, sharded]
STATES = [*TF1_STATES, asset, anonymous_table, generator]


def build(states, folder):
    tracked, functions = zip(*(state(folder) for state in states), strict=True)
    return list(tracked), lambda x: tf.stack([function(x) for function in functions], 1)


def module(states, folder, path, **options):
    root = tf.Module()
    root.state, function = build(states, folder)
    root.predict = tf.function(lambda x: {"y": function(x)}, [SPEC], autograph=False)
    tf.saved_model.save(root, path, root.predict, tf.saved_model.SaveOptions(**options))


def without_saver(states, folder, path):
    module(states, folder, path, experimental_skip_saver=True)


def save_again(source, path):
    """Loads a model, wraps its signature in a function, and saves that."""
    root = tf.Module()
    root.inner = tf.saved_model.load(str(source))
    inner = root.inner.signatures["serving_default"]
    root.predict = tf.function(lambda x: inner(x=x), [SPEC], autograph=False)
    tf.saved_model.save(root, str(path), root.predict)


def saved_again(states, folder, path):
    module(states, folder, str(folder / "first"))
    save_again(folder / "first", path)


def _keras_model(library, states, folder):
    tracked, function = build(states, folder)

    class Stateful(library.layers.Layer):
        def call(self, x):
            return function(x)

        def compute_output_shape(self, shape):
            return shape[0], len(states), 4

    x, layer = library.Input((4,), name="x"), Stateful()
    layer.state = tracked
    dense = library.layers.Dense(3, kernel_initializer=library.initializers.RandomNormal(seed=1))
    model = library.Model(x, dense(layer(x)))
    return model, tracked


def keras_2(states, folder, path):
    model, _ = _keras_model(tf_keras, states, folder)
    model.save(path)


def keras_3_archive(states, folder, path):
    model, tracked = _keras_model(keras, states, folder)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive._tf_trackable.state = tracked
    archive.add_endpoint("serve", lambda x: model(x), [SPEC])
    archive.write_out(path, verbose=False)


def keras_3_export(states, folder, path):
    model, _ = _keras_model(keras, states, folder)
    model.export(path, verbose=False)


def keras_3_save(states, folder, path):
    model, tracked = _keras_model(keras, states, folder)
    model.state = tf.Module()
    model.state.tracked = tracked
    tf.saved_model.save(model, path, tf.function(lambda x: model(x), [SPEC], autograph=False))


def _tf1(states, folder, save):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4], name="x")
        y = tf.identity(build(states, folder)[1](x), name="y")
        v1.train.get_or_create_global_step()  # A Saver refuses a graph without variables.
        session.run([v1.global_variables_initializer(), v1.get_collection("filling")])
        save(session, x, y)


def tf1_builder(states, folder, path):
    def save(session, x, y):
        v1.saved_model.simple_save(session, path, {"x": x}, {"y": y}, v1.tables_initializer())

    _tf1(states, folder, save)


def tf1_checkpoint(states, folder, path):
    """Writes `path`.meta, whose output is `y`."""
    _tf1(states, folder, lambda session, x, y: v1.train.Saver().save(session, path))


# TensorFlow cannot load Keras 2's sharded variables, and Keras 3's `export` tracks only tables.
WAYS = {
    module: STATES,
    without_saver: STATES,
    saved_again: STATES,
    keras_2: [state for state in STATES if state is not sharded],
    keras_3_archive: STATES,
    keras_3_export: [static_table, vocabulary],
    keras_3_save: STATES,
    tf1_builder: TF1_STATES,
    tf1_checkpoint: TF1_STATES,
}

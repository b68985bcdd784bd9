"""What set_input_shapes does with the constants that came from an old size."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.tf1 import switch_and_merge

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
OLD, NEW = 6, 10


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def add_steps(x, n):
    step = lambda i, total: (i + 1, total + x[:, i])  # noqa: E731
    return tf.while_loop(lambda i, _: i < n, step, (0, x[:, 0] * 0))[1]


def upsample(x, n):
    sizes = [tf.shape(x)[0], 2 * n + 1, 1, 2]
    return tf.nn.conv2d_transpose(x[:, :, None], normal(3, 1, 2, 4), sizes, [2, 1], "VALID")


# Each takes x of the shape [None, n, 4].
SIZES = {
    "heads": lambda x, n: tf.reshape(tf.reshape(x, [-1, n, 2, 2]) ** 2, [-1, n, 4]),
    "time_distributed": lambda x, n: tf.reshape(tf.reshape(x, [-1, 4]) @ normal(4, 6), [-1, n, 6]),
    "flatten": lambda x, n: tf.reshape(x, [-1, n * 4]),
    "broadcast": lambda x, n: tf.broadcast_to(x[:1, :, :1], [3, n, 2]),
    "transposed_convolution": upsample,
    "dilated": lambda x, n: tf.nn.convolution(x, normal(2, 4, 2), padding="SAME", dilations=3),
}
AMBIGUOUS = {
    "reciprocal": lambda x, n: tf.reduce_sum(x * x, 1) * (1 / n),
    "divided_first": lambda x, n: tf.reduce_sum(tf.abs(x * (1 / n)), 1),
    "variance": lambda x, n: tf.reduce_sum(x * x, 1) / (n - 1),
    "root": lambda x, n: tf.reduce_sum(x, 1) / tf.sqrt(tf.cast(n, tf.float32)),
    "all_elements": lambda x, n: tf.reduce_sum(x, [1, 2]) / (n * 4),
    "covariance": lambda x, n: tf.matmul(x, x, transpose_a=True) / n,
    "from_the_end": lambda x, n: n - 1 - tf.argmax(x, 1),
    "shifted": lambda x, n: x[..., : n - 1, :],
    "half": lambda x, n: x[:, None, n // 2 :],
    "slice": lambda x, n: tf.slice(x, [0, 1, 0], [-1, n - 1, -1]),
    "gather": lambda x, n: tf.gather(x, n - 1, axis=1),
    "sorted": lambda x, n: tf.math.top_k(x[..., 0], n).values,
    "repeated": lambda x, n: tf.tile(tf.reduce_max(x, 1, True), [1, n, 1]),
    "windows": lambda x, n: tf.reshape(x, [-1, n // 2, 2, 4]),
    "resized": lambda x, n: tf.image.resize(x[..., None], [2 * n, 4]),
    "loop": lambda x, n: add_steps(x, n) / n,
}
COINCIDENCES = {
    "units": lambda x, n: tf.reshape(tf.reduce_max(x, 1) @ normal(4, 12), [-1, 6, 2])[:, 5] / 6,
    "last": lambda x, n: x[:, -1] * 6,
    "first": lambda x, n: x[:, 1:][:, :1] + 6,
    "hard_swish": lambda x, n: x * tf.nn.relu6(x + 3) * (1 / 6),
    "dynamic": lambda x, n: tf.reshape(x, [-1, tf.shape(x)[1], 2, 2]),
    "rows": lambda x, n: tf.reshape(x, [-1, 4]),
    "sliced_table": lambda x, n: x + tf.constant(normal(16, 4))[: tf.shape(x)[1]],
}


def built(function, n):
    return graph_def(lambda: tf.identity(function(placeholder("x", shape=[None, n, 4]), n), "y"))


def assert_takes_other_length(function, options="", *, length=None, constant=NEW):
    passes = f"set_input_shapes(shapes={{'x': [None, {length}, 4]}}, {options})"
    after, x = gr.rewrite(built(function, OLD), passes, outputs="y"), normal(3, NEW, 4)
    expected = function(tf.constant(x), constant).numpy()
    assert_same_values(expected, run_graph(after, "y:0", {"x:0": x}), **CLOSE)


@pytest.mark.parametrize("length", [None, NEW])
@pytest.mark.parametrize("name", SIZES)
def test_a_constant_that_is_a_size_follows(name, length):
    assert_takes_other_length(SIZES[name], length=length)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_constant_that_may_be_a_size_follows_only_if_the_user_says_so(name):
    with pytest.raises(gr.UsageError, match=r"(?s)'.+', where an axis had the size 6.*`constants`"):
        assert_takes_other_length(AMBIGUOUS[name])
    assert_takes_other_length(AMBIGUOUS[name], "constants='follow'")


@pytest.mark.parametrize("name", COINCIDENCES)
def test_a_coincidence_is_no_obstacle(name):
    assert_takes_other_length(COINCIDENCES[name])


def test_each_constant_can_have_its_own_meaning():
    def function(x, n):
        return tf.divide(tf.reduce_sum(x, 1), n, "mean") + tf.gather(x, 5, axis=1, name="sixth")

    with pytest.raises(gr.UsageError, match="5 in the GatherV2 'sixth'"):
        assert_takes_other_length(function, "constants={'mean': 'follow'}")
    assert_takes_other_length(function, "constants={'mean': 'follow', 'sixth': 'keep'}")


def tf1_loop(x, n):
    with switch_and_merge():
        return add_steps(x, n)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x + normal(n, 4), "no other size.*AddV2"),
        (lambda x, n: tf.reshape(x, [-1, n * 4]) @ normal(n * 4, 2), "no other size.*MatMul"),
        (lambda x, n: tf.add_n(tf.unstack(x, axis=1)), "no other size.*Unpack"),
        (lambda x, n: tf.nn.avg_pool1d(x, n, 1, "VALID"), "AvgPool.*cannot be made to follow"),
        (lambda x, n: tf.gather(x, np.arange(n)[::-1], axis=1), "cannot be made to follow"),
        (lambda x, n: tf.stack([x[:, i] for i in range(n)]), "cannot be made to follow"),
        (lambda x, n: tf.split(x, n, 1)[1], "Split.*cannot be made to follow"),
        (tf1_loop, "Less.*cannot be made to follow"),
    ],
)
def test_what_cannot_follow_is_refused(function, message):
    with pytest.raises(gr.UsageError, match=message):
        assert_takes_other_length(function, "constants='follow'")


def test_a_shape_that_the_exporter_folded_is_read_again():
    def build():
        x = tf.abs(placeholder("x", shape=[2, OLD]))
        tf.add(tf.reduce_max(x), tf.cast(tf.range(tf.shape(x)[1]), tf.float32), "y")

    after = gr.rewrite(graph_def(build), "set_input_shapes(shapes={'x': [2, None]})", outputs="y")
    assert run_graph(after, "y:0", {"x:0": np.ones([2, 3])}).tolist() == [1, 2, 3]


def test_a_divisor_is_found_across_calls(tmp_path):
    total = tf.function(lambda x: tf.reduce_sum(x, 1), autograph=False)
    spec = tf.TensorSpec([None, OLD], name="x")
    source = export(tmp_path / "in", lambda x: {"y": total(x) * (1 / OLD)}, spec)
    with pytest.raises(gr.UsageError, match="in the Mul"):
        gr.run(gr.load(source), "set_input_shapes(shapes={'x': [None, None]})")


def test_a_size_is_found_behind_a_function_that_inference_does_not_enter(tmp_path):
    keras = pytest.importorskip("tf_keras")
    x = keras.Input((OLD, 4), name="x")
    steps = keras.layers.LSTM(2, return_sequences=True)(keras.layers.Conv1D(2, 2)(x))
    keras.Model(x, steps[:, 4]).export(str(tmp_path / "in"))
    with pytest.raises(gr.UsageError, match="4 in the StridedSlice"):
        gr.run(gr.load(tmp_path / "in"), "set_input_shapes(shapes={'x': [None, None, 4]})")


def recurrent(layers):
    both = layers.Bidirectional(layers.GRU(OLD, return_sequences=True))
    return [layers.Masking(), both, layers.LSTM(2)]


def convolutional(layers):
    return [
        *(layers.Reshape((OLD, 2, 2)), layers.Conv2D(OLD, 3, 2, "same", activation="relu6")),
        *(layers.BatchNormalization(), layers.Conv2DTranspose(2, 3, 2, "same")),
        *(layers.GlobalAveragePooling2D(), layers.Dense(OLD)),
    ]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("stack", [recurrent, convolutional])
def test_a_keras_model_takes_another_length(stack, package, tmp_path):
    keras = pytest.importorskip(package)
    models = []
    for n in (OLD, NEW):
        layers = stack(keras.layers)
        if stack is convolutional:
            layers[0] = keras.layers.Reshape((n, 2, 2))
        models.append(keras.Sequential([keras.Input((n, 4), name="x"), *layers]))
    models[1].set_weights(models[0].get_weights())
    models[0].export(str(tmp_path / "in"))

    result, _ = rewritten(tmp_path / "in", "set_input_shapes(shapes={'x': [None, None, 4]})")

    x = normal(3, NEW, 4)
    x[0, -2:] = 0
    loaded = tf.saved_model.load(result)
    for loader in LOADERS:
        (actual,) = run_saved_model(result, [("serving_default", {"x": x})], loader)
        assert_same_values({"output_0": np.asarray(models[1](x))}, actual, **CLOSE)
    assert_same_values(np.asarray(models[1](x)), loaded.serve(x).numpy(), **CLOSE)

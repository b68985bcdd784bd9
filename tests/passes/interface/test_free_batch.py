import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, rewritten
from tests.support.loaders import LOADERS, assert_same_values, graph_session, run_saved_model
from tests.support.tf1 import switch_and_merge

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def heads(x, n):
    return tf.transpose(tf.reshape(x, [n, 4, 2, 3]), [0, 2, 1, 3])


def image(x, n):
    return tf.reshape(x, [n, 2, 4, 3])


def tf1_loop(x, n):
    with switch_and_merge():
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: -x)
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + 1), (0, y))[1]


# Each takes x of the shape [n, 4, 6].
APART = {
    "flatten": lambda x, n: tf.reshape(x, [n, -1]) @ normal(24, 2),
    "merged_axes": lambda x, n: tf.reshape(tf.reshape(x, [n * 4, 6]) @ normal(6, 2), [n, 4, 2]),
    "attention": lambda x, n: tf.nn.softmax(tf.matmul(heads(x, n), heads(x, n), transpose_b=True)),
    "einsum": lambda x, n: tf.einsum("...tf,fg->...gt", x, normal(6, 2)),
    "class_token": lambda x, n: tf.concat([tf.tile(normal(1, 1, 6), [n, 1, 1]), x], 1),
    "zero_state": lambda x, n: tf.stack([x[:, 0], tf.zeros([n, 6])], 1) + tf.ones([n, 1, 1]),
    "slices": lambda x, n: tf.slice(x, [0, 1, 0], [n, 2, 6])[:n, ..., None, ::2],
    "time_major": lambda x, n: tf.add_n(tf.unstack(tf.transpose(x, [1, 0, 2]))),
    "reduced": lambda x, n: tf.reduce_max(tf.transpose(x, [1, 0, 2]), 0) - tf.cumsum(x, 1)[:, 1],
    "lookup": lambda x, n: tf.gather(normal(6, 3), tf.argmax(x, 2)),
    "one_hot": lambda x, n: tf.one_hot(tf.math.top_k(x, 2).indices, 6, axis=1),
    "padded": lambda x, n: tf.split(tf.pad(x, [[0, 0], [1, 1], [0, 0]]), 2, 1)[1],
    "broadcast": lambda x, n: tf.broadcast_to(tf.ensure_shape(x, [n, 4, 6])[:, :1], [n, 3, 6]),
    "by_shape": lambda x, n: x / tf.cast(tf.raw_ops.Shape(input=x)[0], tf.float32),
    "batch_dims": lambda x, n: tf.gather(x, tf.argmax(x[:, :, :2], 1), batch_dims=1),
    "reversed": lambda x, n: tf.reverse_sequence(x, [3] * n, 1, 0),
    "one_part": lambda x, n: tf.split(x, [n], 0)[0],
    "own_weights": lambda x, n: tf.einsum("btf,bf->bt", x, tf.ones([n, 6])),
    "upsampled": lambda x, n: tf.nn.conv2d_transpose(
        tf.nn.max_pool2d(image(x, n), 2, 2, "SAME"), normal(2, 2, 5, 3), [n, 2, 4, 5], 2
    ),
}
MIXED = {
    "centered": lambda x, n: x - tf.reduce_mean(x),
    "first_row": lambda x, n: x + x[0],
    "gram": lambda x, n: tf.reshape(tf.matmul(x[:, 0], x[:, 1], transpose_b=True)[:, 0], [n, 1]),
    "rolled": lambda x, n: tf.reshape(tf.reshape(x, [-1])[::-1], [n, 24]),
    "batch_norm": lambda x, n: tf.compat.v1.nn.fused_batch_norm(image(x, n), [1.0] * 3, [0.0] * 3)[
        0
    ],
    "tf1_control_flow": tf1_loop,
}


def freed(function, n, shape=(4, 6), x=None, passes="free_batch"):
    """Frees a graph, and asserts that each row is what a batch of copies of it gave."""
    source = graph_def(lambda: tf.identity(function(placeholder("x", shape=[n, *shape]), n), "y"))
    model = assert_pass_contract(source, passes, outputs="y")
    x = normal(5, 4, 6) if x is None else x
    with graph_session(source) as session:
        alone = [session.run("y:0", {"x:0": [row] * n}) for row in x]
    with graph_session(model.to_proto()) as session:
        actual = session.run("y:0", {"x:0": x})
    expected = np.stack([y[0] for y in alone])
    assert_same_values(expected, actual, **CLOSE)
    return model


def is_mapped(model):
    return bool(nodes_of(model, "While", "StatelessWhile"))


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("name", APART)
def test_sizes_are_rewritten_where_rows_stay_apart(name, n):
    assert not is_mapped(freed(APART[name], n))


@pytest.mark.parametrize("name", MIXED)
def test_a_model_for_one_row_that_may_mix_rows_is_mapped(name):
    assert is_mapped(freed(MIXED[name], 1))


@pytest.mark.parametrize("function", [*MIXED.values(), lambda x, n: x + normal(n, 1, 6)])
def test_a_model_for_more_rows_is_mapped_only_if_the_user_vouches_for_it(function):
    with pytest.raises(gr.UsageError, match=r"'.+' may mix the rows.*`independent_rows=True`"):
        freed(function, 2)
    assert is_mapped(freed(function, 2, passes="free_batch(independent_rows=True)"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: tf.squeeze(x, 0) @ normal(6, 2),
        lambda x, n: tf.reduce_sum(x),
        lambda x, n: tf.raw_ops.Shape(input=x),
    ],
)
def test_an_output_without_the_batch_is_refused(function):
    with pytest.raises(gr.UsageError, match=r"The output 'y' is .* would need a new one"):
        freed(function, 1)


@pytest.mark.parametrize("n", [1, 4])
def test_a_batch_on_another_axis_stays_there(n):
    source = graph_def(lambda: tf.transpose(placeholder("x", shape=[n, 4, 6]), [1, 0, 2], name="y"))
    with graph_session(gr.rewrite(source, "free_batch", outputs="y")) as session:
        x = normal(3, 4, 6)
        np.testing.assert_array_equal(session.run("y:0", {"x:0": x}), x.transpose(1, 0, 2))


def test_a_stateful_recurrent_layer_is_refused(tmp_path):
    keras = pytest.importorskip("keras", minversion="3")
    x = keras.Input([4, 6], batch_size=1, name="x")
    keras.Model(x, keras.layers.SimpleRNN(3, stateful=True)(x)).export(
        str(tmp_path / "in"), verbose=False, input_signature=[tf.TensorSpec([1, 4, 6], name="x")]
    )
    with pytest.raises(gr.UsageError, match=r"AssignVariableOp '.+' updates '.+' from the batch"):
        gr.run(gr.load(tmp_path / "in"), "free_batch")


def test_other_free_sizes_stay_free():
    def function(x, n):
        return tf.reshape(x, [n, tf.shape(x)[1], 2, 3]) * tf.ones(tf.shape(x)[:1])

    assert not is_mapped(freed(function, 1, shape=(None, 6), x=normal(3, 7, 6)))


def test_rows_do_not_share_random_numbers():
    source = graph_def(
        lambda: tf.add(placeholder("x", shape=[1, 4]), tf.random.normal([1, 4]), "y")
    )
    with graph_session(gr.rewrite(source, "free_batch", outputs="y")) as session:
        first, second = session.run("y:0", {"x:0": np.zeros([2, 4])})
    assert (first != second).all()


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_keras_export_takes_any_batch_in_every_loader(is_recurrent, tmp_path):
    keras = pytest.importorskip("keras", minversion="3")
    layers = keras.layers
    x = keras.Input([4, 6], batch_size=1, name="x")
    y = layers.GRU(3)(x) if is_recurrent else layers.MultiHeadAttention(2, 3)(x, x)
    model = keras.Model(x, layers.Dense(2)(layers.Flatten()(layers.LayerNormalization()(y))))
    spec = [tf.TensorSpec([1, 4, 6], name="x")]
    model.export(str(tmp_path / "in"), verbose=False, input_signature=spec)
    result, report = rewritten(tmp_path / "in", "free_batch")

    assert ("once for each row" in str(report)) == is_recurrent
    assert gr.load(result).signatures["serve"].outputs["output_0"].shape == gr.Shape([None, 2])
    rows = normal(3, 4, 6)
    expected = {"output_0": np.concatenate([model(row[None]) for row in rows])}
    for loader in LOADERS:
        (actual,) = run_saved_model(result, [("serving_default", {"x": rows})], loader)
        assert_same_values(expected, actual, **CLOSE)


def test_inputs_without_the_batch_must_be_told_apart(tmp_path):
    def function(x, scale):
        return {"y": x - tf.reduce_max(x) * scale, "names": tf.constant([b"a", b"b"])}

    source = export(tmp_path / "in", function, tf.TensorSpec([1, 3]), tf.TensorSpec([3]))
    with pytest.raises(gr.UsageError, match=r"do not share one fixed batch size.*`inputs`"):
        gr.run(gr.load(source), "free_batch")
    result, _ = rewritten(source, "free_batch(inputs=['x'])")
    x, scale = normal(4, 3), normal(3)
    (actual,) = run_saved_model(result, [("serving_default", {"x": x, "scale": scale})], "v2")
    np.testing.assert_allclose(actual["y"], x - x.max(1, keepdims=True) * scale, **CLOSE)
    assert actual["names"].tolist() == [b"a", b"b"]
    assert not gr.run(gr.load(result), "free_batch").changed


def test_an_input_that_a_nested_call_only_returns_keeps_its_shape(tmp_path):
    @tf.function(autograph=False)
    def inner(x, n):
        return tf.reshape(x - tf.reduce_mean(x), [1, 3]), n

    module, specs = tf.Module(), [tf.TensorSpec([1, 3], name="x"), tf.TensorSpec([], name="n")]
    module.f = tf.function(lambda x, n: dict(zip("yn", inner(x, n), strict=True)), specs)
    tf.saved_model.save(module, str(tmp_path / "fixed"), module.f)
    model, x = gr.load(tmp_path / "fixed"), normal(4, 3)
    gr.run(model, "free_batch")
    gr.save(model, tmp_path / "free")

    for loader in LOADERS:
        (got,) = run_saved_model(tmp_path / "free", [("serving_default", {"x": x, "n": 7})], loader)
        assert_same_values({"n": np.float32(7), "y": x - x.mean(1, keepdims=True)}, got, **CLOSE)


def test_a_custom_gradient_does_not_hide_that_rows_stay_apart(tmp_path):
    def function(x, n):
        return {"y": tf.nn.silu(tf.reshape(x, [1, 3]) * n), "n": n}

    specs = tf.TensorSpec([1, 3], name="x"), tf.TensorSpec([], name="n")
    free, _ = rewritten(export(tmp_path / "fixed", function, *specs), "free_batch")

    assert not is_mapped(gr.load(free))
    x = normal(4, 3)
    for loader in LOADERS:
        (got,) = run_saved_model(free, [("serving_default", {"x": x, "n": 2})], loader)
        assert_same_values({"n": np.float32(2), "y": tf.nn.silu(x * 2).numpy()}, got, **CLOSE)


def test_an_output_without_the_batch_is_named(tmp_path):
    def predict(x):
        return {"y": x * 2, "anchors": tf.ones([1, 5]) + 1}

    source = export(tmp_path / "in", predict, tf.TensorSpec([1, 4], name="x"))
    (entry,) = gr.run(gr.load(source), "free_batch").passes
    assert ["'anchors' does not depend on the batch" in each for each in entry.warnings] == [True]

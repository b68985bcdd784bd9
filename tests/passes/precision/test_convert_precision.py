import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import assert_same_results, assert_same_values, run_graph
from tests.support.versions import needs_keras_3

v1 = tf.compat.v1

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.3, (8, 8)).astype("float32")
X = RNG.normal(0, 1, (2, 5, 8)).astype("float32")
HALF, FULL = gr.DType.FLOAT16, gr.DType.FLOAT32


def dtypes(model, *ops):
    return {node.outputs[0].dtype for node in nodes_of(model, *ops)}


def all_dtypes(model):
    return {value.dtype for graph in model.graphs for node in graph for value in node.outputs}


def converted(build, x, options="to='float16'", tolerance=0.01):
    """Converts `y = build(x)` as a bare graph, compares the values, and returns the model."""
    before = graph_def(lambda: tf.identity(build(placeholder("x", x.dtype, x.shape)), name="y"))
    passes = f"convert_precision({options})"
    model = assert_pass_contract(before, passes, outputs=["y"], verify=False)
    expected, actual = (run_graph(g, "y:0", {"x:0": x}) for g in (before, model.to_proto()))
    assert np.isfinite(expected).all()
    assert_same_values(expected, actual, atol=tolerance * np.abs(expected).max())
    return model


def network(keras, policy="float32"):
    layers = keras.layers
    x = keras.Input((5, 8), name="x")
    h = layers.Conv1D(8, 2, activation="relu", dtype=policy)(x)
    h = layers.LayerNormalization(dtype=policy)(h)
    h += layers.MultiHeadAttention(2, 4, dtype=policy)(h, h)
    h = layers.LSTM(8, dtype=policy)(h)
    h = layers.Dense(4, dtype=policy, name="logits")(h)
    return keras.Model(x, layers.Softmax(dtype="float32")(h))


@needs_keras_3
def test_down_and_up_again_on_inputs_in_the_hundreds(tmp_path):
    tf.keras.utils.set_random_seed(0)
    network(tf.keras).export(source := tmp_path / "in")
    calls = [("serving_default", {"x": X * 300})]
    down, report = rewritten(source, "convert_precision(to='float16')", "down")
    model = gr.load(down)
    assert dtypes(model, "MatMul", "Conv2D", "Einsum", "TensorListStack") == {HALF}
    assert dtypes(model, "Mean", "Softmax", "Rsqrt") == {FULL}
    (entry,) = report.passes
    assert entry.counts["weight bytes after"] * 2 == entry.counts["weight bytes before"]
    assert 0 < max(entry.errors.values()) < 2**-10
    assert_same_results(source, down, calls, atol=2e-3)
    assert not gr.run(model, "convert_precision(to='float16')").changed

    up, _ = rewritten(down, "convert_precision(to='float32')", "up")
    assert HALF not in all_dtypes(gr.load(up))
    assert_same_results(source, up, calls, atol=2e-3, loaders=["cc"])


@pytest.mark.parametrize(
    ("keras", "policy"), [(tf.keras, "mixed_bfloat16"), (tf_keras, "mixed_float16")]
)
def test_a_mixed_precision_export_becomes_plain(tmp_path, keras, policy):
    mixed, plain = network(keras, policy), network(keras)
    plain.set_weights(mixed.get_weights())
    mixed.export(tmp_path / "in")
    result, _ = rewritten(tmp_path / "in", "convert_precision(to='float32')")
    model = gr.load(result)
    assert all_dtypes(model).isdisjoint({HALF, gr.DType.BFLOAT16})
    assert not [n for n in nodes_of(model, "Cast") if n.attrs["SrcT"] is n.attrs["DstT"] is FULL]
    (answer,) = tf.saved_model.load(result).signatures["serving_default"](tf.constant(X)).values()
    np.testing.assert_allclose(answer, plain(X), atol=1e-3)


def test_the_contract_with_a_stated_bound(tmp_path):
    w = tf.Variable(W)
    source = export(tmp_path / "in", lambda x: tf.tanh(x @ w), tf.TensorSpec([None, 8]), w=w)
    model = assert_pass_contract(source, "convert_precision(to='bfloat16')", min_cosine=0.999)
    assert dtypes(model, "MatMul", "Tanh") == {gr.DType.BFLOAT16}


@pytest.mark.parametrize("is_v2", [False, True])
def test_loops_and_branches_carry_the_small_type(is_v2):
    def build(x):
        def step(i, h, steps):
            h = tf.cond(i > 0, lambda: tf.tanh(h @ W), lambda: -h)
            return i + 1, h, steps.write(i, h)

        start = (0, x @ W, tf.TensorArray(tf.float32, 3))
        return tf.while_loop(lambda i, *_: i < 3, step, start)[2].stack()

    (v1.enable_control_flow_v2 if is_v2 else v1.disable_control_flow_v2)()
    try:
        model = converted(build, X[0])
    finally:
        v1.enable_control_flow_v2()
    assert sorted(node.attrs["DstT"] for node in nodes_of(model, "Cast")) == [FULL, HALF]
    gr.run(model, "convert_precision(to='float32')")
    assert not nodes_of(model, "Cast") and HALF not in all_dtypes(model)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.matmul(x @ W, x @ W.T, transpose_b=True),
        lambda x: (x @ W) * (x @ W.T),
        lambda x: tf.sqrt(tf.abs(tf.square(x @ W) @ W)),
        lambda x: tf.math.l2_normalize(x @ W, -1) @ W,
        lambda x: tf.nn.softmax(tf.tanh(x @ W) + tf.cast(x > 0, tf.float32) * -1e9),
        lambda x: tf.math.log(tf.nn.relu(-tf.abs(x @ W)) + 1e-12),
        lambda x: x @ (W * 1e6),
        lambda x: x @ (W * 1e-9),
        lambda x: tf.reduce_sum(tf.tile(tf.abs(x), [200, 1]), 0, keepdims=True) @ W,
    ],
)
def test_what_float16_cannot_hold_stays_in_float32(build):
    converted(build, X[0] * 300)


def test_ids_that_come_as_floats_are_not_rounded():
    table = RNG.normal(size=(5000, 2)).astype("float32")
    ids = np.float32([[4097, 4999]])
    model = converted(lambda x: tf.gather(table, tf.cast(tf.reshape(x, [-1]), tf.int32)), ids)
    assert dtypes(model, "GatherV2") == {HALF}


@pytest.mark.parametrize(("keep", "kept"), [("head", {"head/MatMul"}), ("Relu", {"body/Relu"})])
def test_keep(keep, kept):
    def build(x):
        hidden = tf.nn.relu(tf.matmul(x, W, name="body/MatMul"), name="body/Relu")
        return tf.matmul(hidden, W, name="head/MatMul")

    model = converted(build, X[0], f"to='float16', keep=['{keep}']")
    assert {n.name for n in nodes_of(model, "MatMul", "Relu") if n.attrs["T"] is FULL} == kept
    with pytest.raises(gr.UsageError, match="Did you mean 'head'"):
        gr.run(model, "convert_precision(to='float16', keep=['haed'])")


def test_an_output_keeps_its_name_and_dtype():
    before = graph_def(lambda: tf.matmul(placeholder("x", shape=[5, 8]), W, name="y"))
    model = assert_pass_contract(before, "convert_precision(to='float16')", verify=False)
    assert dtypes(model, "MatMul") == {HALF}
    assert_same_values(X[0] @ W, run_graph(model.to_proto(), "y:0", {"x:0": X[0]}), atol=0.01)


def test_going_up_keeps_the_interface_and_the_bits():
    def build(x):
        bits = tf.cast(tf.bitcast(x, tf.int16), tf.float16)
        return x @ W.astype("float16") + bits / 2**15

    model = converted(build, X[0].astype("float16"), "to='float32'")
    assert dtypes(model, "MatMul") == {FULL}


def test_one_16_bit_type_becomes_the_other():
    def build(x):
        return tf.cast(tf.cast(x, tf.bfloat16) @ tf.constant(W, tf.bfloat16), tf.float32)

    assert gr.DType.BFLOAT16 not in all_dtypes(converted(build, X[0], tolerance=0.02))


def test_a_variable_that_is_written_keeps_its_type(tmp_path):
    total, w = tf.Variable(tf.zeros([5, 8])), tf.Variable(W)
    spec = tf.TensorSpec([5, 8], name="x")
    source = export(tmp_path / "in", lambda x: total.assign_add(x @ w) + 0, spec, t=total, w=w)
    result, report = rewritten(source, "convert_precision(to='float16')")
    assert dtypes(gr.load(result), "MatMul") == {HALF}
    assert any("writes it" in reason for reason in reasons(report).values())
    assert_same_results(source, result, [("serving_default", {"x": X[0]})] * 2, atol=0.02)

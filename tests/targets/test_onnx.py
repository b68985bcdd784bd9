import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.targets.onnx import external_data
from tests.support.graphs import export
from tests.support.verifying import graph, placeholder, worker  # noqa: F401

pytest.importorskip("tf2onnx")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def converted(model, path, **options):
    result = gr.convert(model, path, **options)
    assert result, str(result)
    return onnx.load(path, load_external_data=False)


def ops_of(file):
    return [node.op_type for node in file.graph.node]


def axes(ends):
    return [[d.dim_param or d.dim_value for d in end.type.tensor_type.shape.dim] for end in ends]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_masked_rnns_become_one_op_each_and_take_any_mask(package, tmp_path):
    keras = pytest.importorskip(package)
    layers, options = keras.layers, {"return_sequences": True, "bias_initializer": "normal"}
    gates = {"recurrent_activation": "sigmoid" if package == "keras" else "hard_sigmoid"}
    rnn = layers.GRU(3, reset_after=package == "keras", go_backwards=True, **options, **gates)
    last = layers.LSTM(2, return_state=True, **gates)
    x = keras.Input([None], dtype="int32")
    steps = rnn(layers.Embedding(5, 4, mask_zero=True)(x))
    start = layers.Dense(2, bias_initializer="normal")(steps[:, 0])
    model = keras.Model(x, [steps, *last(steps, initial_state=[start, start])])

    def predict(x):
        return {f"y{i}": y for i, y in enumerate(model(x))}

    source = export(tmp_path / "in", predict, tf.TensorSpec([None, None], tf.int32), model=model)
    file = converted(source, tmp_path / "model.onnx")
    assert {"GRU", "LSTM"} <= set(ops_of(file)) and "Loop" not in ops_of(file)
    ids = np.int32([[1, 2, 3, 4], [0, 2, 0, 1], [0, 0, 0, 0], [3, 1, 0, 0]])
    answers = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": ids})
    for answer, expected in zip(answers, model(ids), strict=True):
        np.testing.assert_allclose(answer, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "wanted", "fused"),
    [
        (None, {"LayerNormalization", "Erf"}, {"Erf", "Tanh"}),
        (20, {"LayerNormalization", "Gelu"}, set()),
        (15, {"Erf"}, {"Erf", "Tanh"}),
    ],
)
def test_layer_norm_and_gelu_are_written_as_the_opset_allows(opset, wanted, fused, tmp_path):
    def build():
        x = placeholder(shape=[None, 2, 3])
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        x = tf.nn.batch_normalization(x, mean, variance, normal(3), normal(3) + 2, 1e-3)
        return tf.nn.gelu(tf.nn.gelu(x) @ normal(3, 3), approximate=True) @ normal(3, 2)

    file = converted(graph(build), tmp_path / "model.onnx", opset=opset)
    assert file.opset_import[0].version == (opset or 17) and wanted <= set(ops_of(file))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert fused.isdisjoint(ops_of(onnx.load(tmp_path / "optimized.onnx")))


def test_the_opset_rises_with_the_ops_and_one_too_low_is_named(tmp_path):
    model = graph(lambda: tf.bitwise.bitwise_and(placeholder(tf.int32), 6))
    assert converted(model, tmp_path / "model.onnx").opset_import[0].version == 18
    with pytest.raises(
        gr.ModelError, match=r"(?s)BitwiseAnd.*later opset than 15:\n  graphrewrite"
    ):
        gr.convert(model, tmp_path / "old.onnx", opset=15)
    for name, opset in (("new.onnx", 999), ("model.tflite", 17)):
        with pytest.raises(gr.UsageError, match="opset"):
            gr.convert(model, tmp_path / name, opset=opset)


def test_axes_share_a_name_only_if_they_must_be_equal(tmp_path):
    def build():
        a, b, items = (placeholder(shape=[None, n], name=x) for x, n in zip("abc", (1, 2, 3)))  # noqa: B905
        return tf.matmul(tf.concat([a, b], 1), items, transpose_b=True)

    file = converted(graph(build), tmp_path / "model.onnx")
    assert axes(file.graph.input) == [["batch", 1], ["batch", 2], ["c_batch", 3]]
    assert axes(file.graph.output) == [["batch", "c_batch"]]


def test_large_weights_go_into_external_data_which_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(external_data, "MAX_INLINE_BYTES", 10_000)
    first, second, x = (
        tf.Variable(normal(3, 3, 8, 64)),
        tf.Variable(normal(64, 50)),
        normal(2, 4, 4, 8),
    )

    def predict(x):
        return tf.reduce_max(tf.nn.conv2d(x, first, 1, "SAME"), [1, 2]) @ second

    spec = tf.TensorSpec([None, 4, 4, 8])
    source = export(tmp_path / "in", predict, spec, first=first, second=second)
    path, data = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    data.write_text("mine")
    with pytest.raises(gr.UsageError, match="data exists"):
        gr.convert(source, path)
    assert data.read_text() == "mine" and not path.exists()
    converted(source, path, overwrite=True)
    assert path.stat().st_size < 5_000 < 30_000 < data.stat().st_size
    [y] = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(y, predict(x), rtol=1e-4, atol=1e-3)


def test_an_unknown_rank_is_taken_from_the_feeds(tmp_path):
    model = graph(lambda: tf.reverse(placeholder(shape=None), [-1]))
    file = converted(model, tmp_path / "model.onnx", feeds={"x": normal(2, 3)})
    assert axes(file.graph.input) == [["batch", "x_axis1"]]


def test_the_lstm_kernel_that_serve_writes_converts(tmp_path):
    def build():
        state, peepholes = normal(2, 4), dict(zip(["wci", "wcf", "wco"], normal(3, 4), strict=True))
        x, weights = placeholder(shape=[5, 2, 3]), {"w": normal(7, 16), "b": normal(16)}
        return tf.raw_ops.BlockLSTMV2(
            seq_len_max=4,
            x=x,
            cs_prev=state,
            h_prev=-state,
            use_peephole=True,
            **weights,
            **peepholes,
        ).h

    assert "LSTM" in ops_of(converted(graph(build), tmp_path / "model.onnx"))


def test_a_gru_kernel_converts(tmp_path):
    def build():
        weights = {"w_ru": normal(7, 8), "w_c": normal(7, 4), "b_ru": normal(8), "b_c": normal(4)}
        return tf.raw_ops.GRUBlockCell(
            x=placeholder(shape=[2, 3]), h_prev=normal(2, 4), **weights
        ).h

    assert "Tanh" in ops_of(converted(graph(build), tmp_path / "model.onnx"))


def test_a_graph_without_inputs_converts(tmp_path):
    assert not converted(graph(lambda: tf.range(3) * 2), tmp_path / "model.onnx").graph.input


def test_a_written_variable_is_named(tmp_path):
    total = tf.Variable(0.0, name="total")
    source = export(tmp_path / "in", lambda x: total.assign_add(x) + 0, tf.TensorSpec([]), v=total)
    with pytest.raises(gr.ModelError, match="writes the variable 'total'"):
        gr.convert(source, tmp_path / "model.onnx")


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_verify_and_bench_take_a_file(suffix, cli, tmp_path):
    def saved(name, factor):
        return export(tmp_path / name, lambda x: tf.tanh(x * factor), tf.TensorSpec([None, 3]))

    source, path = saved("in", 2.0), tmp_path / f"model.{suffix}"
    assert gr.convert(source, path)
    assert cli("verify", source, path)[0] == 0
    assert cli("verify", saved("other", 2.1), path)[0] == 1
    (tmp_path / f"broken.{suffix}").write_text("not a model")
    assert cli("verify", source, tmp_path / f"broken.{suffix}")[0] == 3
    if suffix == "onnx":
        figures = json.loads(cli("bench", source, path, "--rounds=1", "--json")[1])["figures"]
        assert figures["latency_seconds"]["b"]["median"] > 0

import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes.presets.portable import Portable
from graphrewrite.runtime.worker import other_runtimes
from tests.support.converters import traced_for_gpu
from tests.support.graphs import export, graph_def, placeholder
from tests.support.verifying import worker  # noqa: F401
from tests.support.versions import needs_keras_3

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def needs(suffix):
    for module in {"onnx": ["tf2onnx", "onnxruntime"], "pb": ["cv2"]}.get(suffix, []):
        pytest.importorskip(module)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run_file(path, x):
    """As its user would, with nothing of graphrewrite."""
    if path.suffix == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(str(path)).run(["output_0"], {"x": x})[0]
    if path.suffix == ".tflite":
        return tf.lite.Interpreter(str(path)).get_signature_runner()(x=x)["output_0"]
    import cv2

    network = cv2.dnn.readNetFromTensorflow(str(path))
    network.setInput(np.ascontiguousarray(x.transpose(0, 3, 1, 2)), "x")
    return network.forward("output_0")


def exported(folder, shape, build):
    keras = pytest.importorskip("keras", minversion="3")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape, name="x"), *build(keras.layers)])
    model.export(str(folder), verbose=False)
    return model, folder


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return exported(
        tmp_path_factory.mktemp("cnn") / "export",
        [8, 8, 3],
        lambda layers: [
            *(layers.Conv2D(4, 3, activation="relu"), layers.BatchNormalization()),
            *(layers.MaxPool2D(), layers.UpSampling2D((2, 3))),
            *(layers.Flatten(), layers.Dense(3, bias_initializer="normal")),
        ],
    )


@pytest.fixture(scope="module")
def rnn(tmp_path_factory):
    return exported(
        tmp_path_factory.mktemp("rnn") / "export",
        [5, 3],
        lambda layers: [
            layers.Bidirectional(layers.GRU(4, return_sequences=True)),
            layers.LSTM(2, return_sequences=True),
        ],
    )


@pytest.fixture
def graph(tmp_path):
    def write(build):
        path = tmp_path / "graph.pb"
        path.write_bytes(graph_def(build).SerializeToString())
        return path

    return write


@pytest.mark.parametrize(
    ("suffix", "runtime"), [("onnx", "ONNX Runtime"), ("tflite", "Lite"), ("pb", "OpenCV")]
)
def test_the_file_runs_in_its_runtime_under_the_signatures_keys(
    cnn, cli, tmp_path, suffix, runtime
):
    needs(suffix)
    (model, source), path = cnn, tmp_path / f"model.{suffix}"
    status, out, _ = cli("convert", source, path)
    assert status == 0 and runtime in out and ",portable" in out and f"Wrote {path}" in out
    x = normal(2, 8, 8, 3)
    np.testing.assert_allclose(run_file(path, x), model(x), **CLOSE)


@pytest.mark.parametrize(("suffix", "batch"), [("onnx", 2), ("tflite", 1)])
def test_an_rnn_converts_and_only_tflite_pins_its_batch(rnn, tmp_path, suffix, batch):
    needs(suffix)
    (model, source), path = rnn, tmp_path / f"model.{suffix}"
    result = gr.convert(source, path, feeds={"x": normal(3, 5, 3)})
    assert result and ("pinned to 1" in str(result)) == (batch == 1)
    x = normal(batch, 5, 3)
    np.testing.assert_allclose(run_file(path, x), model(x), **CLOSE)


def test_check_names_the_free_batch_that_stops_tflite(rnn):
    model = gr.load(rnn[1])
    gr.run(model, "keep_signatures(names=['serving_default'])")
    result = gr.check(model, target="tflite")
    fix = "set_input_shapes(shapes={'x': [1, 5, 3]}),portable(target='tflite')"
    assert not result and {obstacle.fix for obstacle in result.obstacles} == {fix}


def test_a_keras_2_lstm_converts_to_tflite(tmp_path):
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.Input([5, 3]), keras.layers.LSTM(4, return_sequences=True)])
    source = export(tmp_path / "in", lambda x: model(x), tf.TensorSpec([2, 5, 3]), model=model)
    result = gr.convert(source, tmp_path / "model.tflite")
    assert result and result.pipeline == "portable(target='tflite')"


@needs_keras_3
def test_a_model_that_needs_a_gpu_is_judged_after_lowering(cli, tmp_path):
    needs("onnx")
    with traced_for_gpu():
        model, source = exported(tmp_path / "in", [5, 3], lambda layers: [layers.LSTM(4)])
    status, out, _ = cli("convert", source, tmp_path / "model.onnx")
    assert status == 0 and "A is the model after lower_cudnn_rnns" in out
    x = normal(2, 5, 3)
    np.testing.assert_allclose(run_file(tmp_path / "model.onnx", x), model(x), **CLOSE)


def test_a_served_vocabulary_converts_to_tflite(tmp_path):
    words = [f"word{i}" for i in range(20000)]
    pairs = tf.lookup.KeyValueTensorInitializer(words, tf.range(20000, dtype=tf.int64))
    table = tf.lookup.StaticHashTable(pairs, -1)
    spec = tf.TensorSpec([None], tf.string)
    source = export(tmp_path / "in", lambda x: table.lookup(x), spec, table=table)
    assert gr.convert(source, tmp_path / "model.tflite", passes="serve")
    assert run_file(tmp_path / "model.tflite", np.array([b"word77", b"?"])).tolist() == [77, -1]


def test_the_function_gives_what_the_command_prints(graph, cli, tmp_path):
    source = graph(lambda: tf.nn.relu(tf.tanh(placeholder("x", shape=[2]), name="inner"), name="y"))
    path, model = tmp_path / "model.tflite", gr.load(source)
    result = gr.convert(model, path, inputs="inner", outputs="y")
    assert result.inputs == {"inner": "float32[2]"} and model.graph["inner"].op == "Tanh"
    flags = (source, path, "--inputs=inner", "--outputs=y")
    assert cli("convert", *flags)[0] == 2  # It exists.
    assert cli("convert", *flags, "--overwrite")[1] == f"{result}\n"
    assert json.loads(cli("convert", *flags, "--overwrite", "--json")[1]) == result.to_dict()
    assert json.loads(cli("check", source, "--json")[1]) == gr.check(source).to_dict()


def test_a_result_that_differs_is_not_written(graph, cli, tmp_path):
    needs("pb")  # OpenCV computes in float32, which has no odd integers this large.
    source = graph(lambda: tf.abs(placeholder("x", tf.float64, [1, 2]), name="y"))
    status, out, _ = cli("convert", source, tmp_path / "model.pb")
    assert status == 1 and "Nothing was written." in out
    assert not (tmp_path / "model.pb").exists()


def test_a_random_model_is_not_written(graph, tmp_path):
    source = graph(lambda: tf.add(placeholder("x", shape=[2]), tf.random.uniform([2]), name="y"))
    result = gr.convert(source, tmp_path / "model.tflite")
    assert not result and result.verification.obstacles
    assert not (tmp_path / "model.tflite").exists()


def test_the_converter_alone_is_the_last_resort(graph, tmp_path, monkeypatch):
    def refuse(self):
        raise gr.ModelError("too large")

    monkeypatch.setattr(Portable, "steps", refuse)
    result = gr.convert(graph(lambda: -placeholder("x", shape=[2])), tmp_path / "model.tflite")
    assert result and result.pipeline == ""


@pytest.mark.parametrize("suffix", ["onnx", "tflite", "pb"])
def test_a_failure_names_the_op_and_its_place(graph, cli, tmp_path, suffix):
    needs(suffix)

    def build():
        x = tf.nn.relu(placeholder("x", shape=[1, 2]))
        tf.tanh(tf.raw_ops.BesselI0e(x=x, name="block/odd"), name="y")

    status, _, err = cli("convert", graph(build), tmp_path / f"model.{suffix}")
    assert status == 3 and "BesselI0e" in err and "  at block/odd\n" in err and "--outputs" in err
    assert not (tmp_path / f"model.{suffix}").exists()


def test_check_for_opencv_passes_only_a_frozen_graph(cnn, cli, tmp_path):
    needs("pb")
    status, out, _ = cli("check", cnn[1], "--target=opencv")
    assert status == 1 and "portable(target='opencv')" in out
    passes = "--passes=keep_signatures(names=['serving_default']),portable(target='opencv')"
    cli("rewrite", cnn[1], tmp_path / "frozen.pb", passes, "--output_format=graph_def")
    assert not any(gr.load(tmp_path / "frozen.pb").graph.find("NoOp"))
    frozen = gr.load(tmp_path / "frozen.pb")
    assert gr.check(frozen, target="opencv")
    frozen.graph.add("NoOp", name="init")
    assert [obstacle.node for obstacle in gr.check(frozen, target="opencv").obstacles] == ["init"]


def test_missing_packages_are_named(cnn, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(other_runtimes, "is_installed", lambda module: False)
    status, _, err = cli("convert", cnn[1], tmp_path / "model.onnx")
    assert status == 2 and "graphrewrite[converters]" in err
    status, out, _ = cli("convert", cnn[1], tmp_path / "model.pb")
    assert status == 0 and "OpenCV is not installed, so TensorFlow ran the result" in out


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("model.h5", [], "End it in .onnx"),
        ("model.tflite", ["--signature=serving"], "no signature 'serving'. Did you mean"),
        ("export/model.tflite", [], "would change the input"),
    ],
)
def test_wrong_usage(cnn, cli, output, flags, message):
    status, _, err = cli("convert", cnn[1], cnn[1].parent / output, *flags)
    assert status == 2 and message in err


@pytest.mark.parametrize("suffix", ["onnx", "tflite", "pb"])
def test_keys_keep_their_case_and_unused_assets_are_no_obstacle(suffix, tmp_path):
    needs(suffix)
    v1 = tf.compat.v1
    (tmp_path / "notes.txt").write_text("unused")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2])
        y = tf.tanh(x @ v1.Variable(tf.ones([2, 3])))
        path = tf.constant(str(tmp_path / "notes.txt"))
        remembered = v1.Variable("", collections=[])
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signature = v1.saved_model.predict_signature_def({"My-Input": x}, {"Scores": y})
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            assets_collection=[path],
            main_op=tf.group(remembered.assign(path)),
        )
        builder.save()

    result = gr.convert(tmp_path / "model", tmp_path / f"out.{suffix}")

    assert result, result
    assert (list(result.inputs), list(result.outputs)) == (["My-Input"], ["Scores"])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_onnx_computes_with_integers_exactly(tmp_path, dtype):
    needs("onnx")
    large = np.iinfo(dtype).max // 3

    def build(x):
        tests = [tf.cast(each, x.dtype) for each in (x < large, x > large)]
        bounded = [tf.minimum(x, large), tf.maximum(x, large)]
        return tf.stack([*tests, *bounded, x // 4, x % 4], 1)

    source = export(tmp_path / "export", build, tf.TensorSpec([None], dtype, "x"))
    np.savez(tmp_path / "feeds.npz", x=dtype([1, 2]))
    gr.convert(source, tmp_path / "model.onnx", feeds=tmp_path / "feeds.npz")

    x = dtype([large - 2**30, large - 1, large, large + 1, -large, -7, 0, 2**31 - 1, -(2**31)])
    np.testing.assert_array_equal(run_file(tmp_path / "model.onnx", x), build(tf.constant(x)))

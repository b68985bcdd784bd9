import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.measure import turns
from graphrewrite.runtime.worker import quantizing
from graphrewrite.targets import tuning
from tests.support.graphs import export, rewritten
from tests.support.precision import answers_of, lowest_cosine, normal, with_a_sensitive_layer
from tests.support.verifying import worker  # noqa: F401

X, UNSEEN = normal(64, 64), normal(50, 64)
IMAGES = normal(40, 8, 8, 16)


@pytest.fixture(params=["onnx", "tflite"])
def output(request, tmp_path):
    if request.param == "onnx":
        pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    return tmp_path / f"model.{request.param}"


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    return with_a_sensitive_layer(tmp_path_factory.mktemp("sensitive") / "in")


def convolutions(folder, weights=lambda w: w, activations=lambda x: x, batch=None):
    filters = [tf.Variable(normal(3, 3, c, 64) / (9 * c) ** 0.5) for c in (16, 64)]

    def network(x):
        for each in filters:
            x = tf.nn.conv2d(activations(x), weights(each), 1, "SAME")
            x = tf.nn.relu(tf.nn.bias_add(x, normal(64) / 10))
        return activations(x)

    return export(folder, network, tf.TensorSpec([batch, 8, 8, 16], name="x"), filters=filters)


CONVOLUTION_BYTES = 4 * 9 * 80 * 64


def computes_convolutions_in_int8(path):
    if path.suffix == ".tflite":
        interpreter = tf.lite.Interpreter(str(path))
        types = {each["index"]: each["dtype"] for each in interpreter.get_tensor_details()}
        layers = [op for op in interpreter._get_ops_details() if op["op_name"] == "CONV_2D"]
        return {types[op["outputs"][0]] for op in layers} == {np.int8}
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(str(path), options)
    used = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    return used.count("QLinearConv") == 2


def test_the_layer_at_fault_stays_in_float(sensitive, output):
    result = gr.convert(sensitive, output, quantize="int8", feeds={"x": X}, min_cosine=0.99)
    assert result, str(result)
    assert "second" in "".join(result.quantization.kept) and "it alone moves" in str(result)
    assert result.quantization.layers == 2
    assert lowest_cosine(sensitive, output, UNSEEN) > 0.99


def test_nothing_is_written_below_the_floor_or_if_the_answers_are_lost(sensitive, cli, tmp_path):
    np.savez(feeds := tmp_path / "feeds.npz", x=X)
    words = ("convert", sensitive, tmp_path / "model.tflite", "--quantize=int8")
    status, out, _ = cli(*words, f"--feeds={feeds}", "--min_cosine=0.9999999", "--json")
    (best,) = json.loads(out)["verification"]["comparisons"]
    assert status == 1 and 0.999 < best["cosine"] < 0.9999999
    status, out, _ = cli(*words)
    assert status == 1 and "it is off by" in out and "--min_cosine" in out
    assert not (tmp_path / "model.tflite").exists()


def test_feeds_calibrate_convolutions_also_for_a_fixed_batch(output, tmp_path):
    source = convolutions(tmp_path / "in", batch=1)
    result = gr.convert(source, output, quantize="int8", feeds={"x": IMAGES})
    assert result.quantization.method == "calibrated int8" and "of 20 rows" in str(result)
    assert computes_convolutions_in_int8(output)
    assert output.stat().st_size < 0.3 * CONVOLUTION_BYTES
    assert lowest_cosine(source, output, normal(1, 8, 8, 16)) > 0.998


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.3), ("float16", 0.55)])
def test_without_feeds(output, tmp_path, precision, share):
    source = convolutions(tmp_path / "in")
    result = gr.convert(source, output, quantize=precision)
    assert ("needs no calibration" in str(result)) == (precision == "int8")
    assert output.stat().st_size < share * CONVOLUTION_BYTES
    assert lowest_cosine(source, output, IMAGES) > 0.999


def test_trained_ranges_stay(output, tmp_path):
    """They clip, which a calibrated range would not."""

    def weights(w):
        peaks = np.abs(normal(64)) / 50 + 0.1
        fake_quant = tf.quantization.fake_quant_with_min_max_vars_per_channel
        return fake_quant(w, -peaks, peaks, narrow_range=True)

    source = convolutions(
        tmp_path / "in",
        weights,
        lambda x: tf.quantization.fake_quant_with_min_max_args(x, -0.1, 0.5),
    )
    result = gr.convert(source, output, quantize="int8", feeds={"x": IMAGES})
    assert result.quantization.method == "trained int8", str(result)
    assert computes_convolutions_in_int8(output)
    assert output.stat().st_size < 0.3 * CONVOLUTION_BYTES
    assert answers_of(output, IMAGES).max() == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize(("to", "share"), [("int8", 0.3), ("float16", 0.55)])
def test_compressed_weights_stay_small(output, tmp_path, to, share):
    small, _ = rewritten(convolutions(tmp_path / "in"), f"serve,compress_weights(to='{to}')")
    assert gr.convert(small, output)
    assert output.stat().st_size < share * CONVOLUTION_BYTES
    np.testing.assert_allclose(answers_of(output, IMAGES), answers_of(small, IMAGES), atol=1e-4)


def test_only_weights_on_a_grid_count_as_exact():
    whole = np.random.default_rng(0).integers(-90, 91, (64, 48)).astype(np.float32)
    weights = whole * normal(48)
    values, scales, axis, _ = quantizing.without_loss(weights)
    np.testing.assert_allclose(values * scales, weights, rtol=1e-5)
    weights[50, 40] += abs(normal(48)[40]) / 50
    assert axis == 1 and quantizing.without_loss(weights) is None


def test_tune_writes_a_file_that_its_configuration_reproduces(
    sensitive, output, monkeypatch, tmp_path
):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)
    monkeypatch.setattr(turns, "_FAR_SLOWER", 1e9)
    monkeypatch.setattr(turns, "is_faster", lambda *_, **__: True)
    offered = tuning._FileSearch._lowerings
    monkeypatch.setattr(
        tuning._FileSearch,
        "_lowerings",
        lambda self: (each for each in offered(self) if each(()).method == "dynamic int8"),
    )
    config, again = tmp_path / "config", output.with_stem("again")
    result = gr.tune(sensitive, output, feeds={"x": X}, min_cosine=0.99, save_config=config)

    _, plain, lowered, chosen = result.candidates
    assert (plain.pipeline, lowered.outcome) == ("float32", "below_floor")
    assert result.pipeline == chosen.pipeline == "dynamic int8, 1 layer in float"
    assert chosen.size_bytes == output.stat().st_size < plain.size_bytes
    assert lowered.cosine < 0.99 < lowest_cosine(sensitive, output, UNSEEN)
    assert gr.convert(sensitive, again, config=config)
    assert np.array_equal(answers_of(again, X), answers_of(output, X))


def test_without_a_floor_tune_stays_in_float(sensitive, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)
    result = gr.tune(sensitive, tmp_path / "model.tflite", feeds={"x": X})
    assert [each.pipeline for each in result.candidates] == ["", "float32"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.tflite", {"quantize": "int4"}, "'int8' or 'float16'"),
        ("m.pb", {"quantize": "int8"}, "Only ONNX and TFLite"),
        ("m.tflite", {"quantize": "int8", "min_cosine": 0.9}, "There are no --feeds"),
        ("m.tflite", {"quantize": "int8", "min_top1": 0.9, "feeds": {"x": X[:63]}}, "at least 64"),
        (
            "m.tflite",
            {"quantize": "int8", "min_cosine": 0.9, "feeds": {"x": np.tile(X[:2], (50, 1))}},
            "2 distinct rows",
        ),
    ],
)
def test_bad_options(sensitive, tmp_path, name, options, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.convert(sensitive, tmp_path / name, **options)


def test_a_configuration_serves_only_its_own_command_and_target(sensitive, cli, tmp_path):
    (config := tmp_path / "config").write_text('passes: "" conversion { target: "onnx" }')
    for command, name, message in [("rewrite", "out", "convert"), ("convert", "m.tflite", "onnx")]:
        status, _, err = cli(command, sensitive, tmp_path / name, f"--config={config}")
        assert status == 2 and message in err

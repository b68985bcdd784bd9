import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.converters import UNCOMMON, run_in_onnx, run_in_tflite
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import (
    PYTHON_LOADERS,
    assert_same_results,
    assert_same_values,
    run_graph,
    run_saved_model,
)
from tests.support.tf1 import export_v1, switch_and_merge
from tests.support.verifying import worker  # noqa: F401

IMAGE = {"x": np.random.default_rng(0).normal(size=[2, 6, 6, 8]).astype(np.float32)}
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A Keras 3 export with grouped convolutions and GELU, and the same after `portable`."""
    keras = pytest.importorskip("keras", minversion="3")
    keras.utils.set_random_seed(0)
    x = y = keras.Input([6, 6, 8], name="x")
    for groups in (8, 2):
        options = {"activation": "gelu", "bias_initializer": "normal"}
        y = keras.layers.Conv2D(8, 3, groups=groups, **options)(y)
    source = tmp_path_factory.mktemp("grouped") / "export"
    keras.Model(x, y).export(str(source), verbose=False)
    return source, rewritten(source, "portable")[0]


def blockers(cli, folder, target):
    status, out, _ = cli("check", folder, f"--target={target}", "--json")
    obstacles = json.loads(out)["obstacles"]
    assert status == bool(obstacles)
    return obstacles


def test_the_result_is_one_plain_graph(grouped):
    source, result = grouped
    model = gr.load(result)
    assert not model.functions.reachable([model.graph])
    assert not nodes_of(model, "VarHandleOp", "Erfc")
    gr.run(model, "portable")  # This drops the derived object graph.
    assert not gr.run(model, "portable").changed
    calls = [("serving_default", IMAGE)]
    assert_same_results(source, result, calls, loaders=PYTHON_LOADERS, **CLOSE)


@pytest.mark.parametrize(("target", "run"), [("onnx", run_in_onnx), ("tflite", run_in_tflite)])
def test_the_result_converts_and_matches(grouped, cli, target, run):
    if target == "onnx":
        pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    source, result = grouped
    assert not blockers(cli, result, target)
    (expected,) = run_saved_model(source, [("serving_default", IMAGE)])
    assert_same_values(expected, run(result, IMAGE), **CLOSE)


def test_check_names_what_stops_tf2onnx(grouped, cli):
    pytest.importorskip("tf2onnx")
    found = blockers(cli, grouped[0], "onnx")
    assert {(o["op"], o["fix"]) for o in found} == {
        ("Erfc", "portable"),
        ("StatefulPartitionedCall", "portable"),
    }
    model = gr.load(grouped[0])
    for obstacle in found:
        assert model.functions[obstacle["function"]][obstacle["node"]].op == obstacle["op"]
        assert obstacle["path"].startswith("StatefulPartitionedCall")


@pytest.mark.parametrize("run", [run_in_onnx, run_in_tflite])
def test_both_converters_have_what_uncommon_ops_become(run, tmp_path):
    if run is run_in_onnx:
        pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")

    def function(x, y):
        return {op.lower(): use(x, y) for op, use in UNCOMMON.items()}

    source = export(tmp_path / "in", function, tf.TensorSpec([4, 1]), tf.TensorSpec([4]))
    row = np.array([-0.5, 1e-3, 0.3, 1.2], np.float32)
    inputs = {"x": row[:, None], "y": row}
    (expected,) = run_saved_model(source, [("serving_default", inputs)])
    assert_same_values(
        expected, run(rewritten(source, "portable")[0], inputs), rtol=1e-5, atol=1e-7
    )


def test_a_frozen_graph_comes_with_its_names(cli, tmp_path):
    def build(x):
        with tf.device("/cpu:0"):
            y = tf.math.expm1(x * tf.compat.v1.Variable([1.0, 2.0]))
        with tf.control_dependencies([tf.debugging.assert_positive(x)]):
            return {"serving_default": tf.identity(y, name="y")}

    with switch_and_merge():
        source = export_v1(tmp_path / "in", build)
    frozen = tmp_path / "frozen.pb"
    status, out, _ = cli(
        "rewrite", source, frozen, "--passes=portable", "--output_format=graph_def"
    )
    assert status == 0
    assert "Inputs of serving_default: x:0\nOutputs of serving_default: y:0\n" in out
    graph_def = tf.compat.v1.GraphDef.FromString(frozen.read_bytes())
    assert not any(node.device or node.op in ("Switch", "Assert") for node in graph_def.node)
    np.testing.assert_allclose(run_graph(graph_def, "y:0", {"x:0": [1, 1]}), np.expm1([2, 3]), 1e-6)
    calls = [("serving_default", {"x": [1, 1]})]
    result, _ = rewritten(source, "portable")
    assert_same_results(source, result, calls, loaders=PYTHON_LOADERS, **CLOSE)


def test_arithmetic_keeps_its_order():
    model = model_of(lambda: tf.negative(tf.math.log((1 - placeholder("x")) + 1e-9), name="y"))
    gr.run(model, "portable")
    result = run_graph(model.to_proto(), "y:0", {"x:0": 1}, grappler=False)
    assert result == pytest.approx(20.7233, abs=1e-4)


def test_weights_past_two_gib_are_refused_before_they_are_read():
    model = model_of(lambda: tf.negative(placeholder("x", shape=None), name="y"))
    huge = gr.Tensor.lazy(gr.DType.FLOAT32, [3, 2**28], lambda: pytest.fail("it was read"))
    model.graph["y"].set_input(0, model.graph.add_constant(huge).outputs[0])
    with pytest.raises(gr.ModelError, match=r"take 3\.0 GiB.*--passes=.*serve"):
        gr.run(model, "portable")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A grouped convolution, an embedding read in a loop, a table from an asset and a GPU node."""
    folder = tmp_path_factory.mktemp("everything")
    (folder / "words.txt").write_text("a\nb\nc\n")
    random, module = np.random.default_rng(1), tf.Module()
    module.filters, module.bias, module.embedding = (
        tf.Variable(random.normal(size=shape).astype(np.float32))
        for shape in ([3, 3, 2, 8], [8], [3, 4])
    )
    lines = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(lines, 0)
    convolve = tf.function(lambda x: tf.nn.conv2d(x, module.filters, 1, "SAME"), jit_compile=True)

    @tf.function(input_signature=[tf.TensorSpec([None, 6, 6, 8])], autograph=False)
    def image(x):
        y = tf.nn.bias_add(convolve(x), module.bias)
        with tf.device("/gpu:0"):
            return tf.tanh(y)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def text(words):
        ids = module.table.lookup(words)
        step = lambda i, total: (i + 1, total + tf.gather(module.embedding, ids[i]))  # noqa: E731
        return tf.while_loop(lambda i, _: i < tf.size(ids), step, (0, tf.zeros([4])))[1]

    tf.saved_model.save(module, str(folder / "export"), {"image": image, "text": text})
    return folder / "export"


@pytest.mark.parametrize("passes", ["portable", "clear_devices,strip_xla"])
def test_one_command_frees_a_model_from_xla_and_its_gpu(everything, cli, passes, tmp_path):
    result = tmp_path / "out"
    assert [o["fix"] for o in blockers(cli, everything, "cpu")] == ["clear_devices"]
    assert cli("rewrite", everything, result, f"--passes={passes}")[0] == 0
    data = (result / "saved_model.pb").read_bytes()
    assert b"_XlaMustCompile" not in data and b"device:GPU" not in data
    assert not blockers(cli, result, "cpu")
    calls = [("image", IMAGE), ("text", {"words": [b"c", b"b", b"c"]})]
    for loader in PYTHON_LOADERS:
        actual = run_saved_model(result, calls, loader, soft_placement=False)
        assert_same_values(run_saved_model(everything, calls, loader), actual, **CLOSE)

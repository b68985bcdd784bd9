import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.runtime import registry
from graphrewrite.runtime.worker.messages import Load, Loader, Run, TensorKey
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import LOADERS, run_graph, run_saved_model
from tests.support.versions import needs_keras_3

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.2, (48, 32)).astype("float32")
X = RNG.normal(0, 1, (6, 48)).astype("float32")
KERNELS = {"onednn": "_QuantizedMatMul", "xla": "XlaDotV2"}


@pytest.fixture(params=KERNELS)
def kernel(request):
    if KERNELS[request.param] not in registry.op_names():
        pytest.skip("this TensorFlow lacks the kernel")
    return request.param


def quantized(build, shape, options):
    before = graph_def(lambda: tf.identity(build(placeholder("x", shape=shape)), name="y"))
    model = gr.from_proto(before, outputs=["y"])
    return before, model, gr.run(model, f"quantize({options})")


def row_errors(expected, actual):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def test_each_row_keeps_its_digits_whatever_the_others_hold(kernel):
    _, model, _ = quantized(lambda x: x @ W, [None, 48], f"kernel='{kernel}'")
    x = X * np.float32([[1e-12], [1], [1e12], [0], [1], [1]])
    x[4, 0], x[5, 0] = np.nan, np.inf
    y = run_graph(model.to_proto(), "y:0", {"x:0": x})
    assert row_errors(np.float64(x[:3]) @ W, y[:3]).max() < 0.05
    assert not y[3].any() and not np.isfinite(y[4:]).any()
    assert run_graph(model.to_proto(), "y:0", {"x:0": x[:0]}).shape == (0, 32)


def test_a_host_without_vnni_gives_the_same_answers(tmp_path):
    """With AVX-512 its sums could saturate. A host that lacks that too takes the AVX2 kernel."""
    if KERNELS["onednn"] not in registry.op_names():
        pytest.skip("this TensorFlow lacks the kernel")
    _, model, _ = quantized(lambda x: x @ W, [None, 48], "kernel='onednn'")
    gr.save(model, path := tmp_path / "model.pb")
    x, y = TensorKey("x:0", "x"), TensorKey("y:0", "y")
    without_vnni = Worker({"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "TF_ENABLE_ONEDNN_OPTS": "0"})
    with contextlib.closing(without_vnni) as worker:
        worker.ask(Host.load, Load(loader=Loader.GRAPH_DEF, path=str(path)))
        (answer,) = worker.ask(Host.run, Run(signature=None, feeds={x: X}, fetches=(y,)))
    assert row_errors(run_graph(model.to_proto(), "y:0", {"x:0": X}), answer).max() < 1e-6


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.matmul(x, W.T, transpose_b=True),
        lambda x: tf.einsum("abc,cde->abde", x, W.reshape(48, 4, 8)),
        lambda x: tf.einsum("abcd,cde->abe", tf.reshape(x, [-1, 3, 6, 8]), W.reshape(6, 8, 32)),
    ],
)
def test_other_spellings_of_a_product(build):
    before, model, _ = quantized(build, [None, None, 48], "kernel='xla'")
    assert not nodes_of(model, *gr.ops.CONTRACTIONS)
    feeds = {"x:0": X.reshape(2, 3, 48)}
    expected, actual = (run_graph(g, "y:0", feeds) for g in (before, model.to_proto()))
    assert actual.shape == expected.shape
    assert row_errors(expected.ravel(), actual.ravel()) < 0.02


def test_features_of_very_different_sizes_all_count():
    sizes = np.logspace(-3, 3, 48, dtype="float32")
    _, model, _ = quantized(lambda x: x @ (W / sizes[:, None]), [None, 48], "kernel='xla'")
    assert nodes_of(model, "XlaDotV2")
    assert row_errors(X @ W, run_graph(model.to_proto(), "y:0", {"x:0": X * sizes})).max() < 0.05


def test_a_served_keras_model_in_every_loader(tmp_path, kernel):
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    network = tf_keras.Sequential(
        [layers.Input((3, 48)), layers.Dense(512, "relu"), layers.SimpleRNN(32), layers.Dense(2)]
    )
    spec = tf.TensorSpec([None, 3, 48], name="x")
    source = export(tmp_path / "in", lambda x: network(x), spec, network=network)
    served, _ = rewritten(source, "serve(device='CPU')", "served")
    result, report = rewritten(served, f"quantize(kernel='{kernel}')")

    calls = [("serving_default", {"x": X.reshape(2, 3, 48)})]
    for loader in LOADERS:
        (answer,) = run_saved_model(result, calls, loader)
        np.testing.assert_allclose(answer["output_0"], network(calls[0][1]["x"]), atol=0.06)
    assert list(reasons(report).values()) == ["its weights are below min_bytes"]
    sizes = [sum(f.stat().st_size for f in (p / "variables").iterdir()) for p in (served, result)]
    assert sizes[1] < 0.3 * sizes[0]
    assert not gr.run(gr.load(result), f"quantize(kernel='{kernel}')").changed
    needs = [each.message for each in gr.check(result, target="cpu").obstacles]
    assert needs and all({"onednn": "VNNI", "xla": "--xla_cpu"}[kernel] in each for each in needs)


@needs_keras_3
def test_float_weights_go_although_two_signatures_share_their_function(tmp_path):
    network = tf.keras.Sequential([tf.keras.Input([256]), tf.keras.layers.Dense(256)])
    network.export(str(source := tmp_path / "in"), verbose=False)
    for path in (source, rewritten(source, "serve", "served")[0]):
        model = gr.load(path)
        gr.run(model, "quantize(kernel='xla')")
        assert [variable.dtype for variable in model.variables.values()] == [gr.DType.INT8]


def test_products_with_one_weight_share_it():
    w = W[:32]
    before = graph_def(lambda: tf.identity(placeholder("x", shape=[None, 32]) @ w @ w, "y"))
    model = assert_pass_contract(before, "quantize(kernel='xla')", outputs=["y"], verify=False)
    assert sum(node.outputs[0].dtype is gr.DType.INT8 for node in model.graph.find("Const")) == 1


def test_a_tensor_name_keeps_that_layer_alone():
    def build(x):
        return tf.matmul(tf.matmul(x, W, name="MatMul"), W.T, name="MatMul_1")

    _, model, report = quantized(build, [None, 48], "kernel='xla', keep=['MatMul:0']")
    assert [node.name for node in nodes_of(model, "MatMul")] == ["MatMul"]
    assert list(report.passes[0].errors) == ["MatMul_1"]


def test_a_model_without_such_a_layer_keeps_its_variables(tmp_path):
    w = tf.Variable(W)
    source = export(tmp_path / "in", lambda x: x * w, tf.TensorSpec([48, 32]), w=w)
    assert not gr.run(gr.load(source), "quantize(kernel='xla')").changed


def test_bfloat16_is_a_need_of_the_host():
    model = gr.from_proto(graph_def(lambda: placeholder("x", shape=[None, 48]) @ W))
    gr.run(model, "convert_precision(to='bfloat16')")
    (need,) = gr.check(model, target="cpu").obstacles
    assert (need.severity, need.fix) == ("warning", "convert_precision(to='float32')")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "kernel"),
        ("kernel='xla', min_bytes=-1", "at least 0"),
        ("kernel='xla', keep=['nothing']", "neither an op nor"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gr.Error, match=message):
        quantized(lambda x: x @ W, [None, 48], options)

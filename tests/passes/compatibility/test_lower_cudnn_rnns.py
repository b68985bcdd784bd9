import itertools

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.converters import traced_for_gpu
from tests.support.graphs import graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
STEPS, BATCH, FEATURES, UNITS = 5, 3, 2, 4
raw = tf.raw_ops


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def cudnn_step(mode, x, h, c, w, r, bw, br):
    """The equations of cuDNN's manual, for one example. Each weight has one entry per gate."""
    p, q = w @ x + bw, r @ h + br
    if mode == "lstm":
        c = sigmoid(p[1] + q[1]) * c + sigmoid(p[0] + q[0]) * np.tanh(p[2] + q[2])
        return sigmoid(p[3] + q[3]) * np.tanh(c), c
    if mode == "gru":
        z = sigmoid(p[1] + q[1])
        return (1 - z) * np.tanh(p[2] + sigmoid(p[0] + q[0]) * q[2]) + z * h, c
    return (np.tanh(p[0] + q[0]) if mode == "rnn_tanh" else np.maximum(p[0] + q[0], 0)), c


def cudnn(mode, x, h, c, cells, directions, lengths):
    h, c = h.copy(), c.copy()
    for first in range(0, len(cells), directions):
        y = np.zeros([STEPS, BATCH, directions, UNITS], np.float32)
        for back, row in itertools.product(range(directions), range(BATCH)):
            at = first + back, row
            for t in range(lengths[row])[:: -1 if back else 1]:
                h[at], c[at] = cudnn_step(mode, x[t, row], h[at], c[at], *cells[first + back])
                y[t, row, back] = h[at]
        x = y.reshape(STEPS, BATCH, -1)
    return [x, h, c]


@pytest.mark.parametrize(
    ("op", "mode", "layers", "directions"),
    [
        ("CudnnRNNV3", "lstm", 2, 2),
        ("CudnnRNNV3", "gru", 2, 2),
        ("CudnnRNNV2", "rnn_relu", 1, 2),
        ("CudnnRNN", "rnn_tanh", 2, 1),
    ],
)
def test_it_computes_cudnns_equations(op, mode, layers, directions):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(0, 0.6, shape).astype(np.float32)

    gates = {"lstm": 4, "gru": 3}.get(mode, 1)
    widths = [FEATURES] * directions + [UNITS * directions] * directions * (layers - 1)
    cells = [
        [normal(gates, UNITS, *shape) for shape in ([width], [UNITS], [], [])] for width in widths
    ]
    matrices = [matrix for cell in cells for part in cell[:2] for matrix in part]
    biases = [bias for cell in cells for part in cell[2:] for bias in part]
    x, (h, c) = normal(STEPS, BATCH, FEATURES), normal(2, len(cells), BATCH, UNITS)
    lengths = [5, 1, 3] if op == "CudnnRNNV3" else [STEPS] * BATCH
    kind = {"rnn_mode": mode, "direction": ["unidirectional", "bidirectional"][directions - 1]}
    sizes = {"num_layers": layers, "num_units": UNITS, "input_size": FEATURES}
    count = 3 if mode == "lstm" else 2

    def build():
        params = raw.CudnnRNNCanonicalToParams(weights=matrices, biases=biases, **sizes, **kind)
        extra = {"sequence_lengths": lengths} if op == "CudnnRNNV3" else {}
        fed = placeholder("x", shape=[None, None, FEATURES])
        results = getattr(raw, op)(input=fed, input_h=h, input_c=c, params=params, **extra, **kind)
        unpacked = raw.CudnnRNNParamsToCanonical(
            params=params, num_params=len(matrices), **sizes, **kind
        )
        size = raw.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, **sizes, **kind)
        tf.identity_n([*results[:count], unpacked.weights[-1], unpacked.biases[1], size], name="y")

    outputs = [f"y:{index}" for index in range(count + 3)]
    model = assert_pass_contract(
        graph_def(build), "lower_cudnn_rnns", outputs=outputs, verify=False
    )
    size = np.array([sum(each.size for each in matrices + biases)], np.int32)
    expected = [*cudnn(mode, x, h, c, cells, directions, lengths)[:count], matrices[-1], biases[1]]
    assert_same_values([*expected, size], run_graph(model.to_proto(), outputs, {"x:0": x}), **CLOSE)


@pytest.fixture(scope="module")
def from_a_gpu_host(tmp_path_factory):
    keras = pytest.importorskip("keras", minversion="3")
    layers = keras.layers
    tokens = keras.Input([6], dtype="int32", name="x")
    x = layers.Embedding(9, 3)(tokens)
    x = layers.Bidirectional(layers.GRU(4, return_sequences=True))(x)
    model = keras.Model(tokens, layers.LSTM(3)(x, mask=tokens > 0))
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.6, weight.shape) for weight in model.weights])
    path = tmp_path_factory.mktemp("gpu") / "export"
    with traced_for_gpu():
        model.export(str(path), verbose=False)
    assert nodes_of(gr.load(path), "CudnnRNNV3")
    return model, path


@pytest.mark.parametrize("passes", ["lower_cudnn_rnns", "portable", "serve(device='CPU')"])
def test_a_keras_export_from_a_gpu_host_runs_on_cpu(from_a_gpu_host, passes):
    model, path = from_a_gpu_host
    tokens = np.array([[1, 2, 3, 4, 5, 6], [7, 8, 0, 0, 0, 0]], np.int32)
    result, _ = rewritten(path, passes, name=passes[:5])
    for loader in LOADERS:
        (actual,) = run_saved_model(result, [("serving_default", {"x": tokens})], loader)
        np.testing.assert_allclose(actual["output_0"], model(tokens), **CLOSE)


@pytest.mark.parametrize(
    ("attrs", "fetched", "reason"),
    [
        ({}, "rnn:3", "its gradient is taken"),
        ({"dropout": 0.5}, "rnn:0", "dropout between its layers"),
        ({"input_mode": "skip_input"}, "rnn:0", "no input matrix"),
        ({"rnn_mode": "gru"}, "rnn:0", "cuDNN's layout has 72 parameters"),
    ],
)
def test_what_it_cannot_lower_stays_with_the_reason(attrs, fetched, reason):
    def build():
        x, h, params = (
            placeholder(n, shape=s) for n, s in zip("xhp", [[2, 1, 2]] * 2 + [[96]], strict=True)
        )
        raw.CudnnRNN(input=x, input_h=h, input_c=h, params=params, name="rnn", **attrs)
        tf.identity(tf.compat.v1.get_default_graph().get_tensor_by_name(fetched), name="y")

    report = gr.run(gr.from_proto(graph_def(build), outputs="y"), "lower_cudnn_rnns")
    assert not report.changed and reason in reasons(report)["rnn"]


@pytest.mark.parametrize("op", ["CudnnRNN", "CudnnRNNV3"])
def test_an_op_that_is_the_output_takes_more_steps_than_a_declared_batch_of_one(op):
    random = np.random.default_rng(0)
    cell = [random.normal(size=(1, UNITS, *shape)) for shape in ([FEATURES], [UNITS], [], [])]
    x = random.normal(size=(STEPS, BATCH, FEATURES)).astype(np.float32)
    h = np.zeros([1, BATCH, UNITS], np.float32)
    lengths = [1 if op == "CudnnRNNV3" else STEPS] * BATCH

    def build():
        params = np.concatenate([each.ravel() for each in cell]).astype(np.float32)
        extra = {"sequence_lengths": lengths} if op == "CudnnRNNV3" else {}
        fed = placeholder("x", shape=[1, BATCH, FEATURES])
        state = {"input_h": h, "input_c": h}
        getattr(raw, op)(input=fed, params=params, rnn_mode="rnn_tanh", name="y", **state, **extra)

    gr.run(model := gr.from_proto(graph_def(build), outputs=["y"]), "lower_cudnn_rnns")
    model.graph["x"].attrs["shape"] = gr.Shape()  # Python checks it, and TF Serving does not.

    expected = cudnn("rnn_tanh", x, h, h, [cell], 1, lengths)[0]
    assert_same_values(expected, run_graph(model.to_proto(), "y:0", {"x:0": x}), **CLOSE)

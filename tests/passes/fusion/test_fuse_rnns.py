import random as python_random

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.sequence_models import (
    FEATURES,
    export,
    keras_version,
    ops,
    reasons,
    rewritten,
    sequences,
)
from tests.support.verifying import worker  # noqa: F401

ON_CPU = "serve(device='CPU')"
UNITS = 4


def random_layer(keras, choice, kind):
    """A recurrent layer, and whether BlockLSTMV2 computes it."""

    def sometimes(share=0.3):
        return choice.random() < share

    options = {
        "return_sequences": sometimes(0.5),
        "return_state": sometimes(),
        "go_backwards": sometimes(),
        "use_bias": not sometimes(),
        "zero_output_for_mask": sometimes(),
        "dropout": choice.choice([0, 0, 0.2]),
        "recurrent_dropout": choice.choice([0, 0, 0.2]),
    }
    if is_unusual := sometimes(0.25):
        options["activation"] = choice.choice(["relu", "softsign", None])
        if kind != "SimpleRNN":
            options["recurrent_activation"] = choice.choice(["sigmoid", "hard_sigmoid"])
    if kind != "SimpleRNN":
        options["implementation"] = choice.choice([1, 2])
    if kind == "GRU":
        options["reset_after"] = sometimes(0.5)
    return getattr(keras.layers, kind)(UNITS, **options), kind == "LSTM" and not is_unusual


@pytest.mark.parametrize("seed", range(10))
def test_layers_with_random_options(seed, tmp_path):
    choice, random = python_random.Random(seed), np.random.default_rng(seed)
    keras = keras_version(2 + seed % 2)
    kind = ["LSTM", "GRU", "LSTM", "GRU", "LSTM", "SimpleRNN"][(seed + 1) // 2 % 6]
    length = choice.choice([None, None, 1, 12, 13])
    layer, is_standard = random_layer(keras, choice, kind)
    state_count = 2 if kind == "LSTM" else 1
    if choice.random() < 0.3 and not layer.go_backwards:
        layer, state_count = keras.layers.Bidirectional(layer), 2 * state_count
    names = [f"state_{i}" for i in range(state_count)] if choice.random() < 0.4 else []
    x = keras.Input((length, FEATURES), name="x")
    states = [keras.Input((UNITS,), name=name) for name in names]
    masked = keras.layers.Masking()(x) if choice.random() < 0.6 else x
    outputs = layer(masked, initial_state=states or None)
    source = export(keras, [x, *states] if states else x, outputs, tmp_path / "model", seed)

    def feed(batch, steps):
        initial = {name: random.normal(size=(batch, UNITS)) for name in names}
        return {"x": sequences(random, batch, length or steps), **initial}

    feeds = [feed(3, 17), feed(1, 1), feed(2, 5), feed(0, 3)]
    passes = "serve" if seed % 6 == 3 else ON_CPU
    model, report = rewritten(source, passes, feeds, loaders=[LOADERS[seed % 3]])

    assert "TensorListGetItem" not in ops(model), reasons(report, "fuse_rnns")
    is_fused = is_standard and passes == ON_CPU
    assert ("BlockLSTMV2" in ops(model)) == is_fused, reasons(report, "fuse_rnns")
    if length is None:
        empty = [("serving_default", feed(2, 0))]
        assert_same_values(*(outcome(p, empty) for p in (source, tmp_path / "model.out")))


def outcome(folder, calls):
    try:
        return run_saved_model(folder, calls)
    except tf.errors.InvalidArgumentError:
        return b"it fails"


@pytest.mark.parametrize("version", [2, 3])
def test_a_masked_stack_in_every_loader(version, tmp_path):
    keras = keras_version(version)
    layers = keras.layers
    x = keras.Input((None, FEATURES), name="x")
    y = layers.LSTM(UNITS, return_sequences=True)(layers.Masking()(x))
    source = export(keras, x, layers.GRU(UNITS)(y), tmp_path / "model")

    model, _ = rewritten(source, ON_CPU, [{"x": sequences(np.random.default_rng(0), 4, 23)}])

    assert "BlockLSTMV2" in ops(model)
    executors = {node.attrs.get("executor_type") for node in model.graph}
    assert "SINGLE_THREADED_EXECUTOR" in executors
    portable = gr.load(source)
    gr.run(portable, "portable")
    assert "BlockLSTMV2" not in ops(portable)


def scan_graph(step, *, width=UNITS, condition=lambda i, n: i < n, device=None, dtype="float32"):
    """A loop written by hand. `step(x, h, c, weights)` returns the new h and c."""
    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph, tf.device(device):
        x = tf.compat.v1.placeholder(dtype, [None, None, FEATURES], name="x")
        h, c = (tf.compat.v1.placeholder(dtype, [None, width], name=name) for name in "hc")
        weights = tf.constant(random.normal(0, 0.3, (FEATURES + width, 4 * width)), dtype)
        n = tf.shape(x)[0]
        xs = tf.TensorArray(dtype, n).unstack(x)
        _, h, c = tf.while_loop(
            lambda i, *_: condition(i, n),
            lambda i, h, c: (i + 1, *step(xs.read(i), h, c, weights)),
            (0, h, c),
        )
        tf.concat([h, c], 1, name="y")
    return graph.as_graph_def()


def tf1_cell(x, h, c, weights, clip=lambda c: c):
    """One product for input and state, the gates in another order, and a forget bias."""
    i, g, f, o = tf.split(tf.concat([x, h], 1) @ weights, 4, 1)
    c = clip(c * tf.sigmoid(f + 1.0) + tf.tanh(g) * tf.sigmoid(i))
    return tf.tanh(c) * tf.sigmoid(o), c


def fused(graph_def, feeds, passes="fuse_rnns(device='CPU')"):
    model = gr.from_proto(graph_def, outputs=["y"])
    report = gr.run(model, passes)
    for feed in feeds:
        expected, actual = (run_graph(g, "y:0", feed) for g in (graph_def, model.to_proto()))
        assert_same_values(expected, actual, rtol=1e-4, atol=1e-5)
    return model, reasons(report, "fuse_rnns")


def scan_feed(steps=9, batch=2, state_batch=2, width=UNITS, c=1.0):
    random = np.random.default_rng(1)
    h = random.normal(size=(state_batch, width))
    return {"x:0": random.normal(size=(steps, batch, FEATURES)), "h:0": h, "c:0": c * h}


@pytest.mark.parametrize("passes", ["fuse_rnns(device='CPU')", "fuse_rnns"])
def test_a_handwritten_cell_keeps_its_edge_cases(passes):
    feeds = [scan_feed(steps=0), scan_feed(c=100.0)]  # BlockLSTM clips at 3 by default.
    model, _ = fused(scan_graph(tf1_cell), feeds, passes)

    assert ("BlockLSTMV2" in ops(model)) == ("CPU" in passes)
    assert "TensorListGetItem" not in ops(model)


def test_a_large_batch_runs_in_blocks_of_rows():
    sizes = [(3, 16), (3, 17), (3, 48), (0, 40), (3, 0)]
    feeds = [scan_feed(steps, batch, batch, width=80) for steps, batch in sizes]
    model, _ = fused(scan_graph(tf1_cell, width=80), feeds)

    assert "TensorListConcatV2" in ops(model)
    gr.run(model, "portable")
    assert ops(model).count("BlockLSTMV2") == 1


@pytest.mark.parametrize(("version", "batch"), [(2, None), (3, None), (2, 40)])
def test_a_wide_layer_takes_all_threads_for_a_large_batch(version, batch, tmp_path):
    keras, random = keras_version(version), np.random.default_rng(0)
    x = keras.Input((None, FEATURES), batch_size=batch, name="x")
    layer = keras.layers.GRU(100, return_sequences=True, return_state=True)
    source = export(keras, x, layer(keras.layers.Masking()(x)), tmp_path / "model")
    feeds = [{"x": sequences(random, batch or rows, 4)} for rows in (1, 34, 35, 0)]

    model, _ = rewritten(source, ON_CPU, feeds)

    nodes = [
        node for graph in model.graphs for node in graph if "_graphrewrite_rebuilt" in node.attrs
    ]
    assert any(gr.ops.LOWERED in node.attrs for node in nodes)
    assert any(node.attrs.get("executor_type") for node in nodes) == (batch is None)
    assert not gr.run(model, ON_CPU).changed


def test_a_batch_of_one_is_broadcast():
    def cell(x, h, c, w):
        i, f, g, o = tf.split(x @ w[:FEATURES] + h @ w[FEATURES:], 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c

    model, _ = fused(scan_graph(cell), [scan_feed(state_batch=1), scan_feed(batch=1)])

    assert "BlockLSTMV2" in ops(model)


def test_a_loop_that_stops_before_the_sequence_ends():
    graph_def = scan_graph(tf1_cell, condition=lambda i, n: tf.logical_and(i < n, i < 4))

    assert "BlockLSTMV2" in ops(fused(graph_def, [scan_feed(9), scan_feed(2)])[0])


def test_loops_that_share_a_body_keep_their_own_weights():
    @tf.function(autograph=False)
    def layer(x, h, weights):
        n = tf.shape(x)[0]
        xs = tf.TensorArray(tf.float32, n).unstack(x)
        body = lambda i, *state: (i + 1, *tf1_cell(xs.read(i), *state, weights))  # noqa: E731
        return tf.while_loop(lambda i, *_: i < n, body, (0, h, h))[1]

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, None, FEATURES], name="x")
        h = tf.compat.v1.placeholder(tf.float32, [None, UNITS], name="h")
        weights = np.random.default_rng(0).normal(size=(2, FEATURES + UNITS, 4 * UNITS))
        tf.concat([layer(x, h, tf.constant(w, tf.float32)) for w in weights], 1, name="y")
    feed = {name: value for name, value in scan_feed().items() if name != "c:0"}

    model, _ = fused(graph.as_graph_def(), [feed], "inline_functions,fuse_rnns(device='CPU')")

    assert ops(model).count("BlockLSTMV2") == 2 * 2  # Each for a small and for a large batch.


def test_contract():
    assert_pass_contract(scan_graph(tf1_cell), "fuse_rnns", outputs=["y"], feeds=[scan_feed()])


def clipped(*operands):
    return tf1_cell(*operands, clip=lambda c: tf.clip_by_value(c, -0.5, 0.5))


def printing(x, *rest):
    with tf.control_dependencies([tf.print("", end="")]):
        return tf1_cell(tf.identity(x), *rest)


@pytest.mark.parametrize(
    ("step", "options", "reason", "is_rebuilt"),
    [
        (clipped, {}, "not one LSTM cell", True),
        (tf1_cell, {"dtype": "float64"}, "does not take float64", True),
        (tf1_cell, {"width": 256}, "a loop is faster", True),
        (tf1_cell, {"condition": lambda i, n: i * 2 < n}, "more than a counter", False),
        (printing, {}, "effects", False),
        (lambda x, h, c, w: tf1_cell(tf.abs(x), h, c, w), {}, "not one LSTM cell", True),
        (lambda x, h, c, w: tf1_cell(x, h, c, w * x[0, 0]), {}, "multiplies nothing", False),
    ],
)
def test_near_misses_get_a_reason(step, options, reason, is_rebuilt):
    feed = scan_feed(steps=3, width=options.get("width", UNITS))
    model, found = fused(scan_graph(step, **options), [feed])

    assert any(reason in text for text in found), found
    assert "BlockLSTMV2" not in ops(model)
    assert ("TensorListGetItem" not in ops(model)) == is_rebuilt


@pytest.mark.parametrize("device", [None, "/device:CPU:1"])
def test_grappler_can_fuse_the_product_of_a_rebuilt_loop_with_its_bias(device):
    model, _ = fused(scan_graph(clipped, device=device), [scan_feed()])

    sums = [node for function in model.functions.values() for node in function.find("BiasAdd")]
    assert {(node.inputs[0].node.op, node.device) for node in sums} == {("MatMul", "/device:CPU:0")}


def test_a_loop_on_another_device_gets_no_cpu_form():
    model, _ = fused(scan_graph(tf1_cell, device="/device:GPU:0"), [scan_feed()])

    assert not {"BlockLSTMV2", "PartitionedCall", "TensorListGetItem"} & set(ops(model))

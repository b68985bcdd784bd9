"""The recurrent layers of TF1 and old Keras, in TF1 loops and unrolled."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from tf_keras.src.layers.rnn import legacy_cells as cells

import graphrewrite as gr
from tests.support.loaders import LOADERS, assert_same_values, run_graph
from tests.support.sequence_models import FEATURES, keras_version, ops, reasons, rewritten
from tests.support.sequence_models import export as export_keras
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1
ON_CPU = "serve(device='CPU')"
STEPS, UNITS = 6, 4
RANDOM = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|is not officially supported)")

CELLS = {  # With the number of BlockLSTMV2 nodes for each.
    "basic": (lambda: cells.BasicLSTMCell(UNITS), 1),
    "peepholes": (lambda: cells.LSTMCell(UNITS, use_peepholes=True), 1),
    "projection": (lambda: cells.LSTMCell(UNITS, use_peepholes=True, num_proj=3), 0),
    "gru": (lambda: cells.GRUCell(UNITS), 0),
    "plain": (lambda: cells.BasicRNNCell(UNITS), 0),
    "stack": (lambda: cells.MultiRNNCell([cells.LSTMCell(n) for n in (UNITS, 3)]), 2),
}


def export(folder, build, length=None):
    """A TF1 SavedModel of the tensors that `build(x, lengths)` returns."""
    with tf.Graph().as_default(), switch_and_merge(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, length, FEATURES])
        lengths = v1.placeholder(tf.int32, [None])
        outputs = {f"y{i}": y for i, y in enumerate(tf.nest.flatten(build(x, lengths)))}
        for variable in v1.global_variables():
            variable.load(RANDOM.normal(0, 0.4, variable.shape), session)
        v1.saved_model.simple_save(session, str(folder), {"x": x, "lengths": lengths}, outputs)
    return folder


def feed(steps, *lengths):
    return {"x": RANDOM.normal(size=(len(lengths), steps, FEATURES)), "lengths": list(lengths)}


def initial_state(cell, x):
    return tf.nest.map_structure(lambda size: tf.tanh(x[:, 0, :size]), cell.state_size)


def assert_fused(source, feeds, kernels, number):
    model, report = rewritten(source, ON_CPU, feeds, loaders=[LOADERS[number % 3]])
    found = collections.Counter(ops(model))
    why = reasons(report, "fuse_rnns") | reasons(report, "raise_tf1_loops")
    assert not found["Enter"] + found["TensorListGetItem"], why
    assert found["BlockLSTMV2"] == 2 * kernels, why  # For a small and for a large batch.
    assert kernels or found["PartitionedCall"], why
    assert not [step.name for step in gr.run(model, ON_CPU).passes if step.changed]
    return found


@pytest.mark.parametrize(("number", "name"), [*enumerate(CELLS)])
def test_dynamic_rnn_with_lengths(number, name, tmp_path):
    make, kernels = CELLS[name]

    def build(x, lengths):
        cell = make()
        return v1.nn.dynamic_rnn(cell, x, lengths, initial_state(cell, x))

    feeds = [feed(13, 13, 0, 5), feed(7, 2, 3), feed(1, 1), feed(3, 0), feed(2, 9, -1), feed(3)]
    found = assert_fused(export(tmp_path / "model", build), feeds, kernels, number)
    assert bool(found["GRUBlockCell"]) == (name == "gru")


def test_bidirectional_dynamic_rnn(tmp_path):
    def build(x, lengths):
        pair = cells.LSTMCell(UNITS), cells.LSTMCell(UNITS)
        return v1.nn.bidirectional_dynamic_rnn(*pair, x, lengths, dtype=tf.float32)

    assert_fused(export(tmp_path / "model", build), [feed(5, 5, 2, 0), feed(2)], 2, 1)


@pytest.mark.parametrize(("number", "name"), [*enumerate(sorted(CELLS.keys() - {"plain"}))])
def test_static_rnn(number, name, tmp_path):
    make, kernels = CELLS[name]

    def build(x, _):
        outputs, state = v1.nn.static_rnn(make(), tf.unstack(x, axis=1), dtype=tf.float32)
        return tf.stack(outputs, 1), outputs[2], state

    feeds = [feed(STEPS, 1, 1, 1), feed(STEPS)]
    assert_fused(export(tmp_path / "model", build, STEPS), feeds, kernels, number + 1)


def weights(*shape):
    return tf.constant(RANDOM.normal(0, 0.4, shape), tf.float32)


@pytest.mark.parametrize("projects_first", [False, True])
def test_old_keras(projects_first, tmp_path):
    """A product for each gate, hard sigmoids, and dropout if an input says so."""

    def build(x, lengths):
        def mask(like):
            ones = tf.ones_like(like)
            return tf.cond(tf.equal(tf.size(lengths), 2), lambda: 2 * ones * like, lambda: ones)

        h = x[:, 0, :UNITS]
        masks = [(mask(x[:, 0]), mask(h)) for _ in range(4)]
        kernels = [(weights(FEATURES, UNITS), weights(UNITS, UNITS)) for _ in range(4)]
        if projects_first:
            x = tf.concat([tf.tensordot(x, w, 1) for w, _ in kernels], 2)

        def step(states, item):
            def gate(k):
                (w, u), (for_x, for_h) = kernels[k], masks[k]
                own = item[:, k * UNITS : (k + 1) * UNITS] if projects_first else item * for_x @ w
                return own + states[0] * for_h @ u

            i, f, o = (tf.clip_by_value(0.2 * gate(k) + 0.5, 0, 1) for k in range(3))
            c = f * states[1] + i * tf.tanh(gate(3))
            return o * tf.tanh(c), c

        return tf.scan(step, tf.transpose(x, [1, 0, 2]), (h, h))

    feeds = [feed(7, 0, 0), feed(3, 0, 0, 0), feed(1, 0)]
    assert_fused(export(tmp_path / "model", build), feeds, 0, projects_first)


def served(build, feeds, passes=ON_CPU):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, STEPS, FEATURES], name="x")
        outputs = [y.name for y in tf.nest.flatten(build(x))]
    model = gr.from_proto(graph.as_graph_def(), outputs=outputs)
    report = gr.run(model, passes)
    expected, actual = (
        run_graph(g, outputs, feeds) for g in (graph.as_graph_def(), model.to_proto())
    )
    assert_same_values(expected, actual, rtol=1e-4, atol=1e-5)
    return model, reasons(report, "fuse_rnns")


X = {"x:0": RANDOM.normal(size=(STEPS, STEPS, FEATURES))}


@pytest.mark.parametrize(
    ("read", "is_sequence"),
    [
        (lambda x, t: x[:, t], True),
        (lambda x, t: x[t], True),
        (lambda x, t: x[:, :, t], True),
        (lambda x, t: tf.gather(x, t, axis=-2), True),
        (lambda x, t: x[::-1, t], False),
        (lambda x, t: x[:, t, ::-1], False),
        (lambda x, t: x[..., t], False),
        (lambda x, t: x[:, t // 2], False),
    ],
)
def test_a_loop_that_indexes_its_input(read, is_sequence):
    def build(x):
        w, u = weights(FEATURES, UNITS), weights(UNITS, UNITS)
        return tf.while_loop(
            lambda t, _: t < tf.shape(x)[1],
            lambda t, h: (t + 1, tf.tanh(read(x, t) @ w + h @ u)),
            (0, x[:, 0, :UNITS]),
        )[1]

    model, found = served(build, X)

    assert ("PartitionedCall" in ops(model)) == is_sequence, found
    assert is_sequence or found


def unrolled(change=lambda t, h, states: h, inputs=lambda x: tf.unstack(x, axis=1), kept=(-1,)):
    def build(x):
        w, states = weights(FEATURES + UNITS, 2 * UNITS), [x[:, 0, :UNITS]]
        for t, item in enumerate(inputs(x)):
            z, n = tf.split(tf.concat([item, states[-1]], 1) @ w, 2, 1)
            z = tf.sigmoid(z)
            states.append(change(t, z * states[-1] + (1 - z) * tf.tanh(n), states))
        return [states[t] for t in kept]

    return build


def test_a_step_that_differs_stays_outside_the_loop():
    model, _ = served(unrolled(lambda t, h, _: h * (2.0 if t == 0 else 0.5), kept=(1, 3, -1)), X)

    assert "PartitionedCall" in ops(model)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (unrolled(lambda t, h, _: tf.sin(h) if t % 2 else h), "not alike"),
        (unrolled(lambda t, h, states: h + states[max(t - 1, 0)]), "depends on an earlier step"),
        (unrolled(inputs=lambda x: [x[:, 0]] * STEPS), "read no sequence"),
    ],
)
def test_steps_that_are_no_scan_get_a_reason(build, reason):
    model, found = served(build, X)

    assert "PartitionedCall" not in ops(model)
    assert any(reason in text for text in found), found


def test_an_early_result_still_needs_only_the_early_inputs():
    def inputs(_):
        return [v1.placeholder(tf.float32, [2, FEATURES], f"x{t}") for t in range(STEPS)]

    feeds = {f"x{t}:0": np.ones((2, FEATURES)) for t in range(STEPS)} | {"x:0": X["x:0"][:2]}
    _, found = served(unrolled(inputs=inputs, kept=(3, -1)), feeds)

    assert any("needs fewer inputs" in text for text in found), found


def test_a_plain_rnn_stays_unrolled():
    def build(x):
        w, u, h = weights(FEATURES, UNITS), weights(UNITS, UNITS), x[:, 0, :UNITS]
        for item in tf.unstack(x, axis=1):
            h = tf.tanh(item @ w + h @ u)
        return h

    assert "its steps have too few kernels to gain" in served(build, X)[1]


@pytest.mark.parametrize(("version", "kind"), [(2, "LSTM"), (3, "GRU")])
def test_keras_unrolled(version, kind, tmp_path):
    keras = keras_version(version)
    x = keras.Input((STEPS, FEATURES), name="x")
    layer = getattr(keras.layers, kind)(UNITS, unroll=True, return_sequences=True)
    source = export_keras(keras, x, keras.layers.Bidirectional(layer)(x), tmp_path / "model")

    kernels = 2 * len(gr.load(source).signatures) if kind == "LSTM" else 0
    assert_fused(source, [{"x": X["x:0"]}], kernels, version)


def test_only_a_cpu_gets_the_loop():
    model, found = served(unrolled(), X, "serve")

    assert not model.functions
    assert found == {"an unrolled layer is rolled up only for device='CPU'"}

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.serving import write_warmup
from tests.support.verifying import worker  # noqa: F401
from tests.support.versions import needs_keras_3

v1 = tf.compat.v1
DEFAULT = "serving_default"
START = np.float32([[1, 2], [3, 4], [5, 6]])
X = tf.TensorSpec([3, 2], name="x")
STEPS = [(DEFAULT, {"x": START * scale}) for scale in (0.5, -1, 2)]


def initial_state(folder):
    with np.load(folder / "assets.extra" / "initial_state.npz") as stored:
        return dict(stored)


def assert_streams_alike(source, calls, passes="expose_state", loaders=LOADERS):
    """A client that holds the state gets the original's answers, whatever else was called."""
    result, _ = rewritten(source, passes)
    expected = run_saved_model(source, calls)
    model, state, requests = gr.load(result), initial_state(result), []
    with v1.Session(graph=tf.Graph()) as session:
        signatures = v1.saved_model.loader.load(session, ["serve"], str(result)).signature_def
        for key, inputs in calls:
            ports = signatures[key]
            request = inputs | {name: state[name] for name in state if name in ports.inputs}
            fetches = {name: info.name for name, info in ports.outputs.items()}
            answer = session.run(fetches, {ports.inputs[k].name: v for k, v in request.items()})
            state |= {name: answer[f"new_{name}"] for name in state if f"new_{name}" in answer}
            requests.append((key, request))
    for loader in loaders:
        answers = run_saved_model(result, requests[::-1], loader)[::-1]
        own = [{k: v for k, v in each.items() if not k.startswith("new_")} for each in answers]
        assert_same_values(expected, own, rtol=1e-5, atol=1e-6, where=loader)
    return model


@contextlib.contextmanager
def tf1_export(folder, **saving):
    """Yields a dict for the signatures, each `(inputs, outputs)`."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            yield (ends := {})
            session.run(v1.global_variables_initializer())
            signatures = {
                key: v1.saved_model.build_signature_def(
                    *({k: v1.saved_model.build_tensor_info(t) for k, t in s.items()} for s in sides)
                )
                for key, sides in ends.items()
            }
            builder = v1.saved_model.Builder(str(folder))
            options = {name: make() for name, make in saving.items()}
            builder.add_meta_graph_and_variables(session, ["serve"], signatures, **options)
            builder.save()
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("library", [pytest.param(keras, marks=needs_keras_3), tf_keras])
def test_a_stateful_keras_lstm_streams_in_every_loader_and_in_onnx(library, tmp_path):
    given = library.Input(batch_shape=(2, 3, 4), name="x")
    hidden = library.layers.LSTM(5, stateful=True)(given)
    network = library.Model(given, library.layers.Dense(2, "swish")(hidden))
    network.export(tmp_path / "export")
    chunks = np.random.default_rng(0).normal(size=(3, 2, 3, 4)).astype("float32")
    expected = [np.asarray(network(chunk)) for chunk in chunks]
    assert_streams_alike(tmp_path / "export", [(DEFAULT, {"x": chunk}) for chunk in chunks])

    result = tmp_path / "rewritten"
    loaded, state = tf.saved_model.load(str(result)), initial_state(result)
    for chunk, wanted in zip(chunks, expected, strict=True):
        answer = loaded.serve({"x": chunk, **state})
        state = {name: answer[f"new_{name}"] for name in state}
        np.testing.assert_allclose(answer["output_0"], wanted, atol=1e-5)

    pytest.importorskip("tf2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    assert gr.convert(result, tmp_path / "model.onnx")
    session, state = onnxruntime.InferenceSession(tmp_path / "model.onnx"), initial_state(result)
    for chunk, wanted in zip(chunks, expected, strict=True):
        names = ["output_0", *(f"new_{name}" for name in state)]
        y, *new = session.run(names, {"x": chunk, **state})
        state = dict(zip(state, new, strict=True))
        np.testing.assert_allclose(y, wanted, atol=1e-5)


@needs_keras_3
def test_the_seed_of_a_keras_layer_is_state(tmp_path):
    dropout = keras.layers.Dropout(0.5, seed=1)
    source = export(
        tmp_path / "export",
        lambda x: dropout(x, training=True),
        X,
        seed=dropout.seed_generator.state.value,
    )
    model = assert_streams_alike(source, STEPS)
    assert any("seed" in key for key in model.signatures[DEFAULT].inputs)


def update_in_every_way(state, x):
    """Yields each update as it is made."""
    rows = tf.IndexedSlices(x, tf.constant([2, 0, 2]))
    yield state.assign_add(x)
    yield state.assign_sub(x * x)
    for kind in ("add", "sub", "mul", "div", "min", "max"):
        yield getattr(state, f"scatter_{kind}")(rows)
    yield state.scatter_update(tf.IndexedSlices(x[0], tf.constant(1)))
    yield state.scatter_add(tf.IndexedSlices(tf.constant(0.25), tf.constant([[0], [1]])))
    for kind in ("update", "add", "sub"):
        yield getattr(state, f"scatter_nd_{kind}")([[0, 1], [2, 0]], x[1])
    yield state[1:, 0].assign(x[2])
    yield state.assign(state)


def test_every_update_of_a_resource_variable(tmp_path):
    state = tf.Variable(START, name="state")

    def step(x):
        seen = [state + 0 for _ in update_in_every_way(state, x)]
        return {"y": tf.stack(seen), "row": tf.gather(state, 1), "at": state.gather_nd([0, 1])}

    assert_streams_alike(export(tmp_path / "export", step, X, state=state), STEPS)


@pytest.mark.parametrize("use_resource", [False, True])
def test_every_update_in_a_tf1_graph(use_resource, tmp_path):
    with tf1_export(tmp_path / "export") as ends, contextlib.ExitStack() as after:
        state = v1.Variable(START, name="state", use_resource=use_resource)
        x, seen = placeholder("x", shape=[3, 2]), []
        for update in update_in_every_way(state, x):
            after.enter_context(tf.control_dependencies([update]))
            seen.append(tf.square(state))
            after.enter_context(tf.control_dependencies(seen[-1:]))
        ends[DEFAULT] = {"x": x}, {"y": tf.stack(seen)}
        after.close()
    assert_streams_alike(tmp_path / "export", STEPS)


def test_writes_inside_calls_conditionals_and_loops(tmp_path):
    state, count = tf.Variable(START, name="rnn/state"), tf.Variable(0, name="x")
    weight = tf.Variable(0.5, name="weight")
    decay = tf.function(lambda by: state.assign(state * weight + by) + 1, autograph=False)
    peek = tf.function(lambda: state * 2, jit_compile=True, autograph=False)

    def step(x):
        def body(i, total):
            count.assign_add(1)
            return i + 1, total + tf.cond(i % 2 > 0, lambda: decay(x), lambda: state + 0)

        first = decay(x) + decay(1.0)
        total = tf.while_loop(lambda i, _: i < 3 + count // 9, body, (0, x))[1]
        cases = [lambda: state.assign_sub(x) + 0, lambda: x, lambda: decay(2.0)]
        return first + total + tf.switch_case(count // 3 % 3, cases) + peek()

    source = export(tmp_path / "export", step, X, parts=[state, count, weight])
    model = assert_streams_alike(source, STEPS)
    signature = model.signatures[DEFAULT]
    assert list(signature.inputs) == ["rnn_state", "x", "x_state"]
    assert signature.outputs["new_rnn_state"].shape.dims == (3, 2)


def test_signatures_that_read_write_or_reset(tmp_path):
    module = tf.Module()
    module.total = total = tf.Variable(START, name="total")
    functions = {
        "add": tf.function(lambda x: {"y": total.assign_add(x) * 1}, [X], autograph=False),
        "get": tf.function(lambda: {"y": total * 1}, [], autograph=False),
        "reset": tf.function(lambda: (total.assign(START), {})[1], [], autograph=False),
        "other": tf.function(lambda x: {"y": x + 1}, [X], autograph=False),
    }
    tf.saved_model.save(module, str(tmp_path / "export"), functions)
    model = assert_streams_alike(
        tmp_path / "export", [("add", {"x": START}), ("get", {}), ("other", {"x": START})]
    )
    assert {key: [*s.inputs, *s.outputs] for key, s in model.signatures.items()} == {
        "add": ["total", "x", "new_total", "y"],
        "get": ["total", "y"],
        "other": ["x", "y"],
        "reset": ["total", "new_total"],
    }
    for loader in LOADERS:
        (answer,) = run_saved_model(tmp_path / "rewritten", [("reset", {"total": -START})], loader)
        np.testing.assert_array_equal(answer["new_total"], START)


@pytest.mark.parametrize("use_resource", [False, True])
def test_tf1_conditionals_write_and_loops_read(use_resource, tmp_path):
    with tf1_export(tmp_path / "export") as ends:
        state = v1.Variable(START, name="state", use_resource=use_resource)
        x = placeholder("x", shape=[3, 2])
        looped = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + state), (0, x))[1]
        chosen = tf.cond(
            looped[0, 0] * 0 + x[0, 0] > 0,
            lambda: tf.cond(x[0, 0] > 1, lambda: state.assign_add(x) + 1, lambda: x * state),
            lambda: tf.identity(state.assign(x - state)),
        )
        with tf.control_dependencies([chosen]):
            ends[DEFAULT] = {"x": x}, {"y": chosen + looped, "z": tf.square(state)}
    assert_streams_alike(tmp_path / "export", STEPS * 2)


def test_ref_variables_that_are_fetched_or_assigned_to_each_other(tmp_path):
    with tf1_export(tmp_path / "export") as ends:
        a, b = (v1.Variable(START * i, name=n, use_resource=False) for i, n in enumerate("ab"))
        x = placeholder("x", shape=[3, 2])
        with tf.control_dependencies([a.assign(b)]):
            ends[DEFAULT] = {"x": x}, {"b": b.assign_add(x), "a": a._ref()}
        ends["get"] = {}, {"a": a.value(), "b": b._ref()}
    assert_streams_alike(tmp_path / "export", [*STEPS, ("get", {})], loaders=("session", "cc"))


def test_a_signature_that_returns_the_snapshot_of_a_resource_variable(tmp_path):
    with tf1_export(tmp_path / "export") as ends:
        state, x = v1.Variable(START, name="state"), placeholder("x", shape=[3, 2])
        ends[DEFAULT] = {"x": x}, {"y": state.assign_add(x) + 0}
        ends["get"] = {}, {"y": x.graph.get_tensor_by_name(state.to_proto().snapshot_name)}
    assert_streams_alike(tmp_path / "export", [*STEPS, ("get", {})])


def test_a_loop_that_only_carries_the_handle_needs_no_order():
    def build():
        state, x = v1.Variable(START, name="state"), placeholder("x", shape=[3, 2])
        step = lambda i, handle: (i + 1, handle)  # noqa: E731
        count = tf.while_loop(lambda i, _: i < 2, step, (0.0, state.handle))[0]
        tf.add(state.assign_add(x), count, name="y")

    model = model_of(build, outputs=["y"], inputs=["x"])
    gr.run(model, "expose_state")
    answer = run_graph(model.to_proto(), "y:0", {"x:0": START, "state:0": START})
    np.testing.assert_array_equal(answer, START * 2 + 2)


def test_a_variable_that_the_init_op_sets(tmp_path):
    with tf1_export(tmp_path / "export", main_op=v1.local_variables_initializer) as ends:
        v1.Variable(0.0)
        state = v1.Variable(START, name="state", collections=["local_variables"])
        x = placeholder("x", shape=[3, 2])
        ends[DEFAULT] = {"x": x}, {"y": state.assign_add(x) + 0}
    assert_streams_alike(tmp_path / "export", STEPS)


def test_a_bare_graph():
    def build():
        state = v1.Variable(START, name="state", use_resource=False)
        v1.assign_add(state, placeholder("x", shape=[3, 2]), name="y")

    model = model_of(build, outputs=["y"], inputs=["x"])
    report = gr.run(model, "expose_state")
    assert "initializers" in report.passes[0].warnings[0]
    answers = run_graph(model.to_proto(), ["y:0", "new_state:0"], {"x:0": START, "state:0": START})
    assert_same_values([START * 2] * 2, answers)


def test_warm_up_requests_get_the_initial_state_and_serve_sheds_the_variable(tmp_path):
    state, calls = tf.Variable(START, name="state"), tf.Variable(0, name="calls")

    def step(x):
        calls.assign_add(1)
        return state.assign_add(x) + 0

    source = export(tmp_path / "export", step, X, parts=[state, calls])
    write_warmup(source, [warmup.predict_log(DEFAULT, {"x": gr.Tensor(-START)})])
    half, report = rewritten(source, "expose_state(variables=['state'])", "half")
    assert "initial_state.npz" in report.passes[0].warnings[0]
    assert list(gr.load(half).signatures[DEFAULT].inputs) == ["state", "x"]
    result, _ = rewritten(half, "expose_state,serve")
    (log,) = warmup.parse_logs((result / warmup.WARMUP_FILE).read_bytes())
    fed = {key: t.numpy() for key, t in warmup.inputs_of(log.predict_log.request).items()}
    assert_same_values({"x": -START, **initial_state(result)}, fed)
    assert_same_values({"calls": np.int32(0), "state": START}, initial_state(result))
    assert not nodes_of(gr.load(result), "VarHandleOp")


def race(state, x):
    with tf.control_dependencies([state.assign(x)]):
        done = tf.identity(x)
    return done + tf.square(state)


def write_in_a_loop(state, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + state.assign_add(y)), (0, x))[
        1
    ]


def stale_view(state, x):
    view = tf.reshape(state, [3, 2])
    with tf.control_dependencies([view]), tf.control_dependencies([state.assign(x)]):
        return view + 1


def optimizer(state, x):
    return tf.raw_ops.ApplyGradientDescent(var=state._ref(), alpha=0.1, delta=x) + 0


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (race, "no edge orders 'Square' and the write"),
        (write_in_a_loop, "inside a TF1 loop"),
        (stale_view, "'Reshape' may share its memory"),
        (optimizer, "ApplyGradientDescent .* needs the variable itself"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(step, cause, tmp_path):
    with tf1_export(tmp_path / "export") as ends:
        state, x = (
            v1.Variable(START, name="state", use_resource=False),
            placeholder("x", shape=None),
        )
        ends[DEFAULT] = {"x": x}, {"y": step(state, x)}
    model = gr.load(tmp_path / "export")
    before = str(model)
    with pytest.raises(gr.UsageError, match=f"'state' cannot be exposed: .*{cause}"):
        gr.run(model, "expose_state")
    assert str(model) == before
    with pytest.raises(gr.UsageError, match=r"no variable 'stat'\. Did you mean 'state'"):
        gr.run(model, "expose_state(variables=['stat'])")


def test_a_model_without_state_is_left_alone(tmp_path):
    weight = tf.Variable(START)
    model = gr.load(export(tmp_path / "export", lambda x: x * weight, X, weight=weight))
    assert not gr.run(model, "expose_state").passes[0].changed

import itertools
import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.measure import profile as profiling
from tests.support.verifying import export, graph, placeholder

ROWS = tf.TensorSpec((None, 3), name="x")
STEPS = 40


@pytest.fixture(autouse=True)
def few_traces(monkeypatch):
    monkeypatch.setattr(profiling, "_TRACE_SECONDS", 0)


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """A loop in a function that is not inlined, and then a function that XLA compiles."""

    @tf.function(experimental_attributes={"_noinline": True}, autograph=False)
    def loop(x):
        with tf.name_scope("net/recurrence"):
            return tf.while_loop(lambda i, x: i < STEPS, lambda i, x: (i + 1, tf.sin(x)), (0, x))[1]

    def call(x):
        with tf.name_scope("net/head"):
            return tf.function(tf.cos, jit_compile=True)(tf.exp(loop(x)))

    return export(tmp_path_factory.mktemp("profile") / "model", {"serving_default": (call, ROWS)})


def kernels(costs):
    return {cost.name: cost.kernels for cost in costs}


def test_kernels_are_counted_inside_functions_and_loops(looping):
    result = gr.profile(looping)
    ops = kernels(result.ops)
    assert (ops["Sin"], ops["Exp"], ops["XlaLaunch"]) == (STEPS, 1, 1)
    assert not {"Switch", "Merge", "Const", "PartitionedCall"} & ops.keys()
    assert result.kernels == sum(ops.values()) == sum(kernels(result.scopes).values())
    assert not any("PartitionedCall" in cost.name for cost in result.scopes)
    assert 0 < result.share_between_kernels < 1
    assert result.notes == ()
    assert any("--allow_xla" in advice.command for advice in result.advice)


def test_a_loop_on_the_single_threaded_executor_is_traced_too(looping):
    model = gr.load(looping)
    for node in (node for each in model.graphs for node in each.nodes):
        if node.op == "StatelessWhile":
            node.attrs["_lower_using_switch_merge"] = False
            callers = [n for g in model.graphs for n in g.nodes if n.op == "PartitionedCall"]
            for caller in callers:
                if caller.attrs["f"].name == node.graph.name:
                    caller.attrs["executor_type"] = "SINGLE_THREADED_EXECUTOR"
    result = gr.profile(model)
    assert kernels(result.ops)["Sin"] == STEPS
    assert "timed in a copy" in str(result)


def test_the_heavy_op_and_its_scope_come_first():
    def build():
        x = placeholder()
        with tf.name_scope("model/heavy"):
            square = tf.fill([700, 700], x[0, 0])
            total = tf.reduce_sum(square @ square)
        with tf.name_scope("model/light"):
            return x * total

    result = gr.profile(graph(build))
    assert "MatMul" in result.ops[0].name
    assert result.scopes[0].name == "model/heavy"
    assert "model/light" in kernels(result.scopes)


def test_wasted_work_is_named_with_its_pass(tmp_path):
    weights = tf.Variable(np.ones((32, 32), np.float32))

    def call(x):
        return tf.tanh(tf.einsum("btd,de->bte", x, tf.exp(weights)))[:, 0]

    spec = tf.TensorSpec((None, 8, 32), name="x")
    path = export(tmp_path / "model", {"serving_default": (call, spec)}, weights=weights)
    result = gr.profile(path)
    assert [each.pass_name for each in result.waste] == ["hoist_slices", "fold_constants"]
    assert "never read" in str(result) and "serve(" in result.advice[0].command

    served = gr.load(path)
    gr.run(served, "serve(device='CPU')")
    assert gr.profile(served).waste == ()


def test_what_tensorflow_folds_itself_is_no_waste():
    assert gr.profile(graph(lambda: placeholder() * tf.exp([1.0, 2.0, 3.0]))).waste == ()


def test_the_command_prints_json_and_writes_a_trace(looping, cli, tmp_path):
    trace = tmp_path / "trace.json"
    status, out, _ = cli("profile", looping, "--batch_size=5", "--json", f"--trace={trace}")
    result = json.loads(out)
    assert (status, result["input_shapes"]) == (0, {"x": [5, 3]})
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(events) == result["kernels"]
    for a, b in itertools.pairwise(sorted(events, key=lambda event: (event["tid"], event["ts"]))):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-6


def test_feeds_are_repeated_up_to_the_batch_size():
    model = graph(lambda: -placeholder())
    result = gr.profile(model, feeds={"x:0": np.ones((2, 3))}, batch_size=5)
    assert result.input_shapes == {"x:0": (5, 3)}


def test_a_fixed_batch_size_and_made_up_sizes_are_noted():
    result = gr.profile(graph(lambda: -placeholder(shape=(2, None))), batch_size=8)
    assert [note.split(";")[0] for note in result.notes] == [
        "The model's batch size is fixed",
        "Sizes that the model leaves open were made up",
    ]


def test_bad_requests_are_refused_before_anything_runs(looping):
    with pytest.raises(gr.UsageError, match="at least 1"):
        gr.profile(looping, batch_size=0)
    with pytest.raises(gr.UsageError, match="would change the input"):
        gr.profile(looping, trace=looping / "saved_model.pb")

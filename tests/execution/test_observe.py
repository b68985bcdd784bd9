import itertools

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.execution.observing import observe as module
from tests.support.verifying import export, graph, placeholder, v1

X = np.float32([[1, 2, 3]])


@pytest.fixture(autouse=True)
def one_worker(worker, monkeypatch):
    """Each `observe` would start a process of its own."""
    monkeypatch.setattr(module, "Worker", lambda: worker)
    monkeypatch.setattr(worker, "close", worker.release)


def values_of(model, op):
    return [node.outputs[0] for each in model.graphs for node in each.find(op)]


def arrays(seen, model, op):
    return [array.tolist() for value in values_of(model, op) for array in seen[value]]


def control_flow(x):
    """Three steps that square, and then a branch."""
    _, y = v1.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.square(y)), (0, x))
    return v1.cond(tf.reduce_sum(x) > 0, lambda: tf.negative(y), lambda: tf.abs(y))


@pytest.mark.parametrize("kind", ["tf1", "tf2", "tf1 in a function", "saved_model"])
def test_a_loop_gives_each_step_and_a_branch_only_what_ran(kind, tmp_path):
    if kind == "saved_model":
        compiled = tf.function(control_flow, autograph=False, jit_compile=True)
        signature = (lambda x: compiled(x), tf.TensorSpec([None, 3], name="x"))
        model = gr.load(export(tmp_path, {"predict": signature}))
    elif kind == "tf1 in a function":
        inner = graph(lambda: control_flow(placeholder()), tf1_control_flow=True).to_proto()
        imported = v1.wrap_function(lambda: v1.import_graph_def(inner, name=""), [])
        model = graph(lambda: imported.prune("x:0", "y:0")(placeholder()))
    else:
        model = graph(lambda: control_flow(placeholder()), tf1_control_flow=kind == "tf1")
    before = str(model)
    values = [v for op in ("Square", "Less", "Neg", "Abs", "Sum") for v in values_of(model, op)]
    positive, ones = gr.observe(model, values, [{"x": X}, {"x": -np.ones((1, 3))}])
    assert arrays(positive, model, "Square") == [(X**n).tolist() for n in (2, 4, 8)]
    assert arrays(positive, model, "Less") == [True, True, True, False]
    assert arrays(positive, model, "Sum") == [6]
    assert arrays(positive, model, "Neg") == [(-(X**8)).tolist()]
    assert arrays(positive, model, "Abs") == arrays(ones, model, "Neg") == []
    assert arrays(ones, model, "Square") == [[[1, 1, 1]]] * 3
    assert str(model) == before


def test_a_shared_function_gives_each_call_with_its_argument():
    double = tf.function(lambda x: x * 2, autograph=False)
    model = graph(lambda: double(double(placeholder())))
    [function] = model.functions.values()
    [product], [argument], x = values_of(model, "Mul"), function.arguments, model.graph.value("x")
    [seen] = gr.observe(model, [product, argument, x], {"x": X})
    np.testing.assert_array_equal(seen[product], [2 * X, 4 * X])
    np.testing.assert_array_equal(seen[argument], [X, 2 * X])
    np.testing.assert_array_equal(seen[x], [X])


def test_feeds_are_read_one_at_a_time_and_state_carries_over(tmp_path):
    total = tf.Variable(0.0)
    signature = (lambda x: tf.square(total.assign_add(x)), tf.TensorSpec([], name="x"))
    model = gr.load(export(tmp_path, {"add": signature}, total=total))
    counter = itertools.count(1)
    calls = gr.observe(model, values_of(model, "Square"), ({"x": n} for n in counter))
    assert [arrays(next(calls), model, "Square") for _ in range(3)] == [[1], [9], [36]]
    assert next(counter) == 4


def test_strings_in_a_loop_and_edits_before_the_call_are_seen():
    model = graph(lambda: tf.map_fn(tf.strings.lower, placeholder(tf.string, [None])))
    [value] = values_of(model, "StringLower")
    value.node.op = "StringUpper"
    [seen] = gr.observe(model, [value], {"x": ["a:b", ""]})
    assert [array.item() for array in seen[value]] == [b"A:B", b""]


def test_wrong_usage():
    model = graph(lambda: tf.map_fn(tf.tanh, placeholder()) + placeholder(name="z"))
    y = model.graph.value("y")
    for values, feeds, options, message in [
        (["y"], {}, {}, "Expected a Value"),
        ([model.copy().graph.value("y")], {}, {}, "not a value of this model"),
        (values_of(model, "TensorListReserve"), {}, {}, "it is a variant"),
        ([y], {"x": X}, {}, "lack the input 'z:0'"),
        ([y], None, {}, "feeds must be"),
        ([y], {}, {"signature": "other"}, "no signature 'other'"),
    ]:
        with pytest.raises(gr.UsageError, match=message):
            list(gr.observe(model, values, feeds, **options))
    with pytest.raises(gr.ModelError, match="cannot run"):
        list(gr.observe(model, [y], {"x": np.ones((2, 3)), "z": np.ones((3, 3))}))


def test_a_model_that_reads_files_is_not_run():
    model = graph(lambda: tf.io.read_file(placeholder(tf.string, [])))
    with pytest.raises(gr.UsageError, match="allow_unsafe"):
        gr.observe(model, model.outputs, {"x": "name"})

import contextlib

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import (
    PYTHON_LOADERS,
    assert_same_results,
    graph_session,
    run_graph,
    run_saved_model,
)
from tests.support.tf1 import export_v1, switch_and_merge

v1 = tf.compat.v1


def checked(x, weight):
    scaled = x * weight
    limit = tf.debugging.assert_less(tf.reduce_max(tf.abs(scaled)), 1e4)
    with tf.control_dependencies([limit, tf.print("sum", tf.reduce_sum(x))]):
        y = tf.debugging.check_numerics(scaled + 1, "y")
    return tf.raw_ops.Print(input=y, data=[tf.reduce_mean(y)])


def tf1_model(folder):
    with switch_and_merge():
        return export_v1(folder, lambda x: {"serving_default": checked(x, v1.Variable([2.0, 3]))})


def tf2_model(folder):
    weight = tf.Variable([2.0, 3])
    inner = tf.function(lambda x: checked(x, weight), autograph=False)
    return export(folder, lambda x: inner(x), tf.TensorSpec([2]), weight=weight)


@pytest.mark.parametrize("make", [tf1_model, tf2_model])
def test_debug_ops_go_with_what_only_they_needed(make, tmp_path):
    source = make(tmp_path / "in")
    result, _ = rewritten(source, "strip_debug_ops")
    model = gr.load(result)
    debugging = ("Assert", "Print", "PrintV2", "CheckNumerics", "StringFormat", "If", "Switch")
    assert not nodes_of(model, *debugging, "StatelessIf", "Less", "Max", "Abs", "Sum", "Mean")
    assert not gr.run(model, "strip_debug_ops").changed
    calls = [("serving_default", {"x": [1, 2]})]
    assert_same_results(source, result, calls, loaders=PYTHON_LOADERS)
    too_large = [("serving_default", {"x": [1e6, 0]})]
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_saved_model(source, too_large)
    run_saved_model(result, too_large)


@pytest.mark.parametrize("style", [switch_and_merge, contextlib.nullcontext])
def test_an_effect_that_only_an_assertion_read_still_runs(style):
    def build():
        counter = tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name="counter")
        v1.assign(counter, 0.0, name="reset")
        x = placeholder("x")
        with tf.control_dependencies([tf.Assert(v1.assign_add(counter, 1.0) < 9, [counter])]):
            tf.negative(x, name="y")

    with style():
        model = model_of(build, outputs="y,reset,counter")
    gr.run(model, "strip_debug_ops")
    assert not nodes_of(model, "Assert", "Less")
    with graph_session(model.to_proto(), grappler=False) as session:
        session.run("reset")
        session.run("y:0", {"x:0": 1})
        assert session.run("counter:0") == 1


def test_a_constant_that_only_an_assertion_tied_to_its_branch_stays_in_it():
    def branch(x, value):
        with tf.control_dependencies([tf.Assert(x < 9, [x])]):
            return tf.constant(value)

    def build():
        x = placeholder("x")
        y = tf.cond(x > 0, lambda: branch(x, 1.0), lambda: branch(x, 2.0))
        body = lambda i, total: (i + 1, total + branch(total, 1.0))  # noqa: E731
        tf.identity(tf.while_loop(lambda i, _: i < 3, body, (0, y))[1], name="y")

    with switch_and_merge():
        model = model_of(build, outputs="y")
    gr.run(model, "strip_debug_ops")
    assert len(nodes_of(model, "Less")) == 1
    results = [run_graph(model.to_proto(), "y:0", {"x:0": x}, grappler=False) for x in (20, -1)]
    assert results == [4, 5]


@pytest.mark.parametrize("between", [tf.no_op, lambda: tf.constant(0), lambda: tf.sin(1.0)])
def test_a_node_between_a_guarded_assertion_and_its_identity_closes_no_cycle(between):
    def build():
        counter = v1.Variable(0.0, use_resource=True)
        v1.group(counter.initializer, name="reset")
        tf.identity(counter, name="count")
        flag = counter.assign_add(1.0) > 9

        def failed():
            with tf.control_dependencies([tf.raw_ops.Assert(condition=flag, data=[1])]):
                return tf.identity(flag)

        guard = tf.cond(flag, lambda: flag, failed).op.inputs[0]
        with tf.control_dependencies([guard]):
            link = between()
        with tf.control_dependencies([link]):
            checked = tf.identity(guard)
        with tf.control_dependencies([checked]):
            tf.constant(3, name="y")

    gr.run(model := model_of(build, outputs="y,reset,count"), "strip_debug_ops")

    assert not nodes_of(model, "Assert")
    with graph_session(model.to_proto(), grappler=False) as session:
        session.run("reset")
        assert [session.run("y:0"), session.run("count:0")] == [3, 1]

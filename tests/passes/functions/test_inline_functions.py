import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function as legacy

import graphrewrite as gr
from graphrewrite.ir.core.traversal import ancestors
from tests.support.graphs import (
    export,
    graph_def,
    model_of,
    nodes_of,
    placeholder,
    reasons,
    rewritten,
)
from tests.support.loaders import assert_same_results, graph_session, run_graph
from tests.support.tf1 import switch_and_merge, v1

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
X = tf.TensorSpec([2], tf.float32, name="x")


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def calling(callee):
    return model_of(lambda: tf.identity(callee(placeholder("x")), name="y"), outputs=["y"])


def test_an_export_keeps_its_effects_its_objects_and_its_gradients(tmp_path):
    count, weight = tf.Variable(1.0), tf.Variable([2.0, 3.0])
    bump = function(lambda x: count.assign_add(x[0], read_value=False) and None)
    scale = function(lambda x: x * weight * count)

    @tf.custom_gradient
    def reverse_gradient(x):
        return x + 0, lambda gradient: -gradient

    def f(x):
        before = scale(x)
        bump(x)
        return before + scale(function(reverse_gradient)(x))

    source = export(tmp_path / "m", f, X, count=count, weight=weight)
    target, _ = rewritten(source, "inline_functions")

    assert not nodes_of(gr.load(target), *CALLS)
    assert_same_results(source, target, [("serving_default", {"x": [1.0, 2.0]})] * 2)

    def gradients(folder):
        loaded, x = tf.saved_model.load(str(folder)), tf.constant([1.0, 2.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loaded.f(x)
        return tape.gradient(y, [x, loaded.weight])

    np.testing.assert_array_equal(gradients(source), gradients(target))


def test_the_body_waits_for_what_the_call_waited_for_and_its_readers_for_its_effects():
    def build():
        count = v1.get_variable("count", initializer=0.0, use_resource=True)

        def double(x, _):
            count.assign(count * 2, read_value=False)
            return x

        first = count.assign(3.0, name="first", read_value=False)
        with tf.control_dependencies([first]):
            second = count.assign_add(1.0, name="second").read_value()
        with tf.control_dependencies([function(double)(placeholder("x"), second)]):
            tf.identity(count.read_value(), name="y")

    model = model_of(build, outputs=["y"])
    gr.run(model, "inline_functions")

    (write,) = [node for node in model.graph.find("AssignVariableOp") if "Call/" in node.name]
    assert model.graph["second"] in ancestors([write])
    assert write in ancestors([model.graph["y"]])
    with graph_session(model.to_proto(), grappler=False) as session:
        assert session.run("y:0", {"x:0": 0}) == 8


def test_a_body_without_inputs_stays_in_its_tf1_loop_and_branch():
    seven = function(lambda _: tf.constant(7.0))

    def build():
        step = lambda y: tf.cond(y > 5, lambda: y + seven(y), lambda: y + 4)  # noqa: E731
        tf.identity(tf.while_loop(lambda y: y < 20, step, [placeholder("x")])[0], name="y")

    with switch_and_merge():
        model = model_of(build, outputs=["y"])
    gr.run(model, "inline_functions")

    assert not model.functions
    assert run_graph(model.to_proto(), "y:0", {"x:0": 0}, grappler=False) == 22


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"jit_compile": True}, "XLA"),
        ({"experimental_implements": "fused"}, "_implements"),
        ({"experimental_attributes": {"_noinline": True}}, "_noinline"),
        ({"experimental_attributes": {"api_implements": "rnn"}}, "select_implementations"),
    ],
)
def test_protected_calls_stay_unless_asked(options, reason):
    model = calling(function(lambda x: x * 2, **options))

    assert reason in reasons(gr.run(model, "inline_functions"))["PartitionedCall"]
    gr.run(model, "inline_functions(protected=True)")

    assert not model.functions and "PartitionedCall/mul" in model.graph
    assert run_graph(model.to_proto(), "y:0", {"x:0": 4}) == 8


def test_unplaced_nodes_inherit_the_device_and_placed_ones_keep_theirs():
    def body(x):
        with tf.device("/cpu:0"):
            x = tf.sin(x)
        return tf.cos(x)

    def build():
        with tf.device("/job:localhost/cpu:1"):
            function(body)(placeholder("x"))

    model = model_of(build)
    gr.run(model, "inline_functions")

    assert model.graph["PartitionedCall/Sin"].device == "/job:localhost/device:CPU:0"
    assert model.graph["PartitionedCall/Cos"].device == "/job:localhost/device:CPU:1"


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_gpu_that_a_call_can_do_without_is_not_brought_to_the_top(tmp_path, in_branch):
    def double(x):
        with tf.device("/gpu:0"):
            return x * 2

    def branching(x):
        return tf.cond(x[0] > 0, lambda: double(x), lambda: x)

    source = export(tmp_path / "m", branching if in_branch else double, X)
    target, report = rewritten(source, "inline_functions")

    assert any("clear_devices" in reason for reason in reasons(report).values())
    calls = [("serving_default", {"x": [1.0, 2.0]})]
    assert_same_results(source, target, calls, loaders=["session", "cc"], soft_placement=False)


def test_a_recursive_function_stays():
    message = graph_def(lambda: function(lambda x: function(tf.sin)(x))(placeholder("x")))
    for definition in message.library.function:
        for node in definition.node_def:
            if node.op in CALLS:
                node.attr["f"].func.name = definition.signature.name

    report = gr.run(gr.from_proto(message), "inline_functions")

    assert not report.passes[0].changed
    assert "recursion" in reasons(report)["PartitionedCall"]


def test_calls_that_double_at_each_level_do_not_unfold_without_limit():
    callee = function(tf.sin)
    for _ in range(12):
        callee = function(
            lambda x, inner=callee: inner(inner(x)), input_signature=[tf.TensorSpec([])]
        )
    model = calling(callee)

    report = gr.run(model, "inline_functions(max_growth_nodes=100)")

    assert report.after.functions < report.before.functions  # The outermost is used once.
    assert report.after.nodes <= report.before.nodes
    assert set(reasons(report).values()) == {
        "the model would grow by more than max_growth_nodes=100"
    }


@pytest.mark.parametrize(("device", "stays"), [("/gpu:0", True), ("/cpu:0", False)])
def test_a_call_by_op_name_on_an_accelerator_stays_in_its_function(device, stays):
    negate = legacy.Defun(tf.float32, func_name="negate")(lambda x: -x)

    def outer(x):
        with tf.device(device):
            return negate(x)

    model = calling(function(outer, experimental_attributes={"_noinline": True}))
    report = gr.run(model, "inline_functions")

    assert bool(nodes_of(model, "negate")) == stays
    assert any("accelerator" in reason for reason in reasons(report).values()) == stays
    assert run_graph(model.to_proto(), "y:0", {"x:0": 2}) == -2

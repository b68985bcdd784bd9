import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results, graph_session, run_graph

v1 = tf.compat.v1


def clean(build, outputs="y"):
    original = graph_def(build)
    model = gr.from_proto(original, outputs=outputs)
    report = gr.run(model, "remove_identities")
    assert not gr.run(model, "remove_identities").passes[0].changed
    return original, model, reasons(report)


def test_an_output_keeps_its_name():
    def build():
        x = tf.identity(tf.identity(placeholder("x")))
        tf.identity(tf.identity(tf.add(x, x, name="sum")), name="y")

    _, model, _ = clean(build)
    assert [node.name for node in model.graph] == ["x", "sum", "y"]
    assert run_graph(model.to_proto(), "y:0", {"x:0": 2}) == 4


def test_the_pivots_of_a_v1_cond_stay():
    def build():
        otherwise, then = tf.raw_ops.Switch(data=True, pred=placeholder("p", tf.bool))
        sides = []
        for port, name, value in ((otherwise, "no", 1.0), (then, "yes", 2.0)):
            with tf.control_dependencies([tf.identity(port, name=name)]):
                sides.append(tf.constant(value))
        tf.raw_ops.Merge(inputs=[tf.identity(side) for side in sides], name="y")

    _, model, skipped = clean(build)
    assert {node.name for node in model.graph.find("Identity")} == {"no", "yes"}
    assert "Switch" in skipped["yes"]
    assert [run_graph(model.to_proto(), "y:0", {"p:0": p}) for p in (False, True)] == [1, 2]


def test_a_control_edge_is_not_handed_to_a_merge():
    def build():
        x = placeholder("x")
        otherwise, then = tf.raw_ops.Switch(data=x, pred=placeholder("p", tf.bool))
        with tf.control_dependencies([tf.identity(then)]):
            gated = tf.identity(x, name="gated")
        tf.raw_ops.Merge(inputs=[gated, -otherwise], name="y")

    _, model, _ = clean(build)
    assert "gated" in model.graph
    assert run_graph(model.to_proto(), "y:0", {"p:0": False, "x:0": 3}) == -3


def test_nodes_with_a_job_stay():
    def build():
        x = placeholder("x")
        anchor = tf.identity(x, name="anchor")
        with v1.colocate_with(anchor):
            follower = tf.negative(anchor)
        with tf.device("/cpu:1"):
            moved = tf.identity(x, name="moved")
        variable = tf.raw_ops.VariableV2(shape=[], dtype=tf.float32)
        tf.add_n([follower, moved, tf.identity(variable, name="read")], name="y")

    _, model, skipped = clean(build)
    assert skipped == {
        "anchor": "other nodes are colocated with it",
        "moved": "it moves a tensor to another device",
        "read": "it reads a variable",
    }
    assert all(name in model.graph for name in skipped)


@pytest.mark.parametrize("through", ["Identity", "NoOp", "IdentityN"])
def test_an_effect_behind_a_removed_node_still_runs(through):
    def build():
        x = placeholder("x")
        counter = tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name="counter")
        v1.assign(counter, 0.0, name="reset")
        bump = v1.assign_add(counter, 1.0) * 1
        if through == "IdentityN":
            tf.negative(tf.identity_n([x, bump])[0], name="y")
            return
        with tf.control_dependencies([bump]):
            relay = tf.identity(x) if through == "Identity" else tf.no_op()
        with tf.control_dependencies([relay]):
            tf.negative(x, name="y")

    _, model, _ = clean(build, "y,reset,counter")
    assert not nodes_of(model, through)
    with graph_session(model.to_proto(), grappler=False) as session:
        session.run("reset")
        assert session.run("y:0", {"x:0": 2}) == -2
        assert session.run("counter:0") == 1


def test_only_the_control_edges_that_order_something_stay():
    def build():
        x = placeholder("x")
        check = tf.debugging.check_numerics(x, "x", name="check")
        with tf.control_dependencies([check, tf.constant(1.0), tf.exp(x)]):
            first = tf.negative(x, name="first")
            second = tf.negative(tf.negative(first), name="second")
        size = tf.cast(tf.raw_ops.Size(input=second), tf.float32)
        with tf.control_dependencies([check]):
            tf.negative(size, name="y")

    _, model, _ = clean(build)
    waiting = {n.name: [c.name for c in n.control_inputs] for n in model.graph if n.control_inputs}
    assert waiting == {"first": ["check"], "y": ["check"]}  # Folding may cut the path at Size.
    assert not nodes_of(model, "Const", "Exp")


def test_custom_gradients_and_state_survive_in_a_saved_model(tmp_path):
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x) * 3, lambda gradient: gradient * 7

    total = tf.Variable(0.0)

    def function(x):
        total.assign_add(tf.identity(x))
        first, second = tf.identity_n([x + 1, x + 2])
        y = tf.identity(clipped(first)) + second
        return {"y": y, "again": y, "x": x, "total": tf.identity(total)}

    source = export(tmp_path / "in", function, tf.TensorSpec([]), total=total)
    result, report = rewritten(source, "remove_identities")
    assert report.after.nodes < report.before.nodes
    calls = [("serving_default", {"x": 1.5})] * 2
    assert_same_results(source, result, calls, loaders=PYTHON_LOADERS)
    x, loaded = tf.constant(1.0), tf.saved_model.load(result)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = loaded.f(x)
        y = outputs["y"] + outputs["again"] + outputs["x"]
    np.testing.assert_equal(tape.gradient(y, x).numpy(), 17)


def test_shape_arithmetic_that_is_only_waited_for():
    def build():
        x, noise = placeholder("x"), tf.random.uniform([placeholder("size", tf.int32)])
        with tf.control_dependencies([tf.stack([tf.shape(noise)[0], 4])]):
            tf.negative(x, name="y")

    _, model, _ = clean(build)
    assert not nodes_of(model, "Shape", "StridedSlice")
    assert [node.op for node in model.graph["y"].control_inputs] == ["RandomUniform"]

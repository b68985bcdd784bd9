import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.errors import UsageError
from tests.support.graphs import export, model_of, placeholder
from tests.support.interface_models import (
    A,
    B,
    W,
    assert_answers,
    assert_object_intact,
    edit,
    results,
)
from tests.support.loaders import LOADERS, run_graph

v1 = tf.compat.v1


@pytest.mark.parametrize("flag", [True, False])
def test_a_bound_flag_lets_the_branch_fold(source, out, flag):
    model, warnings = edit(source, f"bind_inputs(values={{'flag': {flag}}}),fold_branches", out)
    running = (model.graph, *model.functions.reachable([model.graph]))
    assert not [node for graph in running for node in graph.find("If", "StatelessIf")]
    assert all(node.name.startswith("while/") for node in model.graph.find("Switch"))
    assert not warnings
    assert_answers(out, {"a": A, "b": B}, results(flag=flag), loaders=LOADERS)


def test_the_first_and_the_last_input_can_be_bound(source, out):
    edit(source, f"bind_inputs(values={{'a': {A.tolist()}, 'c': {A.tolist()}}})", out)
    assert_answers(out, {"b": B, "flag": True}, results())
    assert_answers(out, {}, {"z": A**2 + W[0, 0]}, "other")


def test_methods_keep_the_input(tf2, out):
    edit(tf2, "bind_inputs(values={'flag': False}),fold_branches,prune", out)
    assert_object_intact(out)


def test_a_loop_variable_is_constant_only_if_the_loop_leaves_it_alone(tmp_path, out):
    def f(x, start, rate):
        body = lambda i, v: (i + 1, v * rate)  # noqa: E731
        return {"y": tf.while_loop(lambda i, _: i < 3, body, (start, x))[1]}

    specs = (
        tf.TensorSpec([], name="x"),
        tf.TensorSpec([], tf.int32, "start"),
        tf.TensorSpec([], name="rate"),
    )
    edit(export(tmp_path / "in", f, *specs), "bind_inputs(values={'start': 1, 'rate': 3})", out)
    assert_answers(out, {"x": 2}, {"y": np.float32(18)})


def test_a_placeholder_outside_the_interface_can_be_bound():
    def build():
        text = v1.placeholder_with_default("old", [], name="greeting")
        tf.strings.join([text, placeholder("x", tf.string)], name="y")

    model = model_of(build, inputs=["x"], outputs=["y"])
    gr.run(model, "bind_inputs(values={'greeting': 'new'})")
    assert [node.name for node in model.graph] == ["greeting", "x", "y"]
    assert run_graph(model.to_proto(), "y:0", {"x:0": "!"}) == b"new!"


def test_a_tensor_that_another_signature_computes_is_refused(tf1):
    meta = gr.load(tf1).to_proto().meta_graphs[0]
    meta.signature_def["late"].CopyFrom(meta.signature_def["other"])
    meta.signature_def["late"].inputs["squared"].CopyFrom(meta.signature_def["other"].inputs["c"])
    meta.signature_def["late"].inputs["squared"].name = "only_other:0"
    with pytest.raises(UsageError, match="no input to the signature 'other'"):
        gr.run(gr.from_proto(meta), "set_input_shapes(shapes={'squared': [None, 4]})")
    with pytest.raises(UsageError, match="no input to the signature 'other'"):
        gr.run(gr.from_proto(meta), f"bind_inputs(values={{'squared': {A.tolist()}}})")


def test_a_value_that_an_op_rejects_is_refused():
    with tf.Graph().as_default() as graph:
        k = tf.compat.v1.placeholder(tf.int32, [], "k")
        tf.math.top_k(tf.compat.v1.placeholder(tf.float32, [4], "x"), k)
    with pytest.raises(UsageError, match=r"TopKV2.*does not fit"):
        gr.run(gr.from_proto(graph.as_graph_def()), "bind_inputs(values={'k': 5})")

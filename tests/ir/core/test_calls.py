"""Functions, and edits that change a signature together with its caller."""

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, graph_def, model_of, nodes_of, placeholder
from tests.support.loaders import assert_same_results, run_graph, run_saved_model


@tf.function(autograph=False)
def three(a, b):
    return a + 1, a * 2, tf.split(tf.stack([a, -a]), 2)[1]


def two_calls():
    x = placeholder("x")
    tf.identity(three(x, x)[2], "y")
    tf.identity(three(x, x)[0], "z")


def call_behind(model, name):
    return gr.Call.of(model.graph[name].inputs[0].node)


def test_a_shared_function_is_copied_before_its_signature_changes():
    model = model_of(two_calls, outputs="y,z")
    call, other = call_behind(model, "y"), call_behind(model, "z")
    call.remove_operands([1])
    call.remove_results([0, 1])
    assert [len(c.functions[0].arguments) for c in (call, other)] == [1, 2]
    assert model.graph["y"].inputs[0].index == 0
    assert not model.check()
    y, z = run_graph(model.to_proto(), ["y:0", "z:0"], {"x:0": 3})
    assert (y.tolist(), z) == ([-3], 4)


def test_what_is_in_use_cannot_leave_a_signature():
    call = call_behind(model_of(two_calls, outputs="y,z"), "y")
    with pytest.raises(gr.EditError, match="still uses"):
        call.remove_operands([0])
    with pytest.raises(gr.EditError, match="still read"):
        call.remove_results([2])
    with pytest.raises(gr.EditError, match="the function returns it"):
        call.functions[0].remove(call.functions[0].results[0].node)
    with pytest.raises(gr.EditError, match="calls it"):
        call.node.graph.model.functions.remove(call.functions[0])
    with pytest.raises(gr.EditError, match="in use"):
        call.functions[0].add_argument(call.operands[0])


def test_a_result_can_be_added():
    model = model_of(two_calls, outputs="y,z")
    call = call_behind(model, "y")
    (function,) = call.make_private()
    value = call.add_result(function.add("Square", function.arguments[:1]).outputs)
    assert run_graph(model.to_proto(), value.name, {"x:0": 3}) == 9


def test_a_copy_leaves_its_api_implements_group():
    tagged = tf.function(
        lambda a, b: a + 1, experimental_attributes={"api_implements": "add"}, autograph=False
    )
    model = model_of(lambda: tf.identity(tagged(*[placeholder("x")] * 2), "y"))
    call = call_behind(model, "y")
    (original,) = call.functions
    call.remove_operands([1])
    assert len(original.arguments) == 2
    assert "api_implements" not in call.functions[0].attrs


def test_a_loop_gains_and_loses_variables_in_every_loader(tmp_path):
    weight = tf.Variable(2.0)

    def loop(x):
        return tf.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t * weight), (0, x))[1]

    before = export(tmp_path / "in", loop, tf.TensorSpec([], name="x"), weight=weight)
    model = gr.load(before)
    for node in nodes_of(model, "While"):
        call = gr.Call.of(node)
        handle = len(call.operands) - 1
        _, (constant,) = call.add_operands(node.graph.add_constant(2.0).outputs)
        body = call.functions[1]
        for read in body.find("ReadVariableOp"):
            body.replace(read, [constant])
        call.remove_operands([handle])
        assert node.attrs["_read_only_resource_inputs"] == []
    assert not model.check()
    gr.save(model, tmp_path / "out")
    assert_same_results(before, tmp_path / "out", [("serving_default", {"x": 1.5})])


def test_renaming_in_a_body_keeps_results_and_effects(tmp_path):
    count = tf.Variable(0.0)
    before = export(
        tmp_path / "in", lambda x: count.assign_add(x), tf.TensorSpec([], name="x"), v=count
    )
    model = gr.load(before)
    for function in model.functions.values():
        for node in function:
            node.name = f"new/{node.name}"
    gr.save(model, tmp_path / "out")
    assert_same_results(before, tmp_path / "out", [("serving_default", {"x": 1.5})] * 2)


def test_the_outputs_of_an_unknown_op_keep_their_spelling():
    message = graph_def(two_calls)
    (body,) = message.library.function
    next(node for node in body.node_def if node.op == "Split").op = "Mystery"
    model = gr.from_proto(message)
    (mystery,) = nodes_of(model, "Mystery")
    mystery.name = "renamed"
    assert not mystery.is_pure
    inputs = [text for node in model.to_proto().library.function[0].node_def for text in node.input]
    assert "renamed:output:1" in inputs


def test_a_tensor_that_a_custom_gradient_captures_is_pinned(tmp_path):
    @tf.custom_gradient
    def scaled(x):
        inner = tf.exp(x, "inner")
        return inner, lambda dy: dy * inner * 3

    model = gr.load(export(tmp_path / "in", scaled, tf.TensorSpec([], name="x")))
    (inner,) = nodes_of(model, "Exp")
    with pytest.raises(gr.EditError, match="a custom gradient"):
        inner.name = "other"


def test_a_fault_that_is_copied_with_its_function_still_stops_the_write():
    def build():
        x = placeholder("x")
        tf.cond(placeholder("p", tf.bool), lambda: tf.exp(-x), lambda: x, name="if")

    model = model_of(build)
    call = gr.Call.of(model.graph["if"])
    broken = call.functions[0]
    next(broken.find("Neg")).add_control_inputs(broken.find("Exp"))
    call.retarget(0, model.functions.copy(broken))
    model.functions.remove(broken)
    with pytest.raises(gr.ModelError, match="a cycle"):
        model.to_proto()


@pytest.mark.parametrize("loader", ["session", "v2"])
def test_an_effect_that_is_added_to_a_pure_function_runs(tmp_path, loader):
    inner = tf.function(lambda x: -x, autograph=False)
    source = export(
        tmp_path / "in", lambda x: tf.cond(x > 0, lambda: inner(x), lambda: x), tf.TensorSpec([])
    )
    model = gr.load(source)
    (node,) = nodes_of(model, "Neg")
    failing = node.graph.add("Assert", [*node.graph.add_constant(False).outputs, *node.outputs])
    node.graph.control_outputs = [failing]
    gr.save(model, tmp_path / "out")
    run_saved_model(tmp_path / "out", [("serving_default", {"x": -1.0})], loader)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
        run_saved_model(tmp_path / "out", [("serving_default", {"x": 1.0})], loader)

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.core.value import Shortcuts
from tests.support.graphs import model_of, placeholder


def identity_chain(length):
    graph = model_of(lambda: tf.constant(1.0, name="k")).graph
    b, values = gr.Builder(graph), [graph.value("k")]
    for _ in range(length):
        values.append(b.Identity(values[-1]))
    return b, values


@pytest.mark.parametrize("order", [list, reversed])
def test_constant_is_linear_along_a_chain_of_identities(monkeypatch, order):
    _, values = identity_chain(500)
    steps, find = [], Shortcuts.find
    monkeypatch.setattr(Shortcuts, "find", lambda *given: steps.append(1) or find(*given))
    assert all(value.constant.numpy() == 1 for value in order(values))
    assert len(steps) < 3 * len(values)


def test_constant_follows_edits_to_the_chain():
    b, values = identity_chain(6)
    assert values[-1].constant.numpy() == 1
    values[2].node.set_input(0, b.constant(2.0))
    assert [value.constant.numpy() for value in (values[-1], values[1])] == [2, 1]
    values[4].node.op = "Neg"
    assert values[-1].constant is None
    values[4].node.op = "Identity"
    assert values[-1].source is values[2].node.inputs[0]


def fed_in_the_middle():
    def build():
        h = tf.nn.relu(tf.identity(tf.tanh(placeholder("x"), name="before"), name="fed"), name="h")
        tf.negative(h, name="y")

    return model_of(build, inputs=["x", "fed"], outputs=["y"]).graph


@pytest.mark.parametrize("source", ["x", "before"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda node, value: node.set_input(0, value),
        lambda node, value: setattr(node, "inputs", [value]),
        lambda node, value: node.become("Abs", [value]),
        lambda node, value: node.inputs[0].redirect(value),
        lambda node, value: node.graph.replace(node, gr.Builder(node).Abs(value)),
        lambda node, value: node.set_input(0, gr.Builder(node).Abs(value)),
    ],
    ids=["set_input", "inputs", "become", "redirect", "replace", "through a new node"],
)
def test_no_edit_bypasses_a_fed_node(edit, source):
    graph = fed_in_the_middle()
    with pytest.raises(gr.EditError, match="'fed' can be fed"):
        edit(graph["y"], graph.value(source))
    assert graph["y"].inputs == graph["h"].outputs


def test_edits_on_either_side_of_a_fed_node_are_allowed():
    graph = fed_in_the_middle()
    graph["y"].set_input(0, graph.value("fed"))
    graph["fed"].set_input(0, graph.value("x"))
    assert [node.name for node in gr.ancestors([graph["y"]])] == ["y", "fed", "x"]


def test_redirect_spares_every_node_of_the_replacement():
    graph = fed_in_the_middle()
    b, h = gr.Builder(graph), graph.value("h")
    down = b.Cast(h, DstT=gr.DType.FLOAT16)
    h.redirect(up := b.Cast(down, DstT=gr.DType.FLOAT32))
    assert (down.node.inputs, graph["y"].inputs) == ((h,), (up,))
    assert not graph.model.check()


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph: gr.Builder(graph).Abs(graph.value("h")),
        lambda graph: graph.add("NoOp", control_inputs=[graph["h"]]),
        lambda graph: graph["h"].attrs.update(_XlaScope="other"),
        lambda graph: setattr(graph["before"], "colocated_with", [graph["h"]]),
    ],
    ids=["read twice", "waited for", "marked", "colocated"],
)
def test_a_value_that_anything_else_needs_is_not_exclusive(edit):
    graph = fed_in_the_middle()
    assert [node.name for node in graph if node.outputs[0].is_exclusive] == ["before", "h"]
    edit(graph)
    assert not graph.value("h").is_exclusive

"""Faults that generated models brought to light, each reduced to a small model."""

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.generated import functions, models
from tests.generated.scopes import FLOAT, Body, Program, Scope
from tests.support import loaders


def empty_graph():
    return Scope(Program(models.Recipe(steps=()), []), Body(is_function=False))


def function(scope, compute):
    """A function without arguments that returns the float `compute(its scope)`."""
    inner, arguments = functions.open_function(scope, [])
    return functions.close_function(inner, arguments, [compute(inner)], "function").attr


def constant_if(scope, predicate, then, otherwise, **options):
    options |= {"then_branch": function(scope, then), "else_branch": function(scope, otherwise)}
    return scope.op("If", scope.const(predicate), [], type=FLOAT, Tout=[tf.float32], **options)


def one(scope):
    return scope.const(np.float32(1))


def test_a_model_with_an_xla_cluster_loads_in_tf2(tmp_path):
    module = tf.Module()
    square = tf.function(tf.square, jit_compile=True)
    module.f = tf.function(lambda x: {"y": square(x)}, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path / "before"), signatures={"f": module.f})

    model = gr.load(tmp_path / "before")
    assert gr.run(model, "form_xla_clusters").changed
    gr.save(model, tmp_path / "after")

    loaders.assert_same_results(tmp_path / "before", tmp_path / "after", [("f", {"x": 3})])
    assert not gr.run(gr.load(tmp_path / "after"), "form_xla_clusters").changed


def test_a_branch_is_folded_once_its_loose_effect_has_been_folded_away():
    def draw(scope):
        return scope.op("RandomUniform", scope.const(np.int32([])), type=FLOAT, dtype=tf.float32)

    def with_an_unread_if(scope):
        constant_if(scope, False, draw, one)
        return one(scope)

    top = empty_graph()
    constant_if(top, True, with_an_unread_if, one, name="y")
    model = gr.from_proto(models.graph_def_of(top), outputs=["y:0"])

    gr.run(model, "fold_branches")

    assert not [node for graph in model.graphs for node in graph.find("If")]
    assert loaders.run_graph(model.to_proto(), "y:0") == 1


def test_order_survives_a_folded_branch_that_has_no_control_outputs():
    top = empty_graph()
    first = top.op("RandomUniform", top.const(np.int32([])), type=FLOAT, dtype=tf.float32)
    middle = constant_if(top, True, one, one, after=[first.node])
    top.const(np.float32(2), name="last", after=[middle.node])
    model = gr.from_proto(models.graph_def_of(top), outputs=["last:0"])

    assert gr.run(model, "fold_branches").changed

    # Losing this order is a race, which no run shows dependably.
    assert model.graph[first.node] in model.graph["last"].control_inputs
    assert loaders.run_graph(model.to_proto(), "last:0", inlining=True) == 2

"""What `ctx` answers, before and after the edits of the same pass."""

import dataclasses

import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import model_of, nodes_of, placeholder
from tests.support.tf1 import switch_and_merge


def in_a_pass(model, work):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Work(gr.ModelPass):
        def run(self, model, ctx):
            work(model.graph, ctx)

    gr.run(model, [Work()])


def calling(function):
    def build():
        x = placeholder("x", shape=[None, 6])
        tf.identity(function(tf.reshape(x, [-1, 2, 3], name="h")), name="y")

    return model_of(build, outputs=["y"])


def flatten(node):
    node.set_input(1, gr.Builder(node).constant([-1, 6, 1]))


def tf1_loop(h):
    with switch_and_merge():
        return tf.compat.v1.while_loop(lambda h: tf.reduce_sum(h) < 1, tf.exp, [h])


def test_shape_follows_an_edit_through_nodes_calls_and_loops():
    def work(graph, ctx):
        [inner] = nodes_of(graph.model, "Exp")
        values = [graph.value("y"), inner.outputs[0]]
        assert [ctx.shape(value).dims for value in values] == [(None, 2, 3)] * 2
        flatten(graph["h"])
        assert [ctx.shape(value).dims for value in values] == [(None, 6, 1)] * 2

    for function in (tf.exp, tf.function(tf.exp, autograph=False), tf1_loop):
        in_a_pass(calling(function), work)


def test_shape_follows_an_edit_inside_a_function():
    def work(graph, ctx):
        assert ctx.shape(graph.value("y")).dims == (None, 2, 3)
        [inner] = nodes_of(graph.model, "Exp")
        inner.graph.replace(inner, gr.Builder(inner).Sum(inner.inputs[0], 1))
        assert ctx.shape(graph.value("y")).dims == (None, 3)

    in_a_pass(calling(tf.function(tf.exp, autograph=False)), work)


def test_shape_and_elements_know_new_nodes():
    def work(graph, ctx):
        b, y = gr.Builder(graph), graph.value("y")
        assert ctx.shape(y).rank == 3
        assert ctx.shape(b.Transpose(y, [2, 1, 0])).dims == (3, 2, None)
        assert ctx.elements(b.Shape(y)) == (None, 2, 3)
        assert ctx.shape(b.call(lambda b: b.Sum(y, 0))[0]).dims == (2, 3)

    in_a_pass(calling(tf.exp), work)


def test_has_effects_follows_an_edit_inside_a_function():
    def work(graph, ctx):
        [call], [inner] = graph.find("PartitionedCall"), nodes_of(graph.model, "Exp")
        assert not ctx.has_effects(call)
        noise = gr.Builder(inner).RandomUniform([1], dtype=gr.DType.FLOAT32)
        assert ctx.has_effects(call)
        inner.graph.remove(noise.node)
        assert not ctx.has_effects(call)

    in_a_pass(calling(tf.function(tf.exp, autograph=False)), work)


def test_a_lookup_in_a_hash_table_has_the_shape_of_its_keys():
    def lookup(h):
        entries = tf.lookup.KeyValueTensorInitializer(["a"], [1])
        return tf.lookup.StaticHashTable(entries, 0).lookup(tf.as_string(h))

    def work(graph, ctx):
        [find] = graph.find("LookupTableFindV2")
        assert ctx.shape(find.outputs[0]).dims == (None, 2, 3)

    in_a_pass(calling(lookup), work)


def test_shape_forgets_a_variable_once_an_assignment_may_resize_it():
    def work(graph, ctx):
        assert ctx.shape(graph.value("v/read")).dims == (2,)
        gr.Builder(graph).Assign(graph.value("v"), [1, 2, 3], validate_shape=False)
        assert ctx.shape(graph.value("v/read")).dims is None

    in_a_pass(model_of(lambda: tf.compat.v1.Variable([1, 2], name="v", use_resource=False)), work)

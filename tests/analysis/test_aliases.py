import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import nodes_of
from tests.support.verifying import graph, placeholder


def test_a_tensor_is_followed_through_a_call_a_branch_and_a_loop():
    @tf.function(autograph=False)
    def repeat(x, w):
        def step(y):
            return [tf.cond(y[0] > 0, lambda: y * w, lambda: y - w)]

        return tf.while_loop(lambda y: y[0] < 9, step, [x])[0]

    model = graph(lambda: repeat(placeholder(shape=[2]), tf.constant([2.0, -1.0], name="w")))
    ctx, w = gr.Context(model), model.graph.value("w")
    (product,) = nodes_of(model, "Mul")

    assert sorted(node.op for node, _ in ctx.aliases(w).uses) == ["Mul", "Sub"]
    assert ctx.aliases(product.inputs[1]).sources == (w,)
    assert not ctx.aliases(w).escapes
    state = ctx.aliases(product.inputs[0], direction="backward")
    assert sorted(value.node.op for value in state.sources) == ["Mul", "Placeholder", "Sub"]
    assert state.escapes

"""Small transformers in the spelling of Hugging Face's BERT, and the work that they take."""

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.support.folding import random
from tests.support.graphs import reasons
from tests.support.loaders import assert_same_values, graph_session, run_graph
from tests.support.verifying import graph_def

WIDTH = 8


def dense(x, width, seed=0):
    kernel = random(x.shape[-1], width, seed=seed) / np.sqrt(x.shape[-1], dtype="f")
    if seed or x.shape.rank != 3:  # This takes fewer nodes than Keras 2's spelling below.
        return tf.einsum("...i,io->...o", x, kernel) + random(width, seed=seed)
    return tf.nn.bias_add(tf.tensordot(x, kernel, 1), random(width))


def bert_layer(x, mask):
    """`mask` is added to the scores, or is a function of them."""
    batch, width = tf.shape(x)[0], x.shape[-1]
    q, k, v = (
        tf.transpose(tf.reshape(dense(x, width, seed), [batch, -1, 2, width // 2]), [0, 2, 1, 3])
        for seed in range(3)
    )
    scores = tf.matmul(q, k, transpose_b=True) / width
    weights = tf.nn.softmax(mask(scores) if callable(mask) else scores + mask)
    mixed = tf.reshape(tf.transpose(weights @ v, [0, 2, 1, 3]), [batch, -1, width])
    y = x + dense(mixed, width, 3)
    y = tf.nn.batch_normalization(y, *tf.nn.moments(y, [2], keepdims=True), None, None, 1e-5)
    return y + dense(tf.nn.gelu(dense(y, 2 * width, 4)), width)


def rewrite(build, passes, *feeds, inputs=()):
    """The model after `passes`, and the reasons of its skips. `y` must stay the same on `feeds`."""
    before = graph_def(build)
    model = gr.from_proto(before, inputs=[*feeds[0], *inputs], outputs=["y:0"])
    skips = reasons(gr.run(model, passes))
    answers = []
    for graph in (before, model.to_proto()):
        with graph_session(graph, grappler=False) as session:
            answers.append([session.run("y:0", feed) for feed in feeds])
    assert_same_values(*answers, rtol=2e-5, atol=2e-5)
    assert not any(entry.changed for entry in gr.run(model, passes).passes)
    return model, skips.values()


def product_rows(model, feed):
    """How many rows each product with constant weights computes, in rising order."""
    if model.signatures:
        model = model.copy()
        gr.run(model, "keep_signatures(names=['serving_default']),freeze_variables,prune")
    products = [
        (node.outputs[0].name, node.inputs[0].name, node.inputs[1].constant.size)
        for node in model.graph.find("MatMul", "BatchMatMulV2", "Einsum")
        if node.inputs[1].constant
    ]
    proto = model.to_proto()
    graph = proto.meta_graphs[0].graph_def if hasattr(proto, "meta_graphs") else proto
    results = run_graph(graph, [names for *names, _ in products], feed, grappler=False)
    # The operands and the result have rows * k, k * n and rows * n elements.
    pairs = zip(results, products, strict=True)
    return sorted(round((y.size * x.size / size) ** 0.5) for (y, x), (*_, size) in pairs)

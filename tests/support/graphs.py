"""Short ways to make models for tests."""

import tensorflow as tf

import graphrewrite as gr


def graph_def(build):
    """The GraphDef of what `build()` adds to a fresh TF1 graph."""
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def model_of(build, **interface):
    return gr.from_proto(graph_def(build), **interface)


def placeholder(name, dtype=tf.float32, shape=()):
    return tf.compat.v1.placeholder(dtype, shape, name=name)


def export(folder, function, *specs, **attributes):
    """Saves a module whose method `f` and default signature are `function`."""
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    module.f = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.f)
    return folder


def rewritten(source, passes, name="rewritten"):
    """Rewrites the model at `source` into a sibling, and returns that and the report."""
    model = gr.load(source)
    report = gr.run(model, passes)
    gr.save(model, source.with_name(name))
    return source.with_name(name), report


def nodes_of(model, *ops):
    return [node for graph in model.graphs for node in graph.find(*ops)]


def reasons(report):
    """`{node: reason}` over all skips."""
    return {skip.node: skip.reason for entry in report.passes for skip in entry.skips}

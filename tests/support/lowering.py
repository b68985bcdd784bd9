"""Compares a lowered graph with its original."""

import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, nodes_of, placeholder, reasons
from tests.support.loaders import assert_same_values, run_graph


def assert_lowered(passes, build, shapes, calls, gone, **tolerance):
    """`build` takes an input for each shape, and returns tensors. A call is a list of arrays."""
    fetches = []

    def graph():
        inputs = map(placeholder, "xyzw", [array.dtype for array in calls[0]], shapes)
        fetches.extend(tf.identity(each).name for each in tf.nest.flatten(build(*inputs)))

    original = graph_def(graph)
    model = gr.from_proto(original, outputs=fetches)
    report = gr.run(model, f"{passes},prune")
    assert not nodes_of(model, *gone), reasons(report)
    assert not gr.run(model, passes.split(",")[-1]).changed
    for arrays in calls:
        feeds = {f"{name}:0": array for name, array in zip("xyzw", arrays, strict=False)}
        expected, actual = (run_graph(g, fetches, feeds) for g in (original, model.to_proto()))
        assert_same_values(expected, actual, **tolerance)
    return model


def reasons_to_stay(passes, build):
    report = gr.run(gr.from_proto(graph_def(build)), passes)
    assert not report.changed
    return list(reasons(report).values())

"""Runs a folding pass on a small graph, and has TensorFlow compare the two."""

from collections import Counter

import numpy as np

import graphrewrite as gr
from tests.support.graphs import reasons
from tests.support.loaders import assert_same_values, run_graph
from tests.support.verifying import graph_def


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rewrite(build, passes, *feeds, tf1=False, inputs=(), tolerance=0, grappler=False):
    """The model after `passes`, and the reasons of its skips. Each of `feeds` is a value of `x`,
    or a dict, on which `y` must stay the same."""
    before = graph_def(build, tf1_control_flow=tf1)
    model = gr.from_proto(before, inputs=inputs, outputs=["y:0"])
    skips = reasons(gr.run(model, passes))
    for feed in feeds:
        feed = feed if isinstance(feed, dict) else {"x:0": feed}
        expected = run_graph(before, "y:0", feed, grappler=False)
        actual = run_graph(model.to_proto(), "y:0", feed, grappler=grappler)
        assert_same_values(expected, actual, rtol=tolerance, atol=tolerance)
    assert not any(entry.changed for entry in gr.run(model, passes).passes)
    return model, skips


def computing_ops(model):
    """How many nodes there are of each op that computes something."""
    counts = Counter(node.op for graph in model.graphs for node in graph)
    return {op: n for op, n in counts.items() if op not in ("Const", "Identity", "Placeholder")}

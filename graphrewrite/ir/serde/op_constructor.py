"""Workarounds for `tf.saved_model.load` in TensorFlow 2.22, on a model without an object graph.

It copies the top graph through Python's op constructor, which changes two things. `mul` and `Mul`
are one name to it, and the suffix that one of them gets can displace an output. And it drops a
control edge beside a data edge, although only that edge orders all of a call that is inlined.
"""

from __future__ import annotations

import itertools

from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.node_facts import is_known_by_name


def survives_copying(graph: Graph) -> bool:
    return not (_case_conflicts(graph) or _dropped_control_edges(graph))


def prepare_for_copying(graph: Graph) -> None:
    for control, waiter in _dropped_control_edges(graph):
        between = graph.add("NoOp", name=f"{waiter.name}/after", control_inputs=[control])
        waiter.add_control_inputs([between])
        waiter.remove_control_inputs([control])
    taken, suffixes = {node.name.lower() for node in graph}, itertools.count(1)
    for node in _case_conflicts(graph):
        names = (f"{node.name}_{suffix}" for suffix in suffixes)
        node.name = next(name for name in names if name.lower() not in taken)
        taken.add(node.name.lower())


def _dropped_control_edges(graph: Graph) -> list[tuple[Node, Node]]:
    return [
        (control, waiter)
        for waiter in graph
        for control in waiter.control_inputs
        if any(value.node is control for value in waiter.inputs)
        and (Call.of(control) or Call.of(waiter))
    ]


def _case_conflicts(graph: Graph) -> list[Node]:
    """The nodes that can be renamed, and whose names differ from another only in case."""
    seen, conflicts = set(), []
    for node in sorted(graph.nodes, key=is_known_by_name, reverse=True):
        if (name := node.name.lower()) in seen and not is_known_by_name(node):
            conflicts.append(node)
        seen.add(name)
    return conflicts

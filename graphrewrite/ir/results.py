"""Keeps a function from returning one tensor twice where that breaks a loader."""

from __future__ import annotations

from graphrewrite.ir.changes import Changes
from graphrewrite.ir.function import Function
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.node import RESULT
from graphrewrite.ir.value import Value


def needs_distinct_results(graph: Graph) -> bool:
    """`tf.saved_model.load` names results by tensor, and a call by op name reads them by name."""
    return isinstance(graph, Function) and any(call.op == graph.name for call in graph.callers)


def separate_results(changes: Changes) -> None:
    """Gives an Identity to each such result that edits have made a repeat of another."""
    for graph in dict.fromkeys(node.graph for node in changes.changed if node.op == RESULT):
        if isinstance(graph, Function) and needs_distinct_results(graph):
            _separate(graph)


def _separate(function: Function) -> None:
    latest: dict[Value, Value] = {}  # A chain, so that no Identity duplicates another.
    for result, value in zip(function._results, function.results, strict=True):
        if value in latest and value.dtype is not None:
            result._rewire(0, function.add("Identity", [latest[value]]).outputs[0])
        latest[value] = result.inputs[0]

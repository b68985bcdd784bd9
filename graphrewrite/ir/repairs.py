"""Mends what any pass may leave, and is valid, but that TensorFlow cannot load or run."""

from __future__ import annotations

from graphrewrite.ir import ops
from graphrewrite.ir.changes import Changes
from graphrewrite.ir.function import Function
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.node import RESULT
from graphrewrite.ir.value import Value


def repair(changes: Changes) -> None:
    _separate_results(changes)
    _separate_device_indices(changes)


def needs_distinct_results(graph: Graph) -> bool:
    """`tf.saved_model.load` names results by tensor, and a call by op name reads them by name."""
    return isinstance(graph, Function) and any(call.op == graph.name for call in graph.callers)


def _separate_results(changes: Changes) -> None:
    """Gives an Identity to each such result that edits have made a repeat of another."""
    for graph in dict.fromkeys(node._graph for node in changes.changed if node._op == RESULT):
        if isinstance(graph, Function) and needs_distinct_results(graph):
            _separate(graph)


def _separate(function: Function) -> None:
    latest: dict[Value, Value] = {}  # A chain, so that no Identity duplicates another.
    for result, value in zip(function._results, function.results, strict=True):
        if value in latest and value.dtype is not None:
            result._rewire(0, function.add("Identity", [latest[value]]).outputs[0])
        latest[value] = result.inputs[0]


def _separate_device_indices(changes: Changes) -> None:
    """Grappler folds a DeviceIndex for each Case that reads it, and crashes at the second."""
    for graph in dict.fromkeys(node._graph for node in (*changes.added, *changes.changed)):
        for index in graph.find("DeviceIndex"):
            uses = [use for value in index.outputs for use in value.uses if use[0].op in ops.CASES]
            for case, slot in [] if index.can_be_fed else uses[1:]:
                case.set_input(slot, graph.copy([index])[index].outputs[0])

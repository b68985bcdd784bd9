"""Removes the nodes and functions that nothing needs."""

from __future__ import annotations

from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.liveness import live_nodes
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.model import Model


def remove_dead_code(model: Model) -> None:
    """Removes the nodes and functions that nothing needs, and leaves signatures as they are."""
    effects = Effects.of(model)
    remove_dead_nodes(model.graph, effects)
    _remove_dead_functions(model)
    if sum(remove_dead_nodes(function, effects) for function in model.functions.values()):
        _remove_dead_functions(model)


def remove_dead_nodes(graph: Graph, effects: Effects) -> int:
    live = live_nodes(graph, effects)
    dead = [node for node in graph.nodes if node not in live]
    for node in dead:
        for group in node.control_consumers:  # A group of initializers outlives some members.
            if group in live:
                group.remove_control_inputs([node])
    graph.remove(*dead, drop_bookkeeping=True)
    return len(dead)


def _remove_dead_functions(model: Model) -> None:
    reachable = set(model.functions.reachable())
    model.functions.remove(*(f for f in model.functions.values() if f not in reachable))

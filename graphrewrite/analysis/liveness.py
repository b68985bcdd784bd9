"""Which nodes a model needs."""

from __future__ import annotations

from collections.abc import Iterable

from graphrewrite import ops
from graphrewrite.analysis.effects import Effects, loose_effects
from graphrewrite.analysis.state import identity_of, makes_handle, state_touched_by
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.traversal import ancestors

_INITIALIZERS = ops.TABLE_INITIALIZERS | {"InitializeTableFromDataset", "MakeIterator"}


def live_nodes(graph: Graph, effects: Effects) -> dict[Node, None]:
    """What is named or returned, what that needs, and the effects that nothing waits for."""
    roots = [node for node in graph.nodes if node.named_by]
    if isinstance(graph, Function):
        roots += [*(value.node for value in graph.results), *graph.control_outputs]
        roots += loose_effects(graph, effects)
    live = needed_by(roots)
    if graph is graph.model.graph and graph.model.kind == "graph_def":
        return _with_initializers(graph, live)
    return live


def needed_by(roots: Iterable[Node]) -> dict[Node, None]:
    """`roots`, their ancestors, and the nodes whose colocation decides where any of these runs."""
    places: dict[Node, bool] = {}

    def decides_place(anchor: Node) -> bool:
        if anchor not in places:
            group = (anchor, *anchor.colocated_nodes)
            places[anchor] = bool(anchor.colocated_with or any(node.device for node in group))
        return places[anchor]

    def step(node: Node) -> list[Node]:
        return [*producers(node), *filter(decides_place, node.colocated_with)]

    return dict.fromkeys(ancestors(roots, step))


def _with_initializers(graph: Graph, live: dict[Node, None]) -> dict[Node, None]:
    """A bare graph has nowhere to name its initializers, so they are recognized by their ops."""
    candidates = [*graph.find(*_INITIALIZERS)]
    if assignments := [*graph.find(*ops.ASSIGNMENTS)]:
        fed = ancestors(graph.find("Placeholder"), lambda node: node.consumers)
        candidates += [node for node in assignments if node not in fed]
    by_state: dict[object, list[Node]] = {}
    for node in candidates:
        for state in state_touched_by(node):
            by_state.setdefault(identity_of(state), []).append(node)
    all_initializers = set(candidates)

    def step(node: Node) -> list[Node]:
        found = by_state.pop(identity_of(node), []) if makes_handle(node) else []
        return [*producers(node), *found]

    if not by_state:
        return live
    live = needed_by(ancestors(live, step))
    # Users run these by the name of their group, such as `init_all_tables`.
    groups = [
        node
        for node in graph.find("NoOp")
        if all_initializers.issuperset(node.control_inputs)
        and any(member in live for member in node.control_inputs)
    ]
    return live | dict.fromkeys(groups)

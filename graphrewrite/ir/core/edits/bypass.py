"""`Graph.forward`: turns nodes into Identities of other values, and keeps what they waited for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.edits.replace import only_enters_a_constant, waits_for_its_edges
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph


def forward(graph: Graph, replacements: Mapping[Node, Sequence[Value]]) -> None:
    for node, values in replacements.items():
        if len(values) != len(node.outputs):
            raise EditError(f"'{node.name}' has {len(node.outputs)} outputs, not {len(values)}")
    sources = [value.node for values in replacements.values() for value in values]

    @functools.cache
    def before_any() -> Container[Node]:
        return ancestors(sources, lambda n: n.producers if waits_for_its_edges(n) else ())

    # Nothing is removed before the end, since one edit may leave the node of another unused.
    bypassed = [_forward(graph, node, values, before_any) for node, values in replacements.items()]
    graph.remove_unused(node for nodes in bypassed for node in nodes)


def _forward(
    graph: Graph, node: Node, values: Sequence[Value], upstream: Callable[[], Container[Node]]
) -> list[Node]:
    """Returns the nodes that may now be unused."""
    # Most edits drop no more than a constant, and need not search the graph.
    near = {value.node for value in values}
    is_local = all(p in near or (p.op == "Const" and not p.producers) for p in node.producers)
    done = near if is_local else upstream()

    def is_bypassed(other: Node) -> bool:
        is_inert = (other.is_pure and not other.can_be_fed) or only_enters_a_constant(other)
        return other is node or (is_inert and other not in done)

    def is_needed(other: Node) -> bool:
        return other in graph and other not in done and not is_bypassed(other)

    bypassed = ancestors([node], lambda other: filter(is_bypassed, other.producers))
    controls = [control for other in bypassed for control in other.control_inputs]
    waits = [
        control
        for control in controls
        if not (is_bypassed(control) or (control.is_pure and control in done))
    ]
    inputs = [v for other in bypassed for v in other.inputs if is_needed(v.node)]
    node.become(ops.forwarding_op(len(values)), values)
    node.control_inputs = (*waits, *graph.control_edges_for(inputs))
    node.colocated_with = ()  # A gather is colocated with its table, and would keep it alive.
    return [other for other in bypassed if other is not node]

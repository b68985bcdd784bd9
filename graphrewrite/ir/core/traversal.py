"""Walks along edges."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import TYPE_CHECKING, Any, TypeVar

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node, forward_producers, producers

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph


_T = TypeVar("_T")


def ancestors(
    nodes: Iterable[_T], step: Callable[[_T], Iterable[_T]] | None = None
) -> KeysView[_T]:
    """`nodes` and all that they depend on through data and control edges, as an ordered set.

    `step` gives the nodes to go on to from one, for a walk along other edges, or over values.
    """
    if not isinstance(nodes, Iterable):
        raise EditError(f"{nodes!r} is not a list of nodes; write it in brackets")
    found = dict.fromkeys(nodes)
    pending = list(found)
    following: Callable[[Any], Iterable[Any]] = step or producers
    if pending and step is None and not isinstance(pending[0], Node):
        raise EditError(f"{pending[0]!r} is not a node; for a value, write `value.node`")
    while pending:
        for node in following(pending.pop()):
            if node not in found:
                found[node] = None
                pending.append(node)
    return found.keys()


def sort_nodes(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes that can be put in order, in order; and those on or behind a cycle."""
    unsorted = dict.fromkeys(graph.nodes)
    ordered = []
    # Most graphs are stored nearly in order. A node that comes too early is queued behind a
    # producer, with its position and the producers that it has yet to look at.
    parked: dict[Node, list[tuple[int, Node, Iterator[Node]]]] = {}
    for position, node in enumerate(graph.nodes):
        ready = [(position, node, iter(forward_producers(node)))]
        while ready:
            _, current, rest = entry = heapq.heappop(ready)
            for producer in rest:
                if producer in unsorted:
                    parked.setdefault(producer, []).append(entry)
                    break
            else:
                del unsorted[current]
                ordered.append(current)
                for follower in parked.pop(current, ()):
                    heapq.heappush(ready, follower)
    return ordered, list(unsorted)

"""Walks along edges."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from graphrewrite.ir.core.node import Node, forward_producers, producers

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph


def ancestors(
    roots: Iterable[Node], step: Callable[[Node], Iterable[Node]] = producers
) -> dict[Node, None]:
    """`roots` and every node that `step` leads to from them, as an ordered set."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for node in step(pending.pop()):
            if node not in found:
                found[node] = None
                pending.append(node)
    return found


def topological_order(graph: Graph) -> list[Node]:
    """Producers before consumers, and otherwise as stored. A loop's back edges do not count.

    Nodes on or behind any other cycle come last.
    """
    ordered, stuck = sort_nodes(graph)
    return ordered + stuck


def sort_nodes(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes that can be put in order, in order; and those that a cycle holds up."""
    unsorted = dict.fromkeys(graph.nodes)
    ordered = []
    # Most graphs are stored nearly in order. A node that comes too early is parked behind a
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

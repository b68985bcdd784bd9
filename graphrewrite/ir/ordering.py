"""Walks along edges."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from graphrewrite.ir import ops
from graphrewrite.ir.node import Node

if TYPE_CHECKING:
    from graphrewrite.ir.graph import Graph


def producers(node: Node) -> list[Node]:
    """The far end of every data and control edge into `node`."""
    return [*(value._node for value in node._inputs), *node._control_inputs]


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
    nodes = graph.nodes
    position = {node: index for index, node in enumerate(nodes)}
    waiting = [0] * len(nodes)
    followers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        is_merge = node._op in ops.MERGES
        for producer in producers(node):
            if producer in position and not (is_merge and producer._op in ops.NEXT_ITERATIONS):
                waiting[index] += 1
                followers[position[producer]].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return ordered, [node for node, count in zip(nodes, waiting, strict=True) if count]

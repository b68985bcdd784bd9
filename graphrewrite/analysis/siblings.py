"""Which nodes could be computed as one."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Hashable, Sequence

from graphrewrite import ops
from graphrewrite.ir.core.node import Node


def group_siblings(nodes: Collection[Node]) -> list[list[Node]]:
    """Groups, of one graph's nodes, in which each runs whenever another does and needs no other.

    A node in or behind TF1 control flow is in none.
    """
    order = next(iter(nodes)).graph.sorted() if nodes else []
    sinks, depths = _sinks(order), _depths(order, set(nodes))
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        if depths[node] is not None:
            groups.setdefault((sinks[node], depths[node]), []).append(node)
    return list(groups.values())


def _sinks(order: Sequence[Node]) -> dict[Node, int]:
    """For each node, a bit for each fetch, feed and back edge that it leads to."""
    sinks: dict[Node, int] = {}
    bits = (1 << number for number in itertools.count())
    for node in reversed(order):
        # What lies before a fed node may not run, whatever lies behind it.
        if node.can_be_fed or node.op in ops.NEXT_ITERATIONS:
            sinks[node] = next(bits) if node.inputs else 0
            continue
        sinks[node] = next(bits) if node.is_pinned or not node.users else 0
        for user in node.users:
            if user not in sinks:  # A function's result.
                sinks[user] = next(bits)
            sinks[node] |= sinks[user]
    return sinks


def _depths(order: Sequence[Node], counted: Container[Node]) -> dict[Node, int | None]:
    """The most counted nodes on any path to each node; None where it may be dead or in a loop."""
    depths: dict[Node, int | None] = {}
    for node in order:
        before = [depths.get(producer, 0) for producer in node.producers]
        if node.op in ops.V1_CONTROL_FLOW or None in before:
            depths[node] = None
        else:
            depths[node] = max(filter(None, before), default=0) + (node in counted)
    return depths

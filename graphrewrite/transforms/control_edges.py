"""Walks and edits that take control edges into account."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.core.node import Node


def users(node: Node) -> list[Node]:
    """The nodes that read a node or wait for it."""
    return [*node.consumers, *node.control_consumers]


def move_waiters(node: Node, to: Sequence[Node]) -> None:
    """Makes the nodes that wait for `node` wait for those in `to` instead."""
    for waiter in node.control_consumers:
        if waiter not in to:
            waiter.add_control_inputs(to)
            waiter.remove_control_inputs([node])

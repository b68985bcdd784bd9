"""Moves control edges."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.core.node import Node


def move_waiters(node: Node, to: Sequence[Node]) -> None:
    """Makes the nodes that wait for `node` wait for those in `to` instead."""
    for waiter in node.control_consumers:
        if waiter not in to:
            waiter.add_control_inputs(to)
            waiter.remove_control_inputs([node])

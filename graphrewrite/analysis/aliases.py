"""All the values that hold one tensor, across calls, branches and loops."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.forwarding import forwarded_from, forwarded_to, has_hidden_callers
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import is_fetched
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS

Direction: TypeAlias = Literal["both", "forward", "backward"]


@dataclass(frozen=True)
class Aliases:
    """Values that may hold one tensor, since nodes, calls and loops only hand it on."""

    values: tuple[Value, ...]
    """All of them, the nearest first."""
    _direction: Direction

    @functools.cached_property
    def sources(self) -> tuple[Value, ...]:
        """Those that are computed or fed."""
        return tuple(v for v in self.values if v.node.can_be_fed or not forwarded_from(v))

    @functools.cached_property
    def uses(self) -> tuple[tuple[Node, int], ...]:
        """The nodes that do more than hand one on, each with the position among its inputs."""
        return tuple(use for v in self.values for use in v.uses if forwarded_to(*use) is None)

    @functools.cached_property
    def escapes(self) -> bool:
        """Whether the tensor may come from, or go to, a place that the graph does not show.

        That is a feed, a fetch, or a function's caller that is no call, conditional or loop.
        """
        is_unseen = functools.cache(_is_unseen)
        comes = (v.node.can_be_fed or is_unseen(v.node) for v in self.values)
        goes = (is_fetched(v) or any(map(is_unseen, v.consumers)) for v in self.values)
        return (self._direction != "forward" and any(comes)) or (
            self._direction != "backward" and any(goes)
        )


def aliases_of(value: Value, direction: Direction = "both") -> Aliases:
    found = {value: None}
    pending = [value]
    for current in pending:
        near = []
        if direction != "forward" and not current.node.can_be_fed:
            near += forwarded_from(current)
        for node, slot in current.uses if direction != "backward" else ():
            near += forwarded_to(node, slot) or ()
        for other in near:
            if other not in found:
                found[other] = None
                pending.append(other)
    return Aliases(tuple(found), direction)


def _is_unseen(node: Node) -> bool:
    if node.op in (ops.ARGUMENT, ops.RESULT) and isinstance(node.graph, Function):
        return has_hidden_callers(node.graph)
    call = Call.of(node)
    return call is not None and any(API_IMPLEMENTS in f.attrs for f in call.functions)

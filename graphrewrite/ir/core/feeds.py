"""Keeps edits from routing around an inner tensor that a caller may feed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph

_MAX_SEARCHED = 64  # Keeps an edit cheap in a pass that has added a whole function's nodes.


class Feeds:
    """The fed nodes that lie downstream of each node of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._fed_after: dict[Node, list[Node]] | None = None  # Only a filter, so it may be stale.

    def reset(self) -> None:
        self._fed_after = None

    def check_not_bypassed(self, reader: Node, old: Sequence[Value], new: Sequence[Value]) -> None:
        """Refuses to swap inputs that come through a fed node for ones from before it."""
        fed_after = self._index()
        for source in self._sources(new) if fed_after else ():
            for fed in fed_after.get(source, ()):
                if fed is reader or fed in fed_after.get(reader, ()) or fed._is_removed:
                    continue
                if fed.can_be_fed and _leads_to(fed, old) and not _leads_to(fed, new):
                    raise EditError(f"'{fed._name}' can be fed, so it cannot be bypassed")

    def _sources(self, values: Sequence[Value]) -> list[Node]:
        """The producers of `values`, and what they read if they were built for this edit."""
        added = self._graph._journal.records[-1].added
        nodes = [value._node for value in values]
        for node in nodes:
            if node in added and len(nodes) < _MAX_SEARCHED:
                nodes += _data_producers(node)
        return nodes

    def _index(self) -> dict[Node, list[Node]]:
        if self._fed_after is None:
            self._fed_after = {}
            graph = self._graph
            for fed in dict.fromkeys((*graph.find("PlaceholderWithDefault"), *graph._references)):
                if fed._inputs and fed.can_be_fed:
                    for node in ancestors(_data_producers(fed), _data_producers):
                        self._fed_after.setdefault(node, []).append(fed)
        return self._fed_after


def _leads_to(node: Node, values: Sequence[Value]) -> bool:
    sources = [value.source._node for value in values]
    return node in sources or node in ancestors(sources, _data_producers)


def _data_producers(node: Node) -> list[Node]:
    return [value._node for value in node._inputs]

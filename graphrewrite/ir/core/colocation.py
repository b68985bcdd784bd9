"""The `_class` constraints of one graph, as references in both directions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import COLOCATION
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ops import MISSING

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph

_PREFIX = "loc:@"


class Colocation:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._anchors: dict[Node, list[Node]] = {}
        self._followers: dict[Node, dict[Node, None]] = {}

    def read(self, node: Node) -> None:
        names = [e.removeprefix(_PREFIX) for e in _entries(node) if e.startswith(_PREFIX)]
        self._link(node, [self._graph._resolve_name(name) for name in names])

    def anchors(self, node: Node) -> tuple[Node, ...]:
        # TF1 often ties a node to itself, and a body may be tied to a node outside it.
        anchors = self._anchors.get(node)
        return tuple(a for a in anchors if a is not node and a._op != MISSING) if anchors else ()

    def followers(self, node: Node) -> tuple[Node, ...]:
        followers = self._followers.get(node)
        return tuple(other for other in followers if other is not node) if followers else ()

    def is_anchor(self, node: Node) -> bool:
        followers = self._followers.get(node, ())
        return len(followers) > (node in followers)

    def missing_anchors(self, node: Node) -> list[Node]:
        return [anchor for anchor in self._anchors.get(node, ()) if anchor._op == MISSING]

    def set(self, node: Node, anchors: Iterable[Node]) -> None:
        anchors = list(dict.fromkeys(anchors))
        if anchors != self._anchors.get(node, []):
            self.forget(node)
            self._link(node, anchors)
            self.write(node)

    def move_followers(self, old: Node, new: Node | None) -> None:
        for follower in self.followers(old):
            anchors = (new if anchor is old else anchor for anchor in self._anchors[follower])
            self.set(follower, [anchor for anchor in anchors if anchor is not None])

    def renamed(self, node: Node) -> None:
        for follower in self._followers.get(node, ()):
            self.write(follower)

    def forget(self, node: Node) -> None:
        for anchor in self._anchors.pop(node, ()):
            del self._followers[anchor][node]

    def write(self, node: Node) -> None:
        entries = [entry for entry in _entries(node) if not entry.startswith(_PREFIX)]
        entries += [_PREFIX + anchor._name for anchor in self._anchors.get(node, ())]
        node._store_attr(COLOCATION, encode(COLOCATION, entries) if entries else None)

    def _link(self, node: Node, anchors: list[Node]) -> None:
        self._anchors[node] = list(dict.fromkeys(anchors))
        for anchor in anchors:
            self._followers.setdefault(anchor, {})[node] = None


def _entries(node: Node) -> list[str]:
    attrs = node._proto.attr
    entries = attrs[COLOCATION].list.s if COLOCATION in attrs else ()
    return [entry.decode("utf-8", "replace") for entry in entries]

"""Pairs the functions of two models, whose names may differ in their numbers.

A wrong guess here can only make equal models look different: whatever is paired is compared in
full afterwards, and each name has at most one partner.
"""

from __future__ import annotations

import hashlib
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.serde.canonical_model import (
    FUNCTION,
    CanonicalModel,
    Mention,
    Traits,
    function_stem,
)

Sites = dict[tuple[str, str], tuple[Mention, ...]]  # By node and trait.


@dataclass(frozen=True)
class Outline:
    digest: bytes
    """A hash of the graph's canonical form, in which function names have no numbers."""
    sites: Sites


class Side:
    """One of the two models."""

    def __init__(self, traits: CanonicalModel) -> None:
        self.traits = traits
        self.model = traits.model
        self.outlines = {graph.name: self._outline(graph) for graph in self.model.graphs}
        self.objects = traits.of_objects()
        self.partners: dict[Mention, Mention] = {}

    def unpaired(self) -> list[str]:
        return [n for n in self.model.functions if Mention(FUNCTION, n) not in self.partners]

    def nodes_by_name(self, graph: Graph) -> dict[str, Node]:
        """All nodes, even in a broken graph where two have one name."""
        nodes: dict[str, Node] = {}
        for position, node in enumerate(graph.nodes):
            name = self.traits.name_of(node)
            nodes[f"{name} (node {position})" if name in nodes else name] = node
        return nodes

    def _outline(self, graph: Graph) -> Outline:
        digest, sites = hashlib.sha256(), {}
        for name, traits in self._parts(graph):
            digest.update(ascii((name, [(key, t.form) for key, t in traits.items()])).encode())
            sites.update({(name, key): t.mentions for key, t in traits.items() if t.mentions})
        return Outline(digest.digest(), sites)

    def _parts(self, graph: Graph) -> Iterator[tuple[str, Traits]]:
        if isinstance(graph, Function):
            yield "", self.traits.of_function(graph)
        for name, node in sorted(self.nodes_by_name(graph).items()):
            yield name, self.traits.of_node(node)


def pair_up(a: Side, b: Side) -> None:
    """Fills in the `partners` of both sides.

    Functions that are named at the same place of paired graphs are partners. Those that nothing
    leads to are paired by content, and failing that by name.
    """
    pairing = _Pairing(a, b)
    pairing.follow(a.outlines[""].sites, b.outlines[""].sites)
    pairing.follow(*({("", k): t.mentions for k, t in side.objects.items()} for side in (a, b)))
    pairing.settle()
    if not (a.unpaired() and b.unpaired()):
        return
    deep = {side: _deep_digests(side) for side in (a, b)}
    keys: list[Callable[[Side, str], Hashable]] = [
        lambda side, name: (function_stem(name), deep[side][name]),
        lambda side, name: (function_stem(name), side.outlines[name].digest),
        lambda side, name: name,
        lambda side, name: function_stem(name),
    ]
    orders = {side: _callers_first(side) for side in (a, b)}
    for key in keys:
        candidates: dict[Hashable, deque[Mention]] = {}
        for name in orders[b]:
            candidates.setdefault(key(b, name), deque()).append(Mention(FUNCTION, name))
        for name in orders[a]:
            ours, queue = Mention(FUNCTION, name), candidates.get(key(a, name))
            while queue and ours not in a.partners:
                pairing.pair(ours, queue.popleft())
            pairing.settle()


class _Pairing:
    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self._equal: deque[tuple[Mention, Mention]] = deque()
        self._unequal: deque[tuple[Mention, Mention]] = deque()

    def follow(self, ours: Sites, theirs: Sites) -> None:
        for site, mentions in ours.items():
            for one, other in zip(mentions, theirs.get(site, ()), strict=False):
                if one.kind == other.kind:
                    self._propose(one, other)

    def settle(self) -> None:
        while self._equal or self._unequal:
            self.pair(*(self._equal or self._unequal).popleft())

    def pair(self, one: Mention, other: Mention) -> None:
        a, b = self._a, self._b
        if one not in a.partners and other not in b.partners:
            a.partners[one], b.partners[other] = other, one
            if one.kind == FUNCTION:
                self.follow(a.outlines[one.name].sites, b.outlines[other.name].sites)

    def _propose(self, one: Mention, other: Mention) -> None:
        if one.kind != FUNCTION:
            self._equal.append((one, other))
        elif function_stem(one.name) != function_stem(other.name):
            pass
        elif self._is_same(one.name, other.name):
            self._equal.append((one, other))
        # Where a call was pointed at an edited copy, the original is still there.
        elif not (self._is_same(one.name, one.name) or self._is_same(other.name, other.name)):
            self._unequal.append((one, other))

    def _is_same(self, ours: str, theirs: str) -> bool:
        one, other = self._a.outlines.get(ours), self._b.outlines.get(theirs)
        return one is not None and other is not None and one.digest == other.digest


def _deep_digests(side: Side) -> Mapping[str, bytes]:
    """Digests that take in what a function calls, unless that is recursive."""
    digests = {name: outline.digest for name, outline in side.outlines.items()}
    calls = CallGraph(side.model)
    for graph in calls.callees_first():
        callees = sorted((n.name, digests[f.name]) for n, f in calls.calls_in(graph))
        digests[graph.name] = hashlib.sha256(
            ascii((digests[graph.name], callees)).encode()
        ).digest()
    return digests


def _callers_first(side: Side) -> list[str]:
    """What nothing mentions comes first; then as numbered, which is the order of tracing."""
    sites = (site for outline in side.outlines.values() for site in outline.sites.values())
    mentioned = {mention.name for site in sites for mention in site}

    def rank(name: str) -> tuple[bool, list[str], str]:
        return name in mentioned, [n.zfill(20) for n in re.findall("[0-9]+", name)], name

    return sorted(side.unpaired(), key=rank)

"""Before-and-after sketches of the places that passes change."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.ops import CONTROL_RESULT, RESULT
from graphrewrite.views.drawing.sketch import (
    Edge,
    EdgeKind,
    Mark,
    Sketch,
    Vertex,
    edge_kind,
    edge_label,
    vertex_of,
)

_MAX_PLACES = 3
_MAX_EDITED: dict[Mark, int] = {"changed": 5, "removed": 12, "added": 10}
_MAX_CONTEXT = 6
_MAX_NEIGHBOURS = 3  # Of one edited node, on each side.
_HUB = 12  # A node with more edited neighbours does not make them all one place.


@dataclass(frozen=True, kw_only=True)
class Place:
    function: str
    before: Sketch
    after: Sketch
    edited: int
    is_cut: bool  # Only some of the edited nodes are drawn.
    alike: int  # How many other places involve the same ops.


class _Snapshot(NamedTuple):
    """A node as it was at some time."""

    vertex: Vertex
    inputs: tuple[tuple[Node, EdgeKind, str], ...]


class PlaceRecorder:
    """Keeps a snapshot of each node, to show what an edit replaced."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._snapshots = {graph: _snapshots_of(graph) for graph in model.graphs}

    @contextlib.contextmanager
    def watching(self, places: list[Place]) -> Iterator[None]:
        """Adds the commonest kinds of place that are edited inside the block to `places`."""
        with recording(self._model) as changes:
            yield
        if changes:
            places += self._compare(changes)

    def _compare(self, changes: Changes[Node]) -> list[Place]:
        touched: dict[Graph, list[Node]] = {}
        for node in (*changes.changed, *changes.added):
            touched.setdefault(node.graph, []).append(node)
        old, self._snapshots = self._snapshots, {}
        kinds: dict[object, list[tuple[Graph, dict[Node, Mark]]]] = {}
        for graph in self._model.graphs:
            before = old.get(graph)
            if before is None:
                self._snapshots[graph] = _snapshots_of(graph)
                continue
            after = self._snapshots[graph] = {n: c for n, c in before.items() if not n.is_removed}
            after |= {
                node: _snapshot(node) for node in touched.get(graph, ()) if not node.is_removed
            }
            marks: dict[Node, Mark] = {node: "removed" for node in before if node not in after}
            for node in touched.get(graph, ()):
                if node in after:
                    marks[node] = "changed" if node in before else "added"
            for place in _connected(marks, before, after):
                kind = frozenset(
                    (node.op, mark) for node, mark in place.items() if mark != "changed"
                )
                kinds.setdefault(kind or next(iter(place)).op, []).append((graph, place))
        places = []
        for found in sorted(kinds.values(), key=_weight, reverse=True)[:_MAX_PLACES]:
            graph, marks = min(found, key=lambda place: "_traced_" in place[0].name)  # No saver.
            places.append(
                _place(graph, marks, old[graph], self._snapshots[graph], alike=len(found) - 1)
            )
        return places


def _weight(found: list[tuple[Graph, dict[Node, Mark]]]) -> tuple[int, int]:
    marks = [mark for _, place in found for mark in place.values()]
    return len(marks) - marks.count("changed"), len(marks)


def _snapshots_of(graph: Graph) -> dict[Node, _Snapshot]:
    nodes = dict.fromkeys(graph.nodes)
    if isinstance(graph, Function):
        nodes |= dict.fromkeys(value.node for value in graph.arguments)
        nodes |= dict.fromkeys(
            end for node in list(nodes) for end in _readers(node) if end not in nodes
        )
    return {node: _snapshot(node) for node in nodes}


def _readers(node: Node) -> tuple[Node, ...]:
    return (*node.consumers, *node.control_consumers)


def _snapshot(node: Node) -> _Snapshot:
    vertex = vertex_of(node)
    if node.op in (RESULT, CONTROL_RESULT):
        vertex = replace(vertex, role="port", title="result" if node.op == RESULT else "effects")
    data = ((value.node, edge_kind(value), edge_label(value)) for value in node.inputs)
    return _Snapshot(vertex, (*data, *((other, "control", "") for other in node.control_inputs)))


def _connected(
    marks: Mapping[Node, Mark], before: Mapping[Node, _Snapshot], after: Mapping[Node, _Snapshot]
) -> Iterator[dict[Node, Mark]]:
    """The edited nodes in groups that data edges or names join, each from its start outwards."""
    neighbours: dict[Node, dict[Node, None]] = {node: {} for node in marks}
    by_name: dict[str, Node] = {}
    for node in marks:
        snapshots = [side[node] for side in (before, after) if node in side]
        others = [
            other for card in snapshots for other, kind, _ in card.inputs if kind != "control"
        ]
        for other in (by_name.setdefault(node.name, node), *others):
            if other in marks and other is not node:
                neighbours[node][other] = neighbours[other][node] = None
    # A node with many edited neighbours can be in many places, but does not join them.
    hubs = {node for node in marks if len(neighbours[node]) > _HUB}
    placed: set[Node] = set()
    # A changed node is on both sides, so what is near it has a counterpart.
    for start in sorted(marks, key=lambda node: (node in hubs, marks[node] != "changed")):
        if start not in placed:
            found, own = [start], {start}
            for node in found:
                new = [] if node in hubs else [n for n in neighbours[node] if n not in own]
                found += new
                own.update(new)
            placed |= own
            yield {node: marks[node] for node in found}


def _place(
    graph: Graph,
    marks: Mapping[Node, Mark],
    before: Mapping[Node, _Snapshot],
    after: Mapping[Node, _Snapshot],
    *,
    alike: int,
) -> Place:
    edited: dict[Node, Mark] = {}
    for mark, limit in _MAX_EDITED.items():
        edited |= dict.fromkeys(islice((n for n in marks if marks[n] == mark), limit), mark)
    context: dict[Node, None] = {}
    for node in edited:
        sources = (
            other
            for side in (after, before)
            if node in side
            for other, kind, _ in side[node].inputs
            if kind != "control"
        )
        for near in (sources, () if node.is_removed else node.consumers):
            context |= dict.fromkeys(islice((n for n in near if n not in marks), _MAX_NEIGHBOURS))
    shown = [*edited, *islice(context, _MAX_CONTEXT)]
    return Place(
        function=graph.name,
        before=_sketch(shown, before, edited),
        after=_sketch(shown, after, edited),
        edited=len(marks),
        is_cut=len(edited) < len(marks),
        alike=alike,
    )


def _sketch(
    nodes: Collection[Node], snapshots: Mapping[Node, _Snapshot], marks: Mapping[Node, Mark]
) -> Sketch:
    present = [node for node in nodes if node in snapshots]
    vertices = {node: replace(snapshots[node].vertex, mark=marks.get(node, "")) for node in present}
    edges = dict.fromkeys(
        Edge(vertices[source], vertices[node], kind, label)
        for node in present
        for source, kind, label in snapshots[node].inputs
        if source in vertices
    )
    joined = {end for edge in edges for end in (edge.source, edge.target)}
    return Sketch(vertices=[v for v in vertices.values() if v.mark or v in joined], edges=[*edges])

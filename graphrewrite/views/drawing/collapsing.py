"""Makes a large sketch readable by drawing whole name scopes and functions as single vertices."""

from __future__ import annotations

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphrewrite.display import counted
from graphrewrite.views.drawing.sketch import Box, Edge, Sketch, Vertex, boxes_around
from graphrewrite.views.words import shortened

DEFAULT_MAX_VERTICES = 100
_EDGES_PER_VERTEX = 3  # With many more, a drawing is unreadable and its layout takes minutes.
_LARGE_SHARE = 1 / 10  # A group with this much of all is opened even if its peers are not.
_MAX_SCOPES = 24
_RUNS = 16
_WEIGHT_READS = ("Identity", "ReadVariableOp")
_NOTABLE_OP = re.compile("Conv|MatMul|Einsum|Pool|Norm|Softmax|Relu|Gather|LSTM|RNN|While|Xla")

_Path = tuple[str | Box, ...]


@dataclass(eq=False)
class _Group:
    """Vertices whose paths agree in the first `depth` steps; or else a bundle of such groups."""

    members: list[Vertex]
    depth: int
    title: str = ""
    is_scope: bool = False
    bundled: list[_Group] = field(default_factory=list)
    children: list[_Group] | None = None  # Set when it is opened.


def collapsed(sketch: Sketch, max_vertices: int = DEFAULT_MAX_VERTICES) -> Sketch:
    """The sketch in as much detail as `max_vertices` allows."""
    max_edges, result = _EDGES_PER_VERTEX * max_vertices, _without_many_control_edges(sketch)
    if len(result.vertices) <= max_vertices and len(result.edges) <= max_edges:
        return result
    max_vertices = max_vertices * 2 // 3  # A group takes more room than a node.
    collapser = _Collapser(result, max_vertices)
    while (
        len((result := _without_many_control_edges(collapser.collapse(max_vertices))).edges)
        > max_edges
    ):
        if max_vertices <= 2:
            break
        max_vertices = min(max_vertices, len(result.vertices)) * 2 // 3
    note = f"{counted(len(sketch.vertices), 'node')}, collapsed"
    return replace(result, caption=", ".join(filter(None, (sketch.caption, note))))


def _without_many_control_edges(sketch: Sketch, most: int = 6) -> Sketch:
    """A node with many control inputs gets their number as a label, in place of the edges."""
    waits = Counter(edge.target for edge in sketch.edges if edge.kind == "control")
    new = {v: replace(v, detail=f"waits for {n:,} others") for v, n in waits.items() if n > most}
    edges = (
        [
            edge._replace(
                source=new.get(edge.source, edge.source), target=new.get(edge.target, edge.target)
            )
            for edge in sketch.edges
            if not (edge.kind == "control" and edge.target in new)
        ]
        if new
        else sketch.edges
    )
    return replace(sketch, vertices=[new.get(v, v) for v in sketch.vertices], edges=edges)


class _Collapser:
    def __init__(self, sketch: Sketch, max_vertices: int) -> None:
        self._sketch = sketch
        self._box_paths: dict[Box | None, _Path] = {None: ()}
        self._paths = {vertex: self._path(vertex) for vertex in sketch.vertices}
        ports = [v for v in sketch.vertices if v.role == "port" and v.box is None]
        self._apart = ports if len(ports) <= max_vertices // 4 else []
        self._apart += [v for v in sketch.vertices if v.mark == "focus" and v not in self._apart]
        self._group_weights_with_readers()

    def collapse(self, max_vertices: int) -> Sketch:
        apart = set(self._apart)
        root = _Group([v for v in self._sketch.vertices if v not in apart], 0)
        self._open_groups(root, max(max_vertices - len(apart), 2))
        shown = {vertex: replace(vertex, box=None) for vertex in self._apart}
        self._show(root, shown)
        edges: dict[tuple[Vertex, Vertex], Edge] = {}
        for edge in sorted(self._sketch.edges, key=lambda edge: edge.kind == "control"):
            source, target = shown[edge.source], shown[edge.target]
            is_hidden = source.role == "group"
            if source is not target and not (is_hidden and edge.source.role == "constant"):
                edges.setdefault(
                    (source, target),
                    Edge(source, target, edge.kind, "" if is_hidden else edge.label),
                )
        vertices = list(dict.fromkeys(shown[vertex] for vertex in self._sketch.vertices))
        return Sketch(vertices=vertices, edges=list(edges.values()))

    def _path(self, vertex: Vertex) -> _Path:
        if vertex.box not in self._box_paths:
            for box in reversed(list(boxes_around(vertex.box))):
                self._box_paths[box] = (*self._box_paths[box.parent], *_scopes(box.name), box)
        return (*self._box_paths[vertex.box], *_scopes(vertex.name))

    def _group_weights_with_readers(self) -> None:
        """Counts constants and variables with their first reader, wherever they are named."""
        readers: dict[Vertex, Vertex] = {}
        sources: dict[Vertex, Vertex] = {}
        for source, target, kind, _ in self._sketch.edges:
            if kind == "data":
                readers.setdefault(source, target)
                sources.setdefault(target, source)
        weights: dict[Vertex, None] = {}
        for vertex in self._sketch.vertices:
            is_read = vertex.title in _WEIGHT_READS and sources.get(vertex) in weights
            if vertex in readers and (is_read or vertex.role in ("constant", "variable")):
                weights[vertex] = None
        for vertex in reversed(weights):
            self._paths[vertex] = self._paths[readers[vertex]]

    # Choosing what to open

    def _open_groups(self, root: _Group, room: int) -> None:
        """Large groups first. The rest are opened all together or not at all, to look alike."""
        large = len(root.members) * _LARGE_SHARE
        order = itertools.count()
        heap, leaves = [(0, next(order), root)], []
        room -= 1
        while heap:
            *_, group = heapq.heappop(heap)
            children = self._split(group) if len(group.members) > max(large, 1) else []
            if len(children) > room + 1 and (room >= _RUNS // 2 or group is root):
                children = _bundles(children, group.depth, max(room // 2, 2))
            if children and (len(children) <= room + 1 or group is root):
                group.children, room = children, room + 1 - len(children)
                for child in children:
                    heapq.heappush(heap, (-len(child.members), next(order), child))
            else:
                leaves.append(group)
        while splits := {group: self._split(group) for group in leaves if len(group.members) > 1}:
            room -= sum(len(children) - 1 for children in splits.values())
            if room < 0:
                break
            for group, children in splits.items():
                group.children = children
            leaves = [child for children in splits.values() for child in children]

    def _split(self, group: _Group) -> list[_Group]:
        if group.bundled:
            return group.bundled
        parts: dict[object, _Group] = {}
        for vertex in group.members:
            path = self._paths[vertex]
            step = path[group.depth] if group.depth < len(path) else vertex
            title = step if isinstance(step, str) else step.title
            # Each moves to the end, so that they come in the order in which they are complete.
            part = parts.pop(step) if step in parts else _Group([], group.depth + 1, title)
            parts[step] = part
            part.members.append(vertex)
            part.is_scope |= len(path) > part.depth
        return list(parts.values())

    # Showing the result

    def _show(self, root: _Group, shown: dict[Vertex, Vertex]) -> None:
        copies: dict[Box | None, Box | None] = {None: None}
        # With each group: the box that it is drawn in, and the scopes that no box names yet.
        pending: list[tuple[_Group, Box | None, str]] = [(root, None, "")]
        for group, box, scopes in pending:
            if not group.members:
                continue
            first = group.members[0]
            path = self._paths[first]
            step = (
                path[group.depth - 1]
                if 0 < group.depth <= len(path) and not group.bundled
                else None
            )
            if group.children is None and len(group.members) == 1:
                # A weight that is drawn on its own goes back to the function that it is in.
                counted_in = next((s for s in reversed(path) if isinstance(s, Box)), None)
                is_moved = first.box is not counted_in and first.box in copies
                shown[first] = replace(first, box=copies[first.box] if is_moved else box)
            elif group.children is None:
                shown.update(dict.fromkeys(group.members, _group_vertex(group, scopes, box)))
            else:
                if isinstance(step, Box):
                    box = copies[step] = replace(step, parent=box)
                    scopes = ""
                elif step is not None and len(group.children) == 1:
                    scopes += f"{step}/"
                elif group.is_scope:
                    box, scopes = Box(kind="scope", title=f"{scopes}{step}", parent=box), ""
                pending += [(child, box, scopes) for child in group.children]


def _scopes(name: str) -> list[str]:
    return name.split("/", _MAX_SCOPES) if name else []


def _bundles(groups: list[_Group], depth: int, limit: int) -> list[_Group]:
    """Fewer groups: by the first words of their names, as in `block2_conv1`, or else in runs."""
    for words in (4, 3, 2, 1):
        families: dict[object, list[_Group]] = {}
        for group in groups:
            prefix = "_".join(group.title.split("_")[:words])
            families.setdefault(prefix if group.is_scope else group, []).append(group)
        if 2 < len(families) <= limit:
            return [_bundle(family, depth, f"{key}_*") for key, family in families.items()]
    share = sum(len(group.members) for group in groups) / min(_RUNS, max(limit // 2, 2))
    runs: list[list[_Group]] = []
    size = share
    for group in groups:
        if size >= share or len(group.members) >= share:
            runs.append([])
            size = 0
        runs[-1].append(group)
        size += len(group.members)
    return [_bundle(run, depth, f"{_end(run[0])} to {_end(run[-1])}") for run in runs]


def _end(group: _Group) -> str:
    return shortened(group.title, 20)


def _bundle(groups: Sequence[_Group], depth: int, title: str) -> _Group:
    if len(groups) == 1:
        return groups[0]
    members = [vertex for group in groups for vertex in group.members]
    return _Group(members, depth, title, bundled=list(groups))


def _group_vertex(group: _Group, scopes: str, box: Box | None) -> Vertex:
    ops = Counter(v.title for v in group.members if v.role in ("op", "control"))
    ops = ops or Counter(v.title for v in group.members)
    ranked = sorted(ops, key=lambda op: (not _NOTABLE_OP.search(op), -ops[op]))
    devices = {
        vertex.device for vertex in group.members if vertex.role not in ("constant", "variable")
    }
    placed = devices - {""}
    where = f" on {len(placed)} devices" if len(placed) > 1 else ""
    return Vertex(
        role="group",
        title=f"{scopes}{group.title}",
        name=f"{counted(len(group.members), 'node')}{where}",
        detail=", ".join(f"{ops[op]:,} {op}" if ops[op] > 1 else op for op in ranked[:2]),
        device=devices.pop() if len(devices) == 1 else "",
        box=box,
    )

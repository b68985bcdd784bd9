"""Sketches a graph with its calls opened as boxes, so that edges run to where values are used.

Each function is opened at one call only. That keeps the sketch linear and ends any recursion.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from graphrewrite import ops
from graphrewrite.analysis.addresses import Addresses
from graphrewrite.execution.staging.interface import choose_signature
from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.ir.types.attr_names import MUST_COMPILE
from graphrewrite.ops import ARGUMENT
from graphrewrite.views.drawing.sketch import (
    Box,
    Edge,
    Sketch,
    Vertex,
    boxes_around,
    edge_kind,
    edge_label,
    short_name,
    vertex_of,
)
from graphrewrite.views.summary import device_name, output_nodes, type_of

_MAX_NESTING = 12
_PARTS = {CallKind.IF: ("then", "else"), CallKind.WHILE: ("cond", "body")}
_CLUSTER_ATTRS = {"_XlaScope": "XLA", "_xla_compile_id": "XLA", "_tpu_replicate": "TPU"}


def sketch_outputs(model: Model, signature: str | None = None) -> Sketch:
    """What a signature needs. By default: declared outputs, `serving_default`, or else all."""
    signatures = model.signatures
    if signature is None and not model.outputs and DEFAULT_SIGNATURE in signatures:
        signature = DEFAULT_SIGNATURE
    if signature is not None:
        choose_signature(signature, signatures)
    if signature is None and (model.outputs or not signatures):
        needed = ancestors(output_nodes(model)) or model.graph.nodes
        sketcher = _Sketcher(model.graph, within=set(needed))
        sketcher.mark_ports({node: node.op for node in output_nodes(model)})
        return sketcher.finish(caption="")
    chosen = signatures if signature is None else {signature: signatures[signature]}
    outputs = [item for each in chosen.values() for item in each.outputs.items()]
    sketcher = _Sketcher(model.graph, ancestors(v.node for _, t in outputs for v in t.values))
    inputs = (item for each in chosen.values() for item in each.inputs.items())
    sketcher.mark_ports({v.node: f"input {key}" for key, tensor in inputs for v in tensor.values})
    for key, values, text in dict.fromkeys(
        (k, t.values, f"{t.dtype}{t.shape}") for k, t in outputs
    ):
        sketcher.add_output(f"output {key}", values, text)
    return sketcher.finish(caption=f"signature {', '.join(chosen)}")


def sketch_graph(graph: Graph) -> Sketch:
    return _Sketcher(graph).finish(caption=graph.name)


def sketch_around(graph: Graph, name: str, depth: int) -> Sketch:
    """The nodes at most `depth` edges from one. Control edges are followed only from that one."""
    node, openers = _find_node(graph, name)
    sketcher = _Sketcher(graph, openers=openers, closed=node)
    if node not in sketcher.vertices:  # It is nested too deeply.
        sketcher = _Sketcher(node.graph, closed=node)
    sketch, centre = sketcher.finish(caption=f"around {name}"), sketcher.vertices[node]
    neighbours: dict[Vertex, list[Vertex]] = {}
    for source, target, kind, _ in sketch.edges:
        if kind != "control" or centre in (source, target):
            neighbours.setdefault(source, []).append(target)
            neighbours.setdefault(target, []).append(source)
    distances = {centre: 0}
    for vertex in (found := [centre]):
        for other in neighbours.get(vertex, ()) if distances[vertex] < depth else ():
            if other not in distances:
                distances[other] = distances[vertex] + 1
                found.append(other)
    return sketch.showing(found, focus=centre)


def _find_node(graph: Graph, name: str) -> tuple[Node, dict[Function, Node]]:
    """A node, and the calls through which its address leads."""
    if name in graph:
        return graph[name], {}
    if isinstance(graph, Function):
        return graph.value(name).node, {}
    address = Addresses(graph.model).resolve(name)
    return address.value.node, {hop.function: hop.node for hop in address.path}


class _Sketcher:
    def __init__(
        self,
        graph: Graph,
        within: Collection[Node] | None = None,
        *,
        openers: Mapping[Function, Node] | None = None,
        closed: Node | None = None,
    ) -> None:
        self.vertices: dict[Node, Vertex] = {}
        self._outputs: list[tuple[Vertex, Iterable[Value]]] = []
        self._openers = openers or {}
        self._closed = closed
        self._opened: dict[Node, Call] = {}
        self._shown: set[Graph] = {graph}
        self._stands_for: dict[Value, Value] = {}  # Arguments, and the outputs of opened calls.
        self._clusters: dict[tuple[Box | None, str], Box] = {}
        for argument in graph.arguments if isinstance(graph, Function) else ():
            self.vertices[argument.node] = vertex_of(argument.node)
        nodes = [node for node in graph.sorted() if within is None or node in within]
        self._add_nodes(nodes, None, "", 0)
        for index, value in enumerate(graph.results if isinstance(graph, Function) else ()):
            self.add_output(f"result {index}", [value], type_of(value))

    def mark_ports(self, titles: Mapping[Node, str]) -> None:
        for node, title in titles.items():
            if node in self.vertices and node not in self._opened:
                self.vertices[node] = replace(self.vertices[node], role="port", title=title)

    def add_output(self, title: str, values: Iterable[Value], detail: str) -> None:
        self._outputs.append((Vertex(role="port", title=title, detail=detail), values))

    def finish(self, *, caption: str) -> Sketch:
        edges: list[Edge] = []
        for node, vertex in self.vertices.items():
            call = self._opened.get(node)
            edges += self._call_edges(call) if call else self._edges_into(vertex, node.inputs)
            edges += self._control_edges(vertex, node.control_inputs)
        for vertex, values in self._outputs:
            edges += self._edges_into(vertex, values)
        vertices = [*self.vertices.values(), *(vertex for vertex, _ in self._outputs)]
        return Sketch(vertices=vertices, edges=list(dict.fromkeys(edges)), caption=caption)

    def _add_nodes(self, nodes: list[Node], box: Box | None, prefix: str, depth: int) -> None:
        loops = _v1_loops(nodes, box)
        for node in nodes:
            place = self._cluster_of(node, loops.get(node, box))
            call = Call.of(node)
            if call and depth < _MAX_NESTING and self._can_open(call):
                self._open(call, place, prefix, depth + 1)
            else:
                self.vertices[node] = vertex_of(node, box=place, prefix=prefix)

    def _cluster_of(self, node: Node, box: Box | None) -> Box | None:
        attrs = node.attrs
        for attr, title in _CLUSTER_ATTRS.items():
            if attr in attrs and (name := str(attrs[attr])):
                new = Box(kind="xla", title=f"{title} cluster", detail=name, parent=box)
                return self._clusters.setdefault((box, name), new)
        return box

    def _can_open(self, call: Call) -> bool:
        node, functions = call.node, call.functions
        is_free = all(
            f not in self._shown and self._openers.get(f, node) is node for f in functions
        )
        is_plain = not any(f.is_generic for f in functions) and not type_mismatch(call)
        return is_free and is_plain and node is not self._closed

    def _open(self, call: Call, parent: Box | None, prefix: str, depth: int) -> None:
        node, functions = call.node, call.functions
        self._opened[node] = call
        self._shown.update(functions)
        for function in functions:
            self._stands_for.update(zip(function.arguments, call.operands, strict=False))
        where = f" on {device_name(node).removeprefix('/device:')}" if node.device else ""
        if call.kind in (CallKind.DIRECT, CallKind.PARTITIONED):
            [function] = functions
            box = _function_box(node, function, "", parent)
            box = replace(box, name=node.name, title=box.title + where, detail=prefix + node.name)
            self._add_nodes(function.sorted(), box, f"{prefix}{node.name}/", depth)
            self._stands_for.update(zip(node.outputs, function.results, strict=False))
            is_awaited = any(other in node.graph for other in node.control_consumers)
            if is_awaited or node.control_inputs or not function.node_count:
                vertex = vertex_of(node, box=box, prefix=prefix)
                self.vertices[node] = replace(vertex, role="auxiliary", title="call", detail="")
            return
        box = Box(kind="control", title=node.name, name=node.name, parent=parent)
        if call.kind is CallKind.WHILE:
            self._add_loop_variables(call, box)
        parts = _PARTS.get(call.kind) or [f"branch_{index}" for index in range(len(functions))]
        parts_of: dict[Function, list[str]] = {}
        for part, function in zip(parts, functions, strict=True):
            parts_of.setdefault(function, []).append(part)
        for function, names in parts_of.items():
            inner = _function_box(node, function, ", ".join(names), box)
            inside = f"{prefix}{node.name}/{names[0]}/"
            self._add_nodes(function.sorted(), inner, inside, depth)
        self.vertices[node] = replace(vertex_of(node, box=box, prefix=prefix), detail="")

    def _add_loop_variables(self, call: Call, box: Box) -> None:
        """The condition and the body share one vertex for each value that goes round the loop."""
        cond, body = call.functions
        for tested, argument, result in zip(
            cond.arguments, body.arguments, body.results, strict=False
        ):
            if result is not argument and (tested.use_count or argument.use_count):
                vertex = vertex_of(argument.node, box=box)
                self.vertices[argument.node] = replace(
                    vertex, role="auxiliary", title="loop variable"
                )
                self._stands_for.pop(argument, None)
                self._stands_for[tested] = argument

    def _call_edges(self, call: Call) -> list[Edge]:
        """A conditional or loop is drawn where its results come out."""
        vertex, functions = self.vertices[call.node], call.functions
        edges = self._control_edges(vertex, (n for f in functions for n in f.control_outputs))
        if call.kind in (CallKind.IF, CallKind.CASE):
            edges += self._edges_into(vertex, (value for f in functions for value in f.results))
            edges += [
                e._replace(label="selects") for e in self._edges_into(vertex, [call.selector])
            ]
        elif call.kind is CallKind.WHILE:
            cond, body = functions
            edges += [e._replace(label="while") for e in self._edges_into(vertex, cond.results)]
            for argument, first, later, last in zip(
                body.arguments, call.operands, body.results, call.node.outputs, strict=False
            ):
                edges += self._edges_into(vertex, [later] if last.use_count else [])
                if carried := self.vertices.get(argument.node):
                    edges += self._edges_into(carried, [first])
                    edges += [e._replace(kind="back") for e in self._edges_into(carried, [later])]
        return edges

    def _edges_into(self, vertex: Vertex, values: Iterable[Value]) -> list[Edge]:
        drawn = (value for value in map(self._origin, values) if value.node in self.vertices)
        return [Edge(self.vertices[v.node], vertex, edge_kind(v), edge_label(v)) for v in drawn]

    def _control_edges(self, vertex: Vertex, nodes: Iterable[Node]) -> list[Edge]:
        edges = []
        for node in nodes:
            if node.op == ARGUMENT and node.outputs:
                source = self.vertices.get(self._origin(node.outputs[0]).node)
            else:
                source = self.vertices.get(node)
            if source:
                edges.append(Edge(source, vertex, "control"))
            elif call := self._opened.get(node):  # Only a box, so its own effects stand for it.
                edges += self._control_edges(vertex, call.functions[0].control_outputs)
        return edges

    def _origin(self, value: Value) -> Value:
        passed: dict[Value, None] = {}
        while value in self._stands_for and value not in passed:
            passed[value] = None
            value = self._stands_for[value]
        self._stands_for.update({each: value for each in passed if each is not value})
        return value


def _v1_loops(nodes: list[Node], outside: Box | None) -> dict[Node, Box]:
    """A box for each loop frame, from its Enter nodes to its Exit nodes."""
    frames: dict[tuple[Box | None, str], Box] = {}
    inside: dict[Node, Box] = {}
    for node in nodes if nodes and nodes[0].graph.has_v1_control_flow else ():
        sources = (p for p in producers(node) if p in inside)
        box = next((inside[p].parent if p.op in ops.EXITS else inside[p] for p in sources), outside)
        if node.op in ops.ENTERS and len([*boxes_around(box)]) < 3 * _MAX_NESTING:
            frame = str(node.attrs.get("frame_name")).removesuffix("while_context").rstrip("/")
            new = Box(kind="control", title=f"loop {frame}", name=frame, parent=box)
            box = frames.setdefault((box, frame), new)
        if box is not None and box is not outside:
            inside[node] = box
    return inside


def _function_box(caller: Node, function: Function, part: str, parent: Box | None) -> Box:
    is_compiled = caller.attrs.get(MUST_COMPILE) or function.attrs.get(MUST_COMPILE)
    name = short_name(function.name)
    title = f"XLA: {part or name}" if is_compiled else part or name
    return Box(kind="xla" if is_compiled else "function", title=title, detail=name, parent=parent)

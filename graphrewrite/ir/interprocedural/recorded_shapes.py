"""The shapes that a model records for its tensors, which loaders and Grappler trust."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.function import Function, signature_types
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS, API_PREFERRED_DEVICE, OUTPUT_SHAPES
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape

_CALL_SHAPES = "output_shapes"  # Of an If, Case or While.


def declare_shape(value: Value, shape: Shape) -> None:
    """Sets the shape of a placeholder, or of an argument of a function that has no callers."""
    node = value.node
    if node in node.graph:
        _store(node, "shape", shape)
    if node not in node.graph or OUTPUT_SHAPES in node.attrs:
        _store(node, OUTPUT_SHAPES, [shape])


@dataclass
class DependentNodes:
    """The part of one graph that depends on some inputs."""

    origin: str
    """The name of the function that the graph was before it was copied."""
    is_conditional: bool
    arguments: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Downstream:
    """All that depends on some inputs, through calls, with each function there made a copy.

    The graphs of the inputs themselves are edited in place.
    """

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.regions: dict[Graph, DependentNodes] = {}
        self.unentered: list[Node] = []
        """The dependent nodes that run functions but are not calls, such as BatchFunction."""
        self._copies: dict[tuple[Function, tuple[int, ...], bool], Function] = {}
        sources: dict[Graph, list[Node]] = {}
        for value in inputs:
            sources.setdefault(value.node.graph, []).append(value.node)
            self.regions.setdefault(value.node.graph, DependentNodes(value.node.graph.name, False))
        self._pending = list(sources.items())
        while self._pending:
            self._propagate(*self._pending.pop())

    def record(self, shape_of: Callable[[DependentNodes, Value, Shape], Shape]) -> None:
        """Rewrites every recorded shape. `shape_of` is given a tensor with what was recorded."""
        updates: list[tuple[Node, str, list[Shape]]] = []
        for region in self.regions.values():
            for node in region.arguments:
                value = node.outputs[0]
                updates.append((node, OUTPUT_SHAPES, [shape_of(region, value, value.shape)]))
            for node in region.nodes:
                for name in (OUTPUT_SHAPES, _CALL_SHAPES) if Call.of(node) else (OUTPUT_SHAPES,):
                    if old := node.attrs.get(name):
                        pairs = zip(node.outputs, old, strict=False)
                        updates.append((node, name, [shape_of(region, *pair) for pair in pairs]))
        for update in updates:
            _store(*update)

    def forget_list_elements(self) -> None:
        """Drops what signatures say about the elements of tensor lists."""
        for graph in self.regions:
            if isinstance(graph, Function):
                signature = graph._proto.signature
                for arg in (*signature.input_arg, *signature.output_arg):
                    if arg.type == DType.VARIANT:
                        del arg.handle_data[:]

    def _propagate(self, graph: Graph, sources: list[Node]) -> None:
        reached = ancestors(sources, lambda node: node.consumers)
        region = self.regions[graph]
        region.nodes += [node for node in reached if node in graph]
        for node in region.nodes:
            if (call := Call.of(node)) and not type_mismatch(call):
                self._enter(call, reached, region)
            elif node._called_functions():
                self.unentered.append(node)

    def _enter(self, call: Call, reached: Set[Node], outer: DependentNodes) -> None:
        # Any variable of a loop may flow into any other. A handle is a scalar whatever is fed.
        indices = tuple(
            index
            for index, value in enumerate(call.operands)
            if value.dtype is not DType.RESOURCE
            and (value.node in reached or call.kind is CallKind.WHILE)
        )
        is_conditional = outer.is_conditional or call.kind in (CallKind.IF, CallKind.CASE)
        for position, function in enumerate(call.functions):
            if indices and not function.is_generic:
                key = function, indices, is_conditional
                if key not in self._copies:
                    self._copy(*key)
                call.retarget(position, self._copies[key])

    def _copy(self, function: Function, indices: tuple[int, ...], is_conditional: bool) -> None:
        library = function.model.functions
        siblings = (library[name] for name in library._group_of(function))
        # Gradients share the name of the interface, but not its signature.
        group = [
            f
            for f in siblings
            if f is not function and signature_types(f) == signature_types(function)
        ]
        interface = None
        for member in (function, *group):
            copy = self._copies[member, indices, is_conditional] = library.copy(member)
            if API_IMPLEMENTS in member.attrs:
                interface = interface or f"{member.attrs[API_IMPLEMENTS]}_{copy.name}"
                _join_group(copy, member, interface)
            arguments = [copy.arguments[i].node for i in indices if i < len(copy.arguments)]
            self.regions[copy] = DependentNodes(member.name, is_conditional, arguments)
            self._pending.append((copy, arguments))


def _join_group(copy: Function, original: Function, interface: str) -> None:
    """The implementations of an interface are copied together, and form a group of their own."""
    copy.attrs[API_IMPLEMENTS] = interface
    if device := original.attrs.get(API_PREFERRED_DEVICE):
        copy.attrs[API_PREFERRED_DEVICE] = device


def _store(node: Node, name: str, value: Shape | list[Shape]) -> None:
    if node.attrs.get(name) != value:
        node._store_attr(name, encode(name, value))

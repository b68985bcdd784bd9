"""A part of the top graph, outlined into a function."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphrewrite import ops
from graphrewrite.ir.core.function import Function, any_is_stateful
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import COLOCATION, OUTPUT_SHAPES
from graphrewrite.ir.types.attrs import functions_named_in
from graphrewrite.ir.types.shapes import Shape

# Below this depth of calls, functions count as equal only if they are the same one.
_MAX_COMPARED_DEPTH = 32


class Subgraph:
    """What `outputs` and `targets` need, cut at `inputs` and at values that stand for objects."""

    def __init__(
        self,
        inputs: Mapping[Value, Shape],
        outputs: Sequence[Value],
        targets: Sequence[Node],
        object_of: Callable[[Value], int | None],
    ) -> None:
        self.inputs, self.outputs, self.targets = inputs, outputs, targets
        self._objects: dict[Value, int | None] = {}
        self._object_of = object_of
        roots = [*(value.node for value in outputs if not self._is_cut(value)), *targets]
        self.nodes = ancestors(roots, self._producers)
        self.captures: dict[int, Value] = {}
        """The first value that stands for each captured object."""
        for value, object_id in self._objects.items():
            if object_id is not None:
                self.captures.setdefault(object_id, value)

    @property
    def has_v1_semantics(self) -> bool:
        """Whether it has dead values or references, which a call would treat differently."""
        return any(node.op in ops.V1_CONTROL_FLOW | ops.REF_VARIABLES for node in self.nodes)

    def to_function(self, model: Module, name: str) -> Function:
        """A new function, which takes the inputs and then the captures."""
        function = model.functions.add(name)
        values = {
            value: add_argument(function, value, shape) for value, shape in self.inputs.items()
        }
        captured = {i: function.add_argument(value) for i, value in self.captures.items()}
        values |= {value: captured[i] for value, i in self._objects.items() if i is not None}
        absent = {c: () for node in self.nodes for c in node.control_inputs if c not in self.nodes}
        ordered = [node for node in model._graph.sorted() if node in self.nodes]
        copies = function.copy(ordered, values=values, controls=absent)
        for node, copy in copies.items():
            # A fed output of a node that runs anyway.
            for slot, value in enumerate(node.inputs):
                if value in values and value.node in copies:
                    copy._rewire(slot, values[value])
        for value in self.outputs:
            result = values.get(value) or copies[value.node].outputs[value.index]
            function.add_result(function.add("Identity", [result]).outputs[0])
        stateful = [copy for copy in copies.values() if any_is_stateful([copy])]
        function.is_stateful = bool(stateful)
        # A dead node must not be a control output. In a live one, the caller's later effects wait.
        effects = [] if self.has_v1_semantics else stateful
        function.control_outputs = [*(copies[node] for node in self.targets), *effects]
        return function

    @functools.cached_property
    def digest(self) -> bytes:
        """Equal for subgraphs that differ only in their names."""
        sources: dict[Value, object] = {
            v: (i, s.dims) for i, (v, s) in enumerate(self.inputs.items())
        }
        sources |= {value: i for value, i in self._objects.items() if i is not None}
        return _Hasher().of_nodes(self.nodes, sources, self.outputs, self.targets)

    def _is_cut(self, value: Value) -> bool:
        if value in self.inputs:
            return True
        if value not in self._objects:
            self._objects[value] = self._object_of(value)
        return self._objects[value] is not None

    def _producers(self, node: Node) -> list[Node]:
        def is_argument(control: Node) -> bool:
            return len(control.outputs) == 1 and self._is_cut(control.outputs[0])

        data = [value.node for value in node.inputs if not self._is_cut(value)]
        return data + [control for control in node.control_inputs if not is_argument(control)]


def add_argument(function: Function, like: Value, shape: Shape) -> Value:
    argument = function.add_argument(like)
    argument.node.attrs[OUTPUT_SHAPES] = [shape]
    return argument


class _Hasher:
    def __init__(self) -> None:
        self._functions: dict[Graph, bytes] = {}
        self._depth = 0

    def of_nodes(
        self,
        nodes: Iterable[Node],
        sources: Mapping[Value, object],
        outputs: Sequence[Value],
        targets: Sequence[Node],
    ) -> bytes:
        positions = {node: position for position, node in enumerate(nodes)}

        def edges(values: Iterable[Value], controls: Iterable[Node]) -> object:
            data = [
                [sources[v]] if v in sources else (positions.get(v.node), v.index) for v in values
            ]
            return data, sorted(positions[node] for node in controls if node in positions)

        digest = hashlib.sha256(repr(edges(outputs, targets)).encode())
        for node in positions:
            wiring = edges(node.inputs, node.control_inputs)
            digest.update(
                repr((node.op, node.requested_device, wiring, self._attrs(node))).encode()
            )
        return digest.digest()

    def _attrs(self, node: Node) -> list[Any]:
        stored, library = node._proto.attr, node.graph.model.functions
        found: list[Any] = [id(node.graph._lazy_values.get(node))]  # Its elements are not stored.
        for name in sorted(set(stored) - {COLOCATION, OUTPUT_SHAPES}):
            attr = stored[name]
            callees = functions_named_in({name: attr})
            is_plain = not any(ref.attr for ref in (attr.func, *attr.list.func))
            if callees and is_plain and all(callee in library for callee in callees):
                found += [name, *(self._of_function(library[callee]) for callee in callees)]
            else:
                found += [name, hashlib.sha256(attr.SerializeToString(deterministic=True)).digest()]
        if "shared_name" in node.attrs or node.attrs.get("seed") or node.attrs.get("seed2"):
            found.append((node.graph.name, node.name))  # Each such node has its own state.
        return found

    def _of_function(self, function: Function) -> bytes:
        if function not in self._functions:
            self._functions[function] = function.name.encode()
            if self._depth < _MAX_COMPARED_DEPTH:
                self._depth += 1
                sources = {value: (i, value.dtype) for i, value in enumerate(function.arguments)}
                ends = function.results, function.control_outputs
                needed = ancestors([*(value.node for value in ends[0]), *ends[1]])
                nodes = [
                    *(node for node in needed if node in function),
                    *(n for n in function if n not in needed),
                ]
                attrs = repr(sorted(function.attrs.items())).encode()
                self._functions[function] = self.of_nodes(nodes, sources, *ends) + attrs
                self._depth -= 1
        return self._functions[function]

"""Edits that reach down through calls, and leave the functions as they are for everyone else.

Each works on copies, and makes one copy for all the calls that need the same edit.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from graphrewrite.ir.calls import Call, CallKind, function_refs, type_mismatch
from graphrewrite.ir.function import Function
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.node import Node
from graphrewrite.ir.ordering import ancestors
from graphrewrite.ir.types.attr_names import COLOCATION, INTERFACE
from graphrewrite.ir.types.attrs import FunctionRef, encode
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ir.value import Value

Route: TypeAlias = tuple[tuple[str, ...], str]
"""The names of nested calls, from the outside in, and of a tensor in the innermost."""


def cut_to_constant(value: Value, tensor: Tensor) -> Value:
    """Has all that reads `value` read a constant, which keeps the name where it can."""
    node = _cut(value, "Const", {"dtype": tensor.dtype, "value": tensor})
    if tensor.dtype in HOST_ONLY_DTYPES:
        node.assigned_device = node.requested_device = ""
    return node.outputs[0]


def cut_to_placeholder(value: Value, shape: Shape) -> Value:
    """As `cut_to_constant`, with a Placeholder."""
    return _cut(value, "Placeholder", {"dtype": value.dtype, "shape": shape}).outputs[0]


def _cut(value: Value, op: str, attrs: Mapping[str, Any]) -> Node:
    node, graph = value.node, value.node.graph
    if node in graph and len(node.outputs) == 1 and node._output_slots() is not None:
        node._connect(())
        node.control_inputs = node.colocated_with = ()
        for name in sorted(set(node._proto.attr) - {COLOCATION}):
            node._store_attr(name, None)
        node._proto.ClearField("experimental_type")
        graph._lazy_values.pop(node, None)
        graph._set_op(node, op)
        for name, attr in attrs.items():
            node._store_attr(name, encode(name, attr))
        return node
    suffix = value.index if node in graph else "bound"
    new = graph.add(op, name=f"{node.name}/{suffix}", attrs=attrs)
    value.redirect(new.outputs[0])
    for consumer in () if node in graph else node.control_consumers:
        consumer.control_inputs = tuple(new if n is node else n for n in consumer.control_inputs)
    return new


def push_constants(constants: Mapping[Value, Tensor]) -> None:
    """Repeats constants inside the calls, branches and loops that they are passed to."""
    copies: dict[tuple[Function, tuple[tuple[int, Tensor], ...]], Function] = {}
    pending = [constants]
    while pending:
        known = _through_identities(pending.pop())
        consumers = dict.fromkeys(node for value in known for node in value.consumers)
        for call in filter(None, map(Call.of, consumers)):
            if not _can_specialize(call):
                continue
            given = {i: known[value] for i, value in enumerate(call.operands) if value in known}
            if call.kind is CallKind.WHILE:
                given = {i: t for i, t in given.items() if _is_invariant(call.functions[1], i)}
            for position, function in enumerate(call.functions):
                arguments = function.arguments
                read = tuple((i, tensor) for i, tensor in given.items() if arguments[i].use_count)
                if not read:
                    continue
                if (function, read) not in copies:
                    copy = copies[function, read] = function.model.functions.copy(function)
                    pending.append({_repeat(call, copy, i, t): t for i, t in read})
                call.retarget(position, copies[function, read])


def _through_identities(constants: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    def aliases(node: Node) -> Iterable[Node]:
        return (n for n in node.consumers if n.op == "Identity" and not n.can_be_fed)

    found = ((ancestors([value.node], aliases), tensor) for value, tensor in constants.items())
    return {node.outputs[0]: tensor for nodes, tensor in found for node in nodes}


def _can_specialize(call: Call) -> bool:
    """Not where the copy would lose a gradient, or something else stands in for the body."""
    return not type_mismatch(call) and not any(
        function.is_generic
        or function._has_custom_gradient()
        or INTERFACE in function.attrs
        or "_implements" in function.attrs
        for function in call.functions
    )


def _is_invariant(body: Function, index: int) -> bool:
    sources = ancestors(
        [body.results[index].node], lambda n: [v.node for v in n.inputs if n.op == "Identity"]
    )
    return body.arguments[index].node in sources


def _repeat(call: Call, function: Function, index: int, tensor: Tensor) -> Value:
    argument = function.arguments[index]
    constant = function.add_constant(tensor, name=f"{argument.node.name}/bound").outputs[0]
    for node, slot in argument.uses:
        if node in function or call.kind is not CallKind.WHILE:
            node.set_input(slot, constant)
    return constant


def loses_gradient(function: Function) -> bool:
    """Whether a copy of `function` would be without a custom gradient that it has."""
    return function._has_custom_gradient()


class Surfacer:
    """Brings tensors out of plain calls, as further results after the old ones."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Function, tuple[Route, ...]], Function] = {}

    def surface(self, graph: Graph, routes: Sequence[Route]) -> list[Value]:
        """The value in `graph`, which is edited in place, for each route."""
        needed = list(_inner_routes(graph, routes).values())
        for function, inner in needed:
            needed += _inner_routes(function, inner).values()
        for function, inner in reversed(needed):
            if (function, inner) not in self._copies:
                copy = self._copies[function, inner] = function.model.functions.copy(function)
                for value in self._widen_calls(copy, inner):
                    copy._append_result(copy.add("Identity", [value], name="exposed").outputs[0])
        return self._widen_calls(graph, routes)

    def _widen_calls(self, graph: Graph, routes: Sequence[Route]) -> list[Value]:
        found: dict[Route, Value] = {}
        for name, (function, inner) in _inner_routes(graph, routes).items():
            added = _widen(_call(graph, name), self._copies[function, inner])
            found |= {
                ((name, *calls), last): v for (calls, last), v in zip(inner, added, strict=True)
            }
        return [found[route] if route[0] else graph.value(route[1]) for route in routes]


def _call(graph: Graph, name: str) -> Call:
    call = Call.of(graph[name])
    assert call is not None
    return call


def _inner_routes(
    graph: Graph, routes: Iterable[Route]
) -> dict[str, tuple[Function, tuple[Route, ...]]]:
    """For each call that routes enter, its function and the rest of those routes."""
    rests: dict[str, dict[Route, None]] = {}
    for calls, tensor in routes:
        if calls:
            rests.setdefault(calls[0], {})[calls[1:], tensor] = None
    return {name: (_call(graph, name).functions[0], tuple(rest)) for name, rest in rests.items()}


def _widen(call: Call, function: Function) -> tuple[Value, ...]:
    """Calls a function that returns more, and gives the new outputs."""
    node, count = call.node, len(call.node.outputs)
    if call.kind is CallKind.DIRECT:
        node.graph._set_op(node, function.name)
    else:
        call._store("f", FunctionRef(function.name, function_refs(call)[0].attrs))
    call._outputs_resized(range(count), [Shape()] * (len(function.results) - count))
    call._store_types()
    return node.outputs[count:]

"""Returns tensors from inside nested calls as further results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from graphrewrite.ir.core.calls import Call, CallKind, function_refs
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attrs import FunctionRef
from graphrewrite.ir.types.shapes import Shape

Route: TypeAlias = tuple[tuple[str, ...], str]
"""The names of nested calls, from the outside in, and of a tensor in the innermost."""


class ValueExposer:
    """Brings tensors out of plain calls, as further results after the old ones."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Function, tuple[Route, ...]], Function] = {}

    def expose(self, graph: Graph, routes: Sequence[Route]) -> list[Value]:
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

"""One step along the way of a tensor that nodes, calls and loops hand on unchanged."""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS

_FORWARD_FIRST_INPUT = ops.PASS_THROUGH | ops.V1_ROUTERS


def forwarded_from(value: Value) -> list[Value]:
    """The values that this one may be; none if its node computes it. It may be fed as well."""
    node, index = value._node, value._index
    if inputs := forwarded_inputs(value):
        return inputs
    if node._op == ops.ARGUMENT and node._is_boundary:
        calls = calls_of(node.graph, batched=True)
        return [v for call in calls for v in _passed(call, node.attrs["index"])]
    if call := Call.of(node):
        if call.kind is CallKind.WHILE:
            return _passed(call, index)
        return [v for function in call.functions for v in _result(function, index)]
    return []


def forwarded_inputs(value: Value) -> list[Value]:
    """Like `forwarded_from`, without entering or leaving a function."""
    node, index = value._node, value._index
    if node._op in _FORWARD_FIRST_INPUT:
        return node._inputs[:1]
    if node._op in ops.MERGES:
        return node._inputs[:] if index == 0 else []
    return node._inputs[index : index + 1] if node._op == "IdentityN" else []


def forwarded_to(node: Node, slot: int) -> list[Value] | None:
    """The values that an input of a node becomes; None if the node uses it."""
    if node._op in ops.MERGES:
        return list(node.outputs[:1])
    if node._op in _FORWARD_FIRST_INPUT and slot == 0:
        return list(node.outputs)
    if node._op == "IdentityN":
        return list(node.outputs[slot : slot + 1])
    if node._op == ops.RESULT and node._is_boundary:
        return _returned(node.graph, node.attrs["index"])
    call = Call.of(node, batched=True)
    if call is None or slot < call.first_operand + call.batched_operands:
        return None
    return _received(call, slot - call.first_operand)


def calls_of(graph: Graph, *, batched: bool = False) -> list[Call]:
    """The calls, conditionals and loops that run a function. `batched` is as for `Call.of`."""
    callers = graph.callers if isinstance(graph, Function) else ()
    calls = (Call.of(node, batched=batched) for node in callers)
    return [call for call in calls if call and graph in call.functions]


def has_hidden_callers(function: Function) -> bool:
    """Whether more than `calls_of` may run it: Python, a dataset op, or Grappler in its place."""
    is_named = function.named_by or API_IMPLEMENTS in function.attrs
    return bool(is_named) or not 0 < len(calls_of(function)) == len(function.callers)


def _passed(call: Call, index: int) -> list[Value]:
    if index < call.batched_operands:
        return []
    slot = call.first_operand + index
    again = _result(call.functions[1], index) if call.kind is CallKind.WHILE else []
    return call.node._inputs[slot : slot + 1] + again


def _received(call: Call, index: int) -> list[Value]:
    ends = [function.arguments for function in call.functions]
    ends += [call.node.outputs] if call.kind is CallKind.WHILE else []
    return [value for values in ends for value in values[index : index + 1]]


def _returned(function: Graph, index: int) -> list[Value] | None:
    found: list[Value] = []
    for call in calls_of(function):
        if call.kind is not CallKind.WHILE:
            found += call.node.outputs[index : index + 1]
        elif function is call.functions[0]:
            return None  # The loop tests it.
        else:
            found += _received(call, index)
    return found


def _result(function: Function, index: int) -> list[Value]:
    function._index()
    return [value for node in function._results[index : index + 1] for value in node._inputs]

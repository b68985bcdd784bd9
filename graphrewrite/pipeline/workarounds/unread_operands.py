"""Grappler removes an operand that no branch of a conditional reads, and the effects before it.

By then it has dropped the control edges that the path through that operand implied.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.analysis.effects import Effects, accesses_state, may_write
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import guard_edge, is_guard
from graphrewrite.pipeline.context import Context


def guard_unread_operands(graph: Graph, ctx: Context) -> None:
    unlowered = (n for n in graph.find(*ops.IFS, *ops.CASES) if not n.attrs.get(ops.LOWERED))
    for call in filter(None, map(Call.of, unlowered)):
        for operand in _unread_operands(call):
            guarded = ancestors(filter(is_guard, call.node.control_inputs))
            exposed = (node for node in ancestors([operand.node]) if node not in guarded)
            if any(_is_awaited(node, ctx._analyses.effects()) for node in exposed):
                (control,) = graph.control_edges_for([operand])
                call.node.add_control_inputs([control])
                guard_edge(control, call.node)


def _unread_operands(call: Call) -> list[Value]:
    read = {index for branch in call.functions for index in _needed_arguments(branch)}
    return [operand for index, operand in enumerate(call.operands) if index not in read]


def _needed_arguments(function: Function) -> list[int]:
    needed = ancestors([*(value.node for value in function.results), *function.control_outputs])
    return [index for index, value in enumerate(function.arguments) if value.node in needed]


def _is_awaited(node: Node, effects: Effects) -> bool:
    if node not in node.graph or effects.is_free_of_effects(node):
        return False
    return may_write(node, effects) or bool(accesses_state(node) and node.control_consumers)

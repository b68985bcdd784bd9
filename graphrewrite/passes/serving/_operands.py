"""Passes further values to the functions of a call."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite import Call, Function, Value
from graphrewrite.ir.interprocedural.specialize_calls import loses_gradient


def add_operands(call: Call, values: Sequence[Value]) -> tuple[list[Function], list[list[Value]]]:
    """The call's functions, which are now its own, and their new arguments.

    A custom gradient is written for the old arguments, so it stays with the old function.
    """
    model = call.node.graph.model
    for index, function in enumerate(call.functions):
        if loses_gradient(function):
            call.retarget(index, model.functions.copy(function))
    arguments = call.add_operands(values)
    return call.functions, arguments

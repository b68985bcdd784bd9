"""Removes assignments of a variable's own value, which would keep it from being frozen.

Keras on JAX passes all state through the program, and writes it back in every request.
"""

from __future__ import annotations

from graphrewrite import Context, Graph, Node, Value, ancestors, ops


def remove_self_assignments(graph: Graph, ctx: Context) -> None:
    assignments = [node for node in graph.find("AssignVariableOp") if _assigns_own_value(node)]
    harmless = ops.VARIABLE_READS | {"Assert", "VarHandleOp"}
    earlier = set(ancestors(assignments)).difference(assignments)
    # Another write between the read and the assignment would be undone by it.
    if any(n in graph and n.op not in harmless and ctx.has_effects(n) for n in earlier):
        return
    for node in assignments:
        with ctx.attempt(node):
            graph.replace(node, [], ignoring=node.inputs)
            ctx.count("self-assignments removed")


def _assigns_own_value(node: Node) -> bool:
    match [value.source for value in node.inputs]:
        case [handle, Value(Node("ReadVariableOp", [read], can_be_fed=False))]:
            return read.source is handle
    return False

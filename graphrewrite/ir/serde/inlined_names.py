"""TensorFlow names the nodes that it inlines `call/node`, and fails if the caller has that name."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.node_facts import is_known_by_name


def name_conflicts(model: Module) -> Iterator[Node]:
    """Of each two nodes that would have one name after inlining, one that can be renamed."""
    callers = (node for function in model.functions.values() for node in function.callers)
    for graph in dict.fromkeys(node.graph for node in callers if _callee(node) is not None):
        for node in graph.nodes:
            if twin := _inlined_as(node.name, graph):
                yield from [each for each in (node, twin) if not is_known_by_name(each)][:1]


def resolve_name_conflicts(model: Module) -> None:
    while nodes := dict.fromkeys(name_conflicts(model)):
        for node in nodes:
            node.name = node.graph.unique_name(f"{node.name}_")


def _inlined_as(name: str, graph: Graph) -> Node | None:
    """The node of a callee, at any depth, that would get this name in `graph`."""
    end = 0
    while (end := name.find("/", end + 1)) > 0:
        scope, rest = name[:end], name[end + 1 :]
        callee = _callee(graph[scope]) if scope in graph else None
        if callee is not None:
            found = callee[rest] if rest in callee else _inlined_as(rest, callee)
            if found:
                return found
    return None


def _callee(node: Node) -> Graph | None:
    call = plain_call(node)
    return call.functions[0] if call else None

"""The inputs and outputs of a model besides its signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphrewrite.ir import ops
from graphrewrite.ir.edges import NODE_NAME, split_tensor_name
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.node import Node
from graphrewrite.ir.ordering import ancestors
from graphrewrite.ir.signatures import INTERNAL_PREFIX

if TYPE_CHECKING:
    from graphrewrite.ir.model import Model


def complete_interface(
    model: Model, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The names of the inputs and outputs, with what was not declared filled in.

    A tensor is spelled with its index, and a node that is run for its effect without.
    """
    graph = model._graph
    fed = [graph.value(name).name for name in inputs]
    fetched = [_fetch_name(graph, name) for name in outputs]
    placeholders = [node for node in graph.find(*ops.PLACEHOLDERS) if _can_be_named(node)]
    keys = () if model._meta_graph is None else model._meta_graph.signature_def
    if fetched:
        roots = [graph[split_tensor_name(name)[0]] for name in fetched]
        needed = ancestors(roots) if placeholders and not fed else {}
        placeholders = [node for node in placeholders if node in needed]
    elif all(key.startswith(INTERNAL_PREFIX) for key in keys):
        unread = (node for node in graph._nodes if not node.use_count and _can_be_named(node))
        fetched = [name for node in unread for name in _names_of(node)]
    else:
        placeholders = []
    fed = fed or [f"{node._name}:0" for node in placeholders]
    return list(dict.fromkeys(fed)), list(dict.fromkeys(fetched))


def _fetch_name(graph: Graph, given: str) -> str:
    name, index = split_tensor_name(given.removeprefix("^"))
    if index is None and (given.startswith("^") or graph[name]._output_slots() == []):
        return graph[name].name
    return graph.value(given).name


def _names_of(node: Node) -> list[str]:
    slots = node._output_slots()
    count = 1 if slots is None else len(slots)
    return [f"{node._name}:{index}" for index in range(count)] or [node._name]


def _can_be_named(node: Node) -> bool:
    return NODE_NAME.fullmatch(node._name.lstrip("_")) is not None

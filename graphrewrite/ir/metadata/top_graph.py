"""The top graph, and the inputs and outputs that it has besides those of signatures."""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import DeclaredIO, Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.metadata.signatures import INTERNAL_PREFIX
from graphrewrite.ir.types.names import NODE_NAME, split_tensor_name


class TopGraph(Graph):
    """Indexing it completes the declared inputs and outputs, and ties stored names to nodes."""

    def __init__(self, model: Module, *, is_complete: bool = False) -> None:
        super().__init__(model, model._graph_def.node)
        self._is_complete = is_complete

    def __repr__(self) -> str:
        return "<Graph on top>"

    def _read(self) -> None:
        super()._read()
        if not self._is_complete:
            self._model._declared = _complete(self, self._model._declared)
        self._model._names.scan()

    def _has_declared_tensors(self) -> bool:
        """Whether a look at the bare message shows that indexing will not refuse a name."""
        wanted = [
            *map(split_tensor_name, (*self._model._declared.inputs, *self._model._declared.outputs))
        ]
        names = {name for name, _ in wanted}
        found: dict[str, Node] = {}
        for proto in self._protos if names else ():
            if proto.name in names:
                found.setdefault(proto.name, Node(self, proto))
        return all(
            name in found and (index or 0) < len(found[name].outputs) for name, index in wanted
        )


def _complete(graph: Graph, declared: DeclaredIO) -> DeclaredIO:
    fed = [graph.value(name).name for name in declared.inputs]
    fetched = [_fetch_name(graph, name) for name in declared.outputs]
    placeholders = [node for node in graph.find(*ops.PLACEHOLDERS) if _can_be_named(node)]
    meta_graph = graph._model._meta_graph
    keys = () if meta_graph is None else meta_graph.signature_def
    has_objects = meta_graph is not None and meta_graph.HasField("object_graph_def")
    if fetched:
        roots = [graph[split_tensor_name(name)[0]] for name in fetched]
        needed = ancestors(roots) if placeholders and not fed else {}
        placeholders = [node for node in placeholders if node in needed]
    elif not has_objects and all(key.startswith(INTERNAL_PREFIX) for key in keys):
        unread = (node for node in graph._nodes if not node.use_count and _can_be_named(node))
        fetched = [name for node in unread for name in _names_of(node)]
    else:
        placeholders = []
    fed = fed or [f"{node._name}:0" for node in placeholders]
    return DeclaredIO(list(dict.fromkeys(fed)), list(dict.fromkeys(fetched)))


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

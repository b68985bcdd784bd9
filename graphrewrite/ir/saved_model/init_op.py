"""The op that every loader runs once, after it has restored the checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.errors import EditError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.metadata.name_table import INIT_COLLECTIONS, INIT_SIGNATURE, editing_metadata
from graphrewrite.ir.types.names import split_tensor_name

MAIN_OP = INIT_COLLECTIONS[0]


def initializers_of(model: Module) -> tuple[Node, ...]:
    """Every node that the MetaGraph names as an init op or a table initializer."""
    return _nodes(model, [name for names in _candidates(model) for name in names])


def init_ops(model: Module) -> tuple[Node, ...]:
    """Those of `initializers_of` that a loader runs: the first list that the MetaGraph has."""
    return _nodes(model, next(filter(None, _candidates(model)), []))


def add_initializers(model: Module, nodes: Sequence[Node]) -> None:
    """Has the init op run `nodes` too, in no order with what it already runs."""
    if model._meta_graph is None:
        raise EditError("a GraphDef has no init op")
    waits = [*init_ops(model), *nodes]
    root = model._graph.add("NoOp", name="init", control_inputs=waits)
    with editing_metadata(model) as meta:
        for key in INIT_COLLECTIONS:
            meta.collection_def.pop(key, None)
        meta.collection_def[MAIN_OP].node_list.value.append(root.name)
        if INIT_SIGNATURE in meta.signature_def:
            meta.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = root.name


def _candidates(model: Module) -> list[list[str]]:
    meta, found = model._meta_graph, []
    if meta is not None:
        if INIT_SIGNATURE in meta.signature_def:
            found.append(
                [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
            )
        listed = (key for key in INIT_COLLECTIONS if key in meta.collection_def)
        found += [list(meta.collection_def[key].node_list.value) for key in listed]
    return found


def _nodes(model: Module, names: list[str]) -> tuple[Node, ...]:
    unique = dict.fromkeys(split_tensor_name(name)[0] for name in names)
    return tuple(model._graph[name] for name in unique if name in model._graph)

"""The op that every loader runs once, after it has restored the checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from google.protobuf.message import DecodeError

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.metadata.name_table import (
    ASSET_COLLECTION,
    ASSET_PATHS,
    INIT_COLLECTIONS,
    INIT_SIGNATURE,
    editing_metadata,
)
from graphrewrite.ir.saved_model.files import drop_side_file
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime import schema

MAIN_OP = INIT_COLLECTIONS[0]


def initializers_of(model: Module) -> tuple[Node, ...]:
    """Every node that the MetaGraph names as an init op or a table initializer."""
    return _nodes(model, [name for names in _candidates(model) for name in names])


def init_ops(model: Module) -> tuple[Node, ...]:
    """The op that every loader runs, if there is one. It is the first that the MetaGraph names."""
    lists = _candidates(model, INIT_COLLECTIONS[:-1])
    return _nodes(model, next(filter(None, lists), []))


def implied_initializers(model: Module) -> list[Node]:
    """What sets up tables and local variables in a model that has no init op.

    Only `tf.saved_model.load` runs these by itself. A GraphDef lists none, so there they are the
    table initializers that need no input.
    """
    if init_ops(model):
        return []
    graph, meta = model._graph, model._meta_graph
    if meta is None:
        fillers = list(graph.find(*ops.TABLE_INITIALIZERS))
        fed = ancestors(graph.find("Placeholder") if fillers else (), lambda node: node.consumers)
        return [node for node in fillers if node not in fed]
    model._names.flush()
    local = meta.collection_def.get("local_variables")
    names = []
    for payload in local.bytes_list.value if local else ():
        with contextlib.suppress(DecodeError):
            names.append(schema.VariableDef.FromString(payload).initializer_name)
    settable = [
        n for n in _nodes(model, names) if all(a.op != "Placeholder" for a in ancestors([n]))
    ]
    return [*initializers_of(model), *settable]


def add_initializers(model: Module, nodes: Sequence[Node]) -> None:
    """Has the init op run `nodes` too, in no order with what it already runs."""
    if model._meta_graph is None:
        raise EditError("a GraphDef has no init op")
    old = init_ops(model)
    groups = [node for node in old if node.op == "NoOp" and not node.use_count]
    waits = [each for node in old for each in (node.control_inputs if node in groups else [node])]
    waits += [*implied_initializers(model), *nodes]
    root = model._graph.add("NoOp", name="init", control_inputs=waits)
    with editing_metadata(model) as meta:
        for key in INIT_COLLECTIONS[:-1]:
            meta.collection_def.pop(key, None)
        meta.collection_def[MAIN_OP].node_list.value.append(root.name)
        if INIT_SIGNATURE in meta.signature_def:
            meta.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = root.name
    model._graph.remove(*(node for node in groups if not node.named_by))


def drop_init_op(model: Module) -> None:
    """Has no loader initialize anything. The nodes stay."""
    with editing_metadata(model) as meta:
        meta.signature_def.pop(INIT_SIGNATURE, None)
        for key in INIT_COLLECTIONS:
            meta.collection_def.pop(key, None)


def drop_assets(model: Module) -> None:
    """Removes the asset files, and has no loader feed their paths."""
    with editing_metadata(model) as meta:
        del meta.asset_file_def[:]
        for key in (ASSET_COLLECTION, ASSET_PATHS):
            meta.collection_def.pop(key, None)
    for name in (*model._source.side_files, *model._source.added_files):
        if name.parts[0] == "assets":
            drop_side_file(model, name)


def _candidates(model: Module, keys: Sequence[str] = INIT_COLLECTIONS) -> list[list[str]]:
    meta, found = model._meta_graph, []
    if meta is not None:
        if INIT_SIGNATURE in meta.signature_def:
            found.append(
                [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
            )
        listed = (key for key in keys if key in meta.collection_def)
        found += [list(meta.collection_def[key].node_list.value) for key in listed]
    return found


def _nodes(model: Module, names: list[str]) -> tuple[Node, ...]:
    unique = dict.fromkeys(split_tensor_name(name)[0] for name in names)
    return tuple(model._graph[name] for name in unique if name in model._graph)

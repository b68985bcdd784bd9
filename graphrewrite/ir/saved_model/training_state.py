"""Drops what a model holds only for Python objects and for training. All loaders keep working."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Container, Iterator

from google.protobuf.message import DecodeError

from graphrewrite.ir.core.holds import Hold, Holder
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.metadata import collection_defs
from graphrewrite.ir.metadata.name_table import INIT_COLLECTIONS, editing_metadata
from graphrewrite.ir.saved_model import savers
from graphrewrite.ir.saved_model.resources import resource_id
from graphrewrite.ir.types.attr_names import GRADIENT_OP_TYPE
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

_TRAIN_SIGNATURE = "__saved_model_train_op"
_NEEDED_TO_LOAD = (*INIT_COLLECTIONS, "asset_filepaths")
_QUEUE_RUNNERS = "queue_runners"


def list_unlisted_variables(model: Module) -> None:
    """Has `tf.saved_model.load` make each resource variable once, for all that uses it.

    It would otherwise place the variable anew for the restore op and for each signature, and on
    another device find none. An alias stays unlisted, since Python renames what it makes.
    """
    if savers.saver_of(model) is None:  # Python would make one up.
        return
    handles = (node for graph in model.graphs for node in graph.find("VarHandleOp"))
    names = {node: node.attrs.get("shared_name") or node.name for node in handles}
    counts = Counter(names.values())
    listed = {entry.state for entry in init_entries(model)}
    reads = [
        add_snapshot(node)
        for node in list(model._graph.find("VarHandleOp"))
        if counts[names[node]] == 1 and not (node in listed or node.control_inputs)
    ]
    for trainable in (False, True):
        chosen = [(read, read) for read in reads if is_trainable(read.inputs[0].node) == trainable]
        savers.list_variables(model, chosen, is_trainable=trainable)


def is_trainable(variable: Node) -> bool:
    """Whether an object graph that is gone said so, or the model that it was imported from."""
    training = variable._graph._model._training
    return training is not None and resource_id(variable) in training.variables


def add_snapshot(variable: Node) -> Node:
    """The read by which a collection lists a resource variable."""
    name, attrs = f"{variable.name}/snapshot", {"dtype": variable.attrs["dtype"]}
    return variable.graph.add("ReadVariableOp", variable.outputs, name=name, attrs=attrs)


def drop_gradients(model: Module) -> None:
    """Drops custom gradients, unless the model itself differentiates when it runs."""
    if any(node for graph in model.graphs for node in graph.find("SymbolicGradient")):
        return
    for graph in model.graphs:
        for node in graph.nodes:
            if GRADIENT_OP_TYPE in node._proto.attr:
                node._store_attr(GRADIENT_OP_TYPE, None)
    functions = model._functions
    library = functions._library
    if entries := [*library.gradient, *library.registered_gradients]:
        functions._suspects.update({entry.gradient_func: None for entry in entries})
        del library.gradient[:], library.registered_gradients[:]
        functions._gradients, functions._holders = {}, None
        model._journal.other_changed()


@dataclasses.dataclass(frozen=True)
class InitEntry:
    """An entry of a collection that says how a variable is initialized or a queue is filled."""

    collection: str
    state: Node
    nodes: tuple[Node, ...]

    @property
    def only_lists(self) -> bool:
        """Whether it is one of `list_unlisted_variables`, whose initializer is the snapshot."""
        is_listing = self.collection in ("variables", "trainable_variables")
        return is_listing and len(set(self.nodes)) == 2 < len(self.nodes)


def init_entries(model: Module) -> list[InitEntry]:
    model._names.flush()
    return [entry for _, entry in _entries(model)]


def drop_bookkeeping(model: Module, *, keeping: Container[InitEntry] = ()) -> None:
    """Drops the train op, and the collections that no loader needs but for the entries given.

    Collections that only some other library can parse stay. So does the model's own saver.
    """
    model._names.flush()
    meta = model._meta_graph
    if meta is None:
        return
    kept: dict[str, list[bytes]] = {
        key: []
        for key, collection in meta.collection_def.items()
        if key not in _NEEDED_TO_LOAD
        and (key == "savers" or collection_defs.is_bookkeeping(key, collection))
    }
    for payload, entry in _entries(model):
        if entry in keeping:
            kept[entry.collection].append(payload)
    stale = [
        key
        for key, payloads in kept.items()
        if not payloads or payloads != list(meta.collection_def[key].bytes_list.value)
    ]
    if stale or _TRAIN_SIGNATURE in meta.signature_def:
        with editing_metadata(model):
            meta.signature_def.pop(_TRAIN_SIGNATURE, None)
            for key in stale:
                del meta.collection_def[key]
                if kept[key]:
                    meta.collection_def[key].bytes_list.value.extend(kept[key])


def interface_nodes(model: Module) -> list[Node]:
    """The nodes that stay named when the object graph, the saver and the bookkeeping are gone."""
    going = {(Holder.SAVER, ""), (Holder.OBJECT_GRAPH, ""), (Holder.SIGNATURE, _TRAIN_SIGNATURE)}
    going.add((Holder.COLLECTION, "saved_model_train_op"))
    return [
        node
        for node in model._graph.nodes
        if any(r.hold is Hold.PIN and (r.holder, r.key) not in going for r in node._references())
    ]


def _entries(model: Module) -> Iterator[tuple[bytes, InitEntry]]:
    meta, graph = model._meta_graph, model._graph
    collections: Proto = {} if meta is None else meta.collection_def
    for key in sorted(
        {*collection_defs.VARIABLE_COLLECTIONS, _QUEUE_RUNNERS}.intersection(collections)
    ):
        for payload in collections[key].bytes_list.value:
            try:
                names = _names_in(key, payload)
            except DecodeError:
                continue
            names = [split_tensor_name(name)[0] for name in names if name]
            if names and all(name in graph for name in names):
                nodes = tuple(graph[name] for name in names)
                yield payload, InitEntry(key, nodes[0], nodes)


def _names_in(key: str, payload: bytes) -> list[str]:
    """The names in an entry, that of the variable or queue first."""
    if key == _QUEUE_RUNNERS:
        queue = schema.QueueRunnerDef.FromString(payload)
        return [queue.queue_name, *queue.enqueue_op_name, queue.close_op_name, queue.cancel_op_name]
    entry = schema.VariableDef.FromString(payload)
    others = [entry.initializer_name, entry.initial_value_name, entry.snapshot_name]
    return [entry.variable_name, *others]

"""Reads a SavedObjectGraph, and the twin of it that the checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

CHECKPOINT_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
SIGNATURES = "signatures"


def object_graph_of(model: Module) -> Proto | None:
    meta = model._meta_graph
    return meta.object_graph_def if meta is not None and meta.object_graph_def.nodes else None


def is_only_meta_graph(model: Module) -> bool:
    """With several, `tf.saved_model.load` ignores the object graph."""
    return model.kind != "saved_model" or len(model._message.meta_graphs) == 1


def children(objects: Proto, object_id: int) -> dict[str, int]:
    """The attributes of an object. A number that names no object has none, and is none."""
    count = len(objects.nodes)
    references = objects.nodes[object_id].children if 0 <= object_id < count else ()
    return {ref.local_name: ref.node_id for ref in references if 0 <= ref.node_id < count}


def signature_objects(objects: Proto) -> dict[str, int]:
    return children(objects, children(objects, 0).get(SIGNATURES, -1))


def traces(objects: Proto, object_id: int) -> list[str]:
    """The concrete functions of an object, if it is a function."""
    if not 0 <= object_id < len(objects.nodes):
        return []
    item = objects.nodes[object_id]
    names = [*item.function.concrete_functions, item.bare_concrete_function.concrete_function_name]
    return [name for name in names if name in objects.concrete_functions]


def callables(objects: Proto) -> Iterator[tuple[str, int]]:
    """The traced functions besides signatures, by their paths of attributes, nearest first."""
    pending, seen = [("", 0)], {0}
    for path, parent in pending:
        for name, child in children(objects, parent).items():
            if traces(objects, child):
                yield path + name, child
            elif child not in seen and (parent, name) != (0, SIGNATURES):
                seen.add(child)
                if not objects.nodes[child].HasField("resource"):
                    pending.append((f"{path}{name}.", child))


def checkpoint_keys(model: Module) -> dict[int, dict[str, str]]:
    """For each object that has a value in the checkpoint, the key of each of its attributes."""
    checkpoint = model._checkpoint
    if CHECKPOINT_KEY not in checkpoint:
        return {}
    if (tensor := checkpoint[CHECKPOINT_KEY]).dtype is not DType.STRING or tensor.shape:
        return {}
    try:
        stored = schema.TrackableObjectGraph.FromString(tensor.numpy().item())
    except DecodeError:
        return {}
    return {
        object_id: {attribute.name: attribute.checkpoint_key for attribute in item.attributes}
        for object_id, item in enumerate(stored.nodes)
        if item.attributes
    }

"""The signature map of the object graph. No object is renumbered: other files refer to them."""

from __future__ import annotations

from collections.abc import Mapping

from graphrewrite.runtime.schema import Proto


def rekey_signatures(meta_graph: Proto, keys: Mapping[str, str | None]) -> None:
    """Renames entries of the signature map; one whose new key is None goes."""
    objects = meta_graph.object_graph_def
    entries = _children_of_map(objects)
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if (key := keys.get(entry.local_name, entry.local_name)) is not None:
            entry.local_name = key
        else:
            object_id = entry.node_id
            del entries[index]
            release_function(objects, object_id)


def release_function(objects: Proto, object_id: int) -> None:
    """Empties a function's object once nothing refers to it, and unlists its concrete functions."""
    if not 0 <= object_id < len(objects.nodes) or _reference_count(objects, object_id):
        return
    item = objects.nodes[object_id]
    names = [item.bare_concrete_function.concrete_function_name, *item.function.concrete_functions]
    traces = [ref.node_id for ref in item.children] if item.HasField("function") else []
    item.Clear()
    item.user_object.identifier = "_generic_user_object"
    item.user_object.version.producer = item.user_object.version.min_consumer = 1
    for trace in traces:
        if 0 <= trace < len(objects.nodes) and objects.nodes[trace].HasField(
            "bare_concrete_function"
        ):
            release_function(objects, trace)
    for name in names:
        _forget_if_unused(objects, name)


def _children_of_map(objects: Proto) -> Proto:
    for child in objects.nodes[0].children if objects.nodes else ():
        if child.local_name == "signatures" and 0 <= child.node_id < len(objects.nodes):
            return objects.nodes[child.node_id].children
    return []


def _reference_count(objects: Proto, node_id: int) -> int:
    references = (ref for item in objects.nodes for ref in (*item.children, *item.dependencies))
    return sum(reference.node_id == node_id for reference in references)


def _forget_if_unused(objects: Proto, name: str) -> None:
    for item in objects.nodes:
        others = (
            item.bare_concrete_function.concrete_function_name,
            item.captured_tensor.concrete_function,
        )
        if name in others or name in item.function.concrete_functions:
            return
    objects.concrete_functions.pop(name, None)

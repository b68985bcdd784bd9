"""The functions that `tf.saved_model.load` runs by way of the object graph."""

from collections.abc import Iterator

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import meta_graph_of
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.objects import callables, object_graph_of
from graphrewrite.runtime.schema import Proto

_RESOURCE_METHODS = ("_create_resource", "_initialize", "_destroy_resource")


def is_loaded_as_objects(model: Model) -> bool:
    """Whether `tf.saved_model.load` uses the object graph, rather than wrap the top graph."""
    return bool(_objects(model))


def methods(model: Model) -> list[str]:
    """What can be called on the loaded object besides its signatures, as paths of attributes."""
    return [path for path, _ in callables(object_graph_of(model))] if _objects(model) else []


def loaded_functions(model: Model) -> list[Function]:
    """The signatures, and whatever creates, restores, fills and destroys the model's resources."""
    objects = _objects(model)
    ids = []
    for item in objects:
        is_signature_map = item.user_object.identifier == "signature_map"
        ids += [
            child.node_id
            for child in item.children
            if is_signature_map or child.local_name in _RESOURCE_METHODS
        ]
        ids += [each.restore_function for _, each in sorted(item.saveable_objects.items())]
    names = [name for index in ids if 0 <= index < len(objects) for name in _traces(objects[index])]
    return [model.functions[name] for name in dict.fromkeys(names) if name in model.functions]


def bound_assets(model: Model) -> dict[Value, int]:
    """The arguments to which the loader binds an asset's path, with the asset's number."""
    meta, objects = meta_graph_of(model), _objects(model)
    bound = {}
    for function in loaded_functions(model):
        assert meta is not None
        trace = meta.object_graph_def.concrete_functions.get(function.name)
        ids = trace.bound_inputs if trace else ()
        for argument, index in zip(reversed(function.arguments), reversed(ids), strict=False):
            if 0 <= index < len(objects) and objects[index].HasField("asset"):
                bound[argument] = objects[index].asset.asset_file_def_index
    return bound


def _objects(model: Model) -> Proto:
    meta = meta_graph_of(model)
    return meta.object_graph_def.nodes if meta is not None and model.kind == "saved_model" else ()


def _traces(item: Proto) -> Iterator[str]:
    yield from item.function.concrete_functions
    yield item.bare_concrete_function.concrete_function_name

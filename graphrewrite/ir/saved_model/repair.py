"""Spells out in a TF1 SavedModel what only Python's loaders do by themselves."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from graphrewrite import ops
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.saved_model import savers
from graphrewrite.ir.saved_model.init_op import add_initializers, implied_initializers
from graphrewrite.ir.saved_model.restore_spec import RestoreSpec, add_restore_steps
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


def add_implied_setup(model: Module) -> int:
    """Gives a SavedModel the saver and the init op that it lacks. Counts what they set up."""
    if model.kind != "saved_model":
        return 0
    if entries := default_saver_entries(model):
        savers.extend_restore(model, lambda filename: add_restore_steps(filename, entries))
    if initializers := implied_initializers(model):
        add_initializers(model, [])
    return len(entries) + len(initializers)


def default_saver_entries(model: Module) -> dict[Value, list[RestoreSpec]]:
    """What the saver restores that Python makes up for a model with variables and no saver."""
    meta, graph = model._meta_graph, model._graph
    if meta is None or meta.HasField("saver_def") or "variables" not in meta.collection_def:
        return {}
    model._names.flush()
    entries = {}
    for payload in meta.collection_def["variables"].bytes_list.value:
        try:
            listed = schema.VariableDef.FromString(payload)
        except DecodeError:
            return {}
        name, _ = split_tensor_name(listed.variable_name)
        if name not in graph or graph[name].op not in ops.VARIABLES:
            return {}
        key, part = _key_and_part(name, listed.save_slice_info_def)
        spec = RestoreSpec(key.encode(), part.encode(), graph[name].attrs["dtype"])
        if spec.fetch(model._checkpoint) is None:
            return {}
        entries[graph[name].outputs[0]] = [spec]
    return entries


def _key_and_part(name: str, info: Proto) -> tuple[str, str]:
    if not info.full_name:
        return name, ""
    extents = (
        f"{start},{size}" for start, size in zip(info.var_offset, info.var_shape, strict=False)
    )
    return info.full_name, f"{' '.join(map(str, info.full_shape))} {':'.join(extents)}"

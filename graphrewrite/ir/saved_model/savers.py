"""The saver of a MetaGraph: the op by which every loader restores the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime import schema

# A saver must name a tensor that saves. Running this one fails, with its name for a message.
_NO_SAVING = "saver/this_model_is_for_inference_and_cannot_be_saved"


@dataclass(frozen=True)
class Saver:
    filename: Value
    restore: Node


def saver_of(model: Module) -> Saver | None:
    meta, graph = model._meta_graph, model._graph
    if meta is None or not meta.HasField("saver_def"):
        return None
    filename, index = split_tensor_name(meta.saver_def.filename_tensor_name)
    restore, _ = split_tensor_name(meta.saver_def.restore_op_name)
    if filename not in graph or restore not in graph:
        return None
    return Saver(graph[filename]._output(index or 0), graph[restore])


def new_saver(model: Module) -> Saver:
    """The nodes of a saver that restores nothing yet, for `set_saver`."""
    graph = model._graph
    default = graph.add_constant("model", name="saver/default_filename")
    filename = graph.add(
        "PlaceholderWithDefault", default.outputs, name="saver/filename", attrs={"shape": Shape(())}
    )
    return Saver(filename.outputs[0], graph.add("NoOp", name="saver/restore_all"))


def extend_restore(model: Module, build: Callable[[Value], Sequence[Node]]) -> None:
    """Has the restore op also run the nodes that `build` makes from the checkpoint's prefix."""
    if (saver := saver_of(model)) is None:
        set_saver(model, saver := new_saver(model))
    steps = [saver.restore, *build(saver.filename)]
    root = model._graph.add("NoOp", name="saver/restore", control_inputs=steps)
    with editing_metadata(model) as meta:
        meta.saver_def.restore_op_name = root.name


def only_restores(model: Module) -> bool:
    """Whether the saver is one that `set_saver` made."""
    meta = model._meta_graph
    return meta is not None and meta.saver_def.save_tensor_name == f"{_NO_SAVING}:0"


def set_saver(model: Module, saver: Saver) -> None:
    """Makes `saver` the model's only one. It restores, and no longer saves."""
    graph = model._graph
    if only_restores(model) and saver == saver_of(model):
        return
    if _NO_SAVING not in graph:
        graph.add("Placeholder", name=_NO_SAVING, attrs={"dtype": DType.STRING, "shape": Shape(())})
    with editing_metadata(model) as meta:
        meta.collection_def.pop("savers", None)
        meta.saver_def.CopyFrom(
            schema.SaverDef(
                filename_tensor_name=saver.filename.name,
                restore_op_name=saver.restore.name,
                save_tensor_name=f"{_NO_SAVING}:0",
                version=schema.SaverDef.V2,
            )
        )


def drop_saver(model: Module) -> None:
    """Only for a model that lists no variables, for which Python would make up a saver."""
    if model._meta_graph is not None and model._meta_graph.HasField("saver_def"):
        with editing_metadata(model) as meta:
            meta.ClearField("saver_def")
            meta.collection_def.pop("savers", None)


def list_variables(
    model: Module, variables: Iterable[tuple[Node, Node]], *, is_trainable: bool = False
) -> None:
    """Lists resource variables, so that Python owns them. Each is given as a read and a write."""
    entries = [
        schema.VariableDef(
            variable_name=read.inputs[0].name,
            snapshot_name=read.outputs[0].name,
            initializer_name=initializer.name,
            is_resource=True,
            trainable=is_trainable,
        )
        for read, initializer in variables
    ]
    if entries:
        with editing_metadata(model) as meta:
            for key in ("variables", "trainable_variables")[: 1 + is_trainable]:
                meta.collection_def[key].bytes_list.value.extend(
                    entry.SerializeToString() for entry in entries
                )

"""A model's message as another kind: GraphDef, MetaGraphDef or SavedModel."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite import ops
from graphrewrite.errors import ModelError
from graphrewrite.ir.core.module import Kind, Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ir.metadata.signatures import read_signatures
from graphrewrite.ir.saved_model.init_op import MAIN_OP, implied_initializers
from graphrewrite.ir.serde.serialize import finished_message
from graphrewrite.ir.storage.side_files import checkpoint_beside
from graphrewrite.ir.types.attr_names import CLUSTER
from graphrewrite.ir.types.shapes import write_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

_RESTORE_OPS = ("Restore", "RestoreSlice", "RestoreV2")


def check_convertible(model: Module, kind: Kind) -> None:
    """Refuses to leave weights or assets behind."""
    if kind == model.kind == "saved_model" and model._source.file is None:
        _check_needs_no_files(model)
    if kind != model.kind:
        _check_nothing_is_lost(model, kind)


def converted_message(model: Module, kind: Kind) -> Proto:
    """As `finished_message`, of the given kind."""
    message = finished_message(model)
    if kind == model.kind:
        return message
    if kind == "graph_def":
        return model._graph_def
    if kind == "meta_graph" and model._meta_graph is not None:
        return model._meta_graph
    saved_model = schema.SavedModel(saved_model_schema_version=1)
    meta = saved_model.meta_graphs.add()
    if model._meta_graph is None:
        meta.graph_def.CopyFrom(message)
        if names := [node.name for node in implied_initializers(model)]:
            main_op = meta.graph_def.node.add(name=model._graph.unique_name("init"), op="NoOp")
            main_op.input.extend(f"^{name}" for name in names)
            meta.collection_def[MAIN_OP].node_list.value.append(main_op.name)
        meta.meta_info_def.tensorflow_version = "1.0.0"  # The Session loader must parse one.
    else:
        meta.CopyFrom(model._meta_graph)
    for function in meta.graph_def.library.function:
        function.attr.pop(CLUSTER, None)  # tf.saved_model.load rejects what it does not know.
    if not meta.meta_info_def.tags:
        meta.meta_info_def.tags.append("serve")
    if not read_signatures(model) and model.outputs:
        signature = meta.signature_def["serving_default"]
        signature.method_name = "tensorflow/serving/predict"
        _describe(model.inputs, signature.inputs)
        _describe(model.outputs, signature.outputs)
    return saved_model if kind == "saved_model" else meta


def _restores(model: Module) -> bool:
    """Whether anything is read from a checkpoint: variables, but also mutable tables."""
    return any(node.consumers for graph in model.graphs for node in graph.find(*_RESTORE_OPS))


def _check_needs_no_files(model: Module) -> None:
    if assets(model._meta_graph) or (model._checkpoint.is_empty and _restores(model)):
        raise ModelError(
            "The model was made from a message, which holds neither its checkpoint nor its assets. "
            "Load it from its folder, or take the result with `to_proto`."
        )


def _check_nothing_is_lost(model: Module, kind: Kind) -> None:
    graphs, has_weights = model.graphs, not model._checkpoint.is_empty
    has_variables = any(any(graph.find(*ops.VARIABLES)) for graph in graphs)
    restores = _restores(model)
    if kind == "saved_model" and model.kind == "meta_graph" and restores and not has_weights:
        file = model._source.file
        hint = f" Give it the prefix {checkpoint_beside(file)}." if file else ""
        raise ModelError(f"A SavedModel needs the MetaGraph's checkpoint, which is absent.{hint}")
    if kind == "graph_def" and has_weights and (has_variables or restores):
        raise ModelError(
            "A GraphDef cannot hold the weights in the checkpoint. Write a SavedModel, or freeze "
            "variables first, with the preset `portable` or the pass `freeze_variables`."
        )
    if model.kind == "saved_model" and assets(model._meta_graph):
        raise ModelError(f"A {kind} cannot hold the model's asset files. Write a SavedModel.")


def _describe(values: Sequence[Value], infos: Proto) -> None:
    for value in values:
        info = infos[value.node.name if value.index == 0 else f"{value.node.name}_{value.index}"]
        if info.name:
            info = infos[value.name]
        info.name, info.dtype = value.name, value.dtype or 0
        write_shape(value.shape, info.tensor_shape)

"""Gives the top graph what only the object graph knows, so that it can stand alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphrewrite import ops
from graphrewrite.errors import ModelError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import INIT_SIGNATURE, editing_metadata
from graphrewrite.ir.metadata.signatures import read_signatures
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.captures import Captures
from graphrewrite.ir.object_graph.links import argument_keys
from graphrewrite.ir.object_graph.training import training_of
from graphrewrite.ir.saved_model import savers
from graphrewrite.ir.saved_model.anonymous_tables import name_anonymous_tables
from graphrewrite.ir.saved_model.files import drop_side_file
from graphrewrite.ir.saved_model.init_op import MAIN_OP, init_ops
from graphrewrite.ir.saved_model.resources import (
    nodes_needed,
    resource_id,
    resource_of,
    resource_uses,
    restore_steps,
)
from graphrewrite.ir.saved_model.restore_spec import (
    TABLE_PARTS,
    RestoreSpec,
    add_restore_steps,
)
from graphrewrite.ir.saved_model.training_state import list_unlisted_variables
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, are_compatible
from graphrewrite.runtime.schema import Proto

_KERAS_METADATA = Path("keras_metadata.pb")
_NAMES_SHOWN = 8
DERIVED_ATTRIBUTES = ("variables", "trainable_variables", "resources", "assets", objects.SIGNATURES)
"""All that the root of a derived object graph has, besides Keras's endpoints."""


@dataclass(frozen=True)
class Unrestored:
    """A variable or table that `tf.saved_model.load` restores, and the saver does not."""

    handle: Value
    resource: Node
    keys: dict[str, str]


def unrestored_state(model: Module) -> list[Unrestored]:
    """Those of them that a signature, an output or the init op uses."""
    if objects.object_graph_of(model) is None:
        return []
    outputs = [
        v for s in read_signatures(model).values() for t in s.outputs.values() for v in t.values
    ]
    targets = [
        *init_ops(model),
        *model.targets,
        *map(model._graph.__getitem__, model._signature_targets.values()),
    ]
    uses = resource_uses(nodes_needed([*outputs, *model.outputs], targets))
    wanted = {resource_id(use.resource) for use in uses}.difference(restore_steps(model))
    keys = objects.checkpoint_keys(model) if wanted else {}
    found = {}
    for handle, object_id in Captures(model).handles.items() if keys else ():
        resource = resource_of(handle)
        if resource and resource_id(resource) in wanted and object_id in keys:
            found[resource_id(resource)] = Unrestored(handle, resource, keys[object_id])
    return list(found.values())


def restore_captured_state(model: Module) -> int:
    """Has the saver restore all that the object graph does, and counts what it had missed."""
    if objects.object_graph_of(model) is None:
        return 0
    steps = {state.handle: _entries(model, state) for state in unrestored_state(model)}
    if steps:
        savers.extend_restore(model, lambda filename: add_restore_steps(filename, steps))
    return len(steps) + name_anonymous_tables(model)


def drop_object_graph(model: Module, *, listing_variables: bool = True) -> str | None:
    """Leaves the top graph as the only one to edit. The writer derives a new object graph from it.

    Returns a warning of what users lose, if they lose anything. Functions that only the object
    graph needed go when the pass ends. A caller that turns `listing_variables` off calls
    `list_unlisted_variables` later.
    """
    if objects.object_graph_of(model) is None:
        return None
    warning = _describe_loss(model)
    call_signatures_without_outputs(model)
    restore_captured_state(model)
    model._training = training_of(model)
    with editing_metadata(model) as meta:
        meta.ClearField("object_graph_def")
        # Without an object graph, tf.saved_model.load takes the init op for an ordinary signature.
        if INIT_SIGNATURE in meta.signature_def:
            names = [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
            meta.collection_def[MAIN_OP].node_list.value[:] = names[:1]
            del meta.signature_def[INIT_SIGNATURE]
    drop_side_file(model, _KERAS_METADATA)
    if savers.saver_of(model) is None:
        model._checkpoint.drop(model._checkpoint.keys())
    if listing_variables:
        list_unlisted_variables(model)
    return warning


def call_signatures_without_outputs(model: Module) -> None:
    """A SignatureDef cannot name what such a signature does, so a call is pinned for it."""
    graph: Proto = objects.object_graph_of(model)
    targets = {}
    for key, signature in read_signatures(model).items():
        object_id = objects.signature_objects(graph).get(key, -1)
        if signature.outputs or key in model._signature_targets:
            continue
        for trace in objects.traces(graph, object_id):
            if calls := [n for n in model.functions[trace].callers if n.graph is model._graph]:
                targets[key] = calls[0].name
            elif (keys := argument_keys(graph.nodes[object_id], signature)) is not None:
                inputs = [signature.inputs[name].values[0] for name in keys]
                targets[key] = Captures(model).call(trace, inputs, name=key).name
            else:
                raise ModelError(
                    f"The signature '{key}' has no outputs, and its function takes other inputs. "
                    "Leave it out with keep_signatures."
                )
    if targets:
        with editing_metadata(model):
            model._signature_targets.update(targets)


def _entries(model: Module, state: Unrestored) -> Sequence[RestoreSpec]:
    resource, checkpoint = state.resource, model._checkpoint
    key = next(iter(state.keys.values()))
    is_table = "key_dtype" in resource.attrs
    names = [key + part for part in TABLE_PARTS] if is_table else [key]
    if is_table and names[0] not in checkpoint:  # Newer exports list the two parts themselves.
        names = sorted(state.keys.values())
    is_known = resource.op in ops.VARIABLES or is_table
    if not is_known or len(names) != 1 + is_table or not all(n in checkpoint for n in names):
        raise ModelError(
            f"Only tf.saved_model.load can restore the {resource.op} '{state.handle.node.name}', "
            f"from '{key}'. The top graph would be left without it."
        )
    declared, stored = resource.attrs.get("shape", Shape()), Shape(checkpoint[names[0]].shape)
    if not is_table and not are_compatible(declared, stored):
        raise ModelError(
            f"The variable '{state.handle.node.name}' is {declared}, and its entry '{key}' is "
            f"{stored}. If it is a shard of a ShardedVariable, the export does not say which, and "
            "answers wrongly in tf.saved_model.load too. Export it with the variable in one piece."
        )
    return [RestoreSpec.whole(name, DType(checkpoint[name].dtype)) for name in names]


def _describe_loss(model: Module) -> str | None:
    graph, kept = objects.object_graph_of(model), model._object_links.methods
    if set(objects.children(graph, 0)) <= {*DERIVED_ATTRIBUTES, *kept}:
        return None
    staying = ", ".join(f"`.{name}`" for name in (objects.SIGNATURES, *kept))
    warning = f"The object graph is replaced: tf.saved_model.load now offers {staying} only."
    if lost := [path for path, _ in objects.callables(graph) if path not in kept]:
        more = f" and {len(lost) - _NAMES_SHOWN} more" * (len(lost) > _NAMES_SHOWN)
        warning += f" No longer callable: {', '.join(lost[:_NAMES_SHOWN])}{more}."
    return warning

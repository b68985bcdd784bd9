"""Keeps a model's own object graph in step with edits of its top graph."""

from __future__ import annotations

import copy
import dataclasses

from graphrewrite import ops
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.library import remove_orphaned_functions
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.metadata.signatures import Signature, read_signatures
from graphrewrite.ir.object_graph import objects, structures
from graphrewrite.ir.object_graph.captures import Captures, new_resource
from graphrewrite.ir.object_graph.carry_over import (
    call_signatures_without_outputs,
    drop_object_graph,
    restore_captured_state,
)
from graphrewrite.ir.object_graph.links import argument_keys, bound_inputs, init_nodes
from graphrewrite.ir.object_graph.object_writer import ObjectWriter, bind, inputs_of, narrows
from graphrewrite.ir.object_graph.state_objects import is_large_constant
from graphrewrite.ir.object_graph.subgraph import Subgraph
from graphrewrite.ir.saved_model.signature_functions import release_function
from graphrewrite.ir.types.shapes import read_shape
from graphrewrite.runtime.schema import Proto

_WRAPPER_OPS = ops.PARTITIONED_CALLS | {"Const", "Identity", "IdentityN"}


def graphs_agree(model: Module) -> bool:
    """Whether no edit since loading can have made the two graphs compute different things."""
    links = model._object_links
    return links is None or links.agreed_at == model._journal.revision


def mark_agreement(model: Module) -> None:
    """For the runner, after an exact pass of ours on graphs that agreed."""
    if links := model._object_links:
        count = model._journal.revision
        model._object_links = dataclasses.replace(
            links, agreed_at=count, init_nodes=init_nodes(model)
        )


def keep_top_graph_flat(model: Module) -> None:
    """Has a derived object graph copy the network, for tools that cannot follow a call."""
    if links := model._object_links:
        model._object_links = dataclasses.replace(links, keeps_top_graph_flat=True)


def stale_signatures(model: Module) -> list[str]:
    """Those whose part of the top graph is no longer just a call of their own function."""
    if objects.object_graph_of(model) is None or graphs_agree(model):
        return []
    captures = Captures(model)
    return [key for key, s in read_signatures(model).items() if not _is_current(key, s, captures)]


def settle_object_graph(model: Module) -> list[str]:
    """Drops the object graph if it cannot follow the edits. Returns warnings of what is lost."""
    if model._object_links is None or graphs_agree(model):
        return []
    warnings = []
    if objects.object_graph_of(model) is not None and (reason := _why_obsolete(model)):
        warnings += [f"{warning} {reason}" for warning in filter(None, [drop_object_graph(model)])]
    links, signatures = model._object_links, read_signatures(model)
    lost = [name for name, method in links.methods.items() if not bind(method, signatures)]
    if objects.object_graph_of(model) is None:
        warnings += [
            f"The method `{name}` is no longer callable: no signature is like it." for name in lost
        ]
        methods = {name: method for name, method in links.methods.items() if name not in lost}
        model._object_links = dataclasses.replace(links, methods=methods)
        return warnings
    for name in stale_signatures(model) if links.methods else ():
        if name in links.methods and not _follows(model, name) and _computes_on_top(model, name):
            warnings.append(f"The method `{name}` keeps its old inputs, and so lacks this edit.")
    return warnings


def refresh_signatures(model: Module) -> None:
    """Rebuilds the functions of stale signatures, and of the Keras endpoints that they are."""
    stale = stale_signatures(model)
    call_signatures_without_outputs(model)
    restore_captured_state(model)  # A signature that was edited is to run in every loader.
    captures = Captures(model)
    writer = ObjectWriter(model, copy.copy(captures.graph))
    constants: dict[Value, int] = {}

    def object_of(value: Value) -> int | None:
        if (found := captures.object_of(value)) is not None:
            return found
        if value not in constants and is_large_constant(value, stays_on_top=True):
            constants[value] = writer.add(constant={"operation": value.node.name})
        return constants.get(value)

    replaced = []
    for key in stale:
        network = writer.outline(key, object_of)
        replaced.append(objects.signature_objects(writer.graph).get(key))
        writer.set_signature(key, network)
        method = model._object_links.methods.get(key)
        if method and _follows(model, key) and (binding := bind(method, read_signatures(model))):
            replaced.append(objects.children(writer.graph, 0).get(key))
            writer.set_method(key, method, binding, network)
    for object_id in filter(None, replaced):
        release_function(writer.graph, object_id)
    with editing_metadata(model) as meta:
        meta.object_graph_def.CopyFrom(writer.graph)
        model._signature_targets.clear()
    remove_orphaned_functions(model)


def _follows(model: Module, name: str) -> bool:
    """A method keeps its own function rather than refuse calls that it used to take."""
    method, signatures = model._object_links.methods[name], read_signatures(model)
    binding = bind(method, signatures)
    return bool(
        binding and binding.signature == name and not narrows(method, binding, signatures[name])
    )


def _subgraph(model: Module, key: str, captures: Captures) -> Subgraph:
    signature = read_signatures(model)[key]
    inputs = {each.value: each.shape for each in inputs_of(signature)}
    outputs = [value for tensor in signature.outputs.values() for value in tensor.values]
    return Subgraph(inputs, outputs, [], captures.object_of)


def _computes_on_top(model: Module, key: str) -> bool:
    return any(node.op not in _WRAPPER_OPS for node in _subgraph(model, key, Captures(model)).nodes)


def _why_obsolete(model: Module) -> str | None:
    if not init_nodes(model) <= model._object_links.init_nodes:
        return "The init op has changed."
    captures = Captures(model)
    for key in stale_signatures(model):
        for node in _subgraph(model, key, captures).nodes:
            if node.op in ops.REF_VARIABLES or any(map(new_resource, node.outputs)):
                return f"It has no object for '{node.name}', which the signature '{key}' uses."
    return None


def _is_current(key: str, signature: Signature, captures: Captures) -> bool:
    graph = captures.graph
    object_id = objects.signature_objects(graph).get(key, -1)
    traces = objects.traces(graph, object_id)
    if not traces:
        return False
    keys, trace = (
        argument_keys(graph.nodes[object_id], signature),
        graph.concrete_functions[traces[0]],
    )
    if keys is None or not _has_specs(trace, signature, keys):
        return False
    fed = [signature.inputs[name].values[0] for name in keys]
    outputs = [_source(v) for tensor in signature.outputs.values() for v in tensor.values]
    if not outputs:
        return True
    node = outputs[0].node
    call = plain_call(node)
    if call is None or call.functions[0].name != traces[0] or list(node.outputs) != outputs:
        return False
    bound = bound_inputs(node, graph)
    return (
        not (node.control_inputs or node.can_be_fed)
        and [_source(value) for value in call.operands[: len(fed)]] == fed
        and len(call.operands) == len(fed) + len(bound)
        and all(captures.object_of(_source(value)) == object_id for value, object_id in bound)
    )


def _has_specs(trace: Proto, signature: Signature, keys: list[str]) -> bool:
    outputs = trace.output_signature.dict_value.fields
    leaves = list(structures.leaves(trace.canonicalized_input_signature))
    inputs = [leaf for _, leaf in leaves]
    names = [leaf.tensor_spec_value.name or path[-1] for path, leaf in leaves if path]
    if set(outputs) != set(signature.outputs) or names != keys:
        return False
    pairs = [*zip(inputs, map(signature.inputs.__getitem__, keys), strict=True)]
    pairs += [(outputs[name], tensor) for name, tensor in signature.outputs.items()]
    specs = [(leaf.tensor_spec_value, t) for leaf, t in pairs if leaf.HasField("tensor_spec_value")]
    return all((spec.dtype, read_shape(spec.shape)) == (t.dtype, t.shape) for spec, t in specs)


def _source(value: Value) -> Value:
    """The value behind Identity and IdentityN nodes that wait for nothing."""
    seen = set()
    while (node := value.node).op in ("Identity", "IdentityN") and value not in seen:
        if node.control_inputs or node.can_be_fed or value.index >= len(node.inputs):
            break
        seen.add(value)
        value = node.inputs[value.index]
    return value

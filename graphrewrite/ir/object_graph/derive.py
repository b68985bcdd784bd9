"""Builds a new object graph from the top graph."""

from __future__ import annotations

from collections.abc import Mapping

from graphrewrite import ops
from graphrewrite.ir.core.calls import add_call
from graphrewrite.ir.core.holds import Holder
from graphrewrite.ir.core.library import remove_orphaned_functions
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import editing_metadata, gather_assets
from graphrewrite.ir.metadata.signatures import read_signatures
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.object_writer import Network, ObjectWriter, bind
from graphrewrite.ir.object_graph.state_objects import StateObjects
from graphrewrite.ir.object_graph.training import add_gradients
from graphrewrite.ir.saved_model.init_op import implied_initializers, init_ops
from graphrewrite.ir.types.attr_names import OUTLINED, OUTPUT_SHAPES
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


def derive_object_graph(model: Module) -> None:
    """The signatures become functions. The top graph calls them too, unless it is to stay flat.

    An EditError leaves the model half edited, so this is for a copy.
    """
    links, signatures = model._object_links, read_signatures(model)
    stays_flat = links.keeps_top_graph_flat or _feeds_inner_tensors(model)
    writer = ObjectWriter(model, schema.SavedObjectGraph())
    root = writer.add_container()
    writer.set_child(root, objects.SIGNATURES, writer.add_container("signature_map"))
    state = StateObjects(model, writer, stays_flat=stays_flat)
    # The default signature goes first, so that it needs no wrapper.
    keys = sorted(signatures, key="serving_default".__ne__)
    networks = {key: writer.outline(key, state.object_of) for key in keys}
    for key, network in networks.items():
        writer.set_signature(key, network)
    for name, method in links.methods.items():
        if binding := bind(method, signatures):
            writer.set_method(name, method, binding, networks[binding.signature])
    state.add_initializer([*init_ops(model), *implied_initializers(model)])
    state.check_no_aliases()
    lists = {
        "variables": state.variables,
        "trainable_variables": [
            i for i in state.variables if writer.graph.nodes[i].variable.trainable
        ],
        "resources": state.resources,
        "assets": state.assets,
    }
    for name, members in lists.items():
        writer.set_child(root, name, listed := writer.add_container("trackable_list_wrapper"))
        for index, member in enumerate(members):
            writer.graph.nodes[listed].children.add(local_name=str(index), node_id=member)

    add_gradients(model, writer.graph)
    stored = _checkpoint_graph(writer.graph, state.checkpoint_keys)
    model._checkpoint.replace(objects.CHECKPOINT_KEY, Tensor(stored.SerializeToString()))
    with editing_metadata(model) as meta:
        meta.object_graph_def.CopyFrom(writer.graph)
        gather_assets(meta)
        for key in ("variables", "trainable_variables"):  # Only a model without objects needs them.
            meta.collection_def.pop(key, None)
        model._signature_targets.clear()
    if not stays_flat:
        for key, network in networks.items():
            _call_on_top(model, key, network)
        _remove_unneeded(model, [n for each in networks.values() for n in each.subgraph.nodes])
    remove_orphaned_functions(model)


def _checkpoint_graph(graph: Proto, keys: Mapping[int, tuple[str, str]]) -> Proto:
    stored = schema.TrackableObjectGraph()
    for object_id, item in enumerate(graph.nodes):
        twin = stored.nodes.add(children=item.children)
        if object_id in keys:
            twin.attributes.add(name=keys[object_id][0], checkpoint_key=keys[object_id][1])
    return stored


def _feeds_inner_tensors(model: Module) -> bool:
    """A caller may feed these in a signature that does not list them, which a call would ignore."""
    listed = [
        v for s in read_signatures(model).values() for t in s.inputs.values() for v in t.values
    ]
    return bool(model.inputs) or any(v.node.op not in ops.PLACEHOLDERS for v in listed)


def _call_on_top(model: Module, key: str, network: Network) -> None:
    """Has the outputs of a signature, which keep their names, come from a call of its function."""
    subgraph = network.subgraph
    positions = {value: index for index, value in enumerate(subgraph.outputs)}
    ends = dict.fromkeys(value.node for value in positions if value.node in subgraph.nodes)
    has_optional_input = any(
        n.op == "PlaceholderWithDefault" and n.named_by for n in subgraph.nodes
    )
    if subgraph.has_v1_semantics or has_optional_input or not ends:
        return
    if not all(_is_only_output_of(key, node, positions) for node in ends):
        return
    call = add_call(model._graph, network.function, [*subgraph.inputs, *subgraph.captures.values()])
    call.attrs[OUTLINED] = True
    # Grappler inlines a stateful call only if a control edge leaves it, and only by inlining does
    # it soft-place the devices inside.
    done = [model._graph.add("NoOp", control_inputs=[call])] if network.function.is_stateful else []
    for node in ends:
        results = [call.outputs[positions[value]] for value in node.outputs]
        node.control_inputs, node.colocated_with = tuple(done), ()
        node.become("Identity" if len(results) == 1 else "IdentityN", results)
        node.requested_device = ""
        for name in [name for name in node.attrs if name.startswith("_") and name != OUTPUT_SHAPES]:
            node._store_attr(name, None)


def _is_only_output_of(key: str, node: Node, outputs: Mapping[Value, int]) -> bool:
    holders = {(ref.holder, ref.key) for ref in node._references()}
    is_whole = all(value in outputs for value in node.outputs)
    return is_whole and holders == {(Holder.SIGNATURE, key)} and not node.can_be_fed


def _remove_unneeded(model: Module, candidates: list[Node]) -> None:
    graph, suspects = model._graph, dict.fromkeys(candidates)
    roots = (
        node for node in graph if node.named_by or (node not in suspects and not _is_snapshot(node))
    )
    needed = ancestors(roots)
    graph.remove(*(node for node in graph if node not in needed), drop_bookkeeping=True)


def _is_snapshot(node: Node) -> bool:
    return node.op == "ReadVariableOp" and not node.use_count

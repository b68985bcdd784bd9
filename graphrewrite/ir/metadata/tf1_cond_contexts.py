"""The steps of taking a TF1 conditional apart."""

from __future__ import annotations

from collections.abc import Collection

from google.protobuf.message import DecodeError

from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.holds import Hold, Holder
from graphrewrite.ir.core.node import Node, Reference
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

_COLLECTIONS = {"cond_ctxt": "cond_context", "while_ctxt": "while_context"}


def is_named(node: Node, port: int | None = None) -> bool:
    """Whether more than the records of control flow name `node`, or its output `port`."""
    return any(
        ref.hold >= Hold.FOLLOW and not _is_context(ref) and port in (None, ref.index)
        for ref in node._references()
    )


def _is_context(reference: Reference) -> bool:
    return reference.holder is Holder.COLLECTION and reference.key in _COLLECTIONS.values()


def dissolve_contexts(graph: Graph, pivots: Collection[Node]) -> None:
    """Ends the records of the branches with these pivots. What they held moves one level out.

    TensorFlow builds a gradient from the context that it finds a node in, so a branch that is no
    longer conditional cannot keep its own.
    """
    meta = graph._model._meta_graph
    if meta is None or graph is not graph._model._graph:
        return
    names = {
        node._name
        for node in pivots
        if any(ref.hold >= Hold.FOLLOW and _is_context(ref) for ref in node._references())
    }
    if not names:
        return
    with editing_metadata(graph._model):
        for kind, key in _COLLECTIONS.items():
            if key in meta.collection_def and meta.collection_def[key].HasField("bytes_list"):
                _dissolve_in_collection(meta.collection_def, kind, names)


def _dissolve_in_collection(collections: Proto, kind: str, pivots: set[str]) -> None:
    entries = collections[_COLLECTIONS[kind]].bytes_list.value
    top = schema.CondContextDef()  # Stands for the graph itself.
    try:
        for payload in entries:
            getattr(top.nested_contexts.add(), kind).MergeFromString(payload)
    except DecodeError:
        return
    pending = [top]
    while pending:
        context = pending.pop()
        _dissolve_children(context, pivots)
        pending += [getattr(nested, _kind(nested)) for nested in context.nested_contexts]
    del entries[:]
    for nested in top.nested_contexts:
        payload = getattr(nested, _kind(nested)).SerializeToString(deterministic=True)
        collections[_COLLECTIONS[_kind(nested)]].bytes_list.value.append(payload)
    if not entries:
        del collections[_COLLECTIONS[kind]]


def _dissolve_children(context: Proto, pivots: set[str]) -> None:
    kept, pending = [], list(reversed(context.nested_contexts))
    members = dict.fromkeys(context.values_def.values)
    while pending:
        nested = pending.pop()
        branch = nested.cond_ctxt
        if _kind(nested) != "cond_ctxt" or split_tensor_name(branch.pivot_name)[0] not in pivots:
            kept.append(nested.SerializeToString())
            continue
        outer = {*branch.values_def.external_values, branch.pred_name}
        members |= dict.fromkeys(name for name in branch.values_def.values if name not in outer)
        pending += reversed(branch.nested_contexts)
    context.values_def.values[:] = members
    del context.nested_contexts[:]
    for payload in kept:
        context.nested_contexts.add().MergeFromString(payload)


def _kind(nested: Proto) -> str:
    return nested.WhichOneof("ctxt") or "cond_ctxt"

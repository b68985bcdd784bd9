"""Adds or strips the attributes that have their op's default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.op_defs import Op
from graphrewrite.runtime.schema import Proto


def strip_defaults(model: Module) -> int:
    """Returns how many were stripped. An op that is not registered keeps its attributes."""
    count = 0
    for node, op in _nodes_with_ops(model):
        attrs = node._proto.attr
        for name, default in op.defaults.items() if op.is_registered else ():
            # Bytes, since 0.0 equals -0.0.
            if name in attrs and attrs[name].SerializeToString() == default.SerializeToString():
                node._store_attr(name, None)
                count += 1
    _record(model, stripped=True)
    return count


def add_defaults(model: Module) -> int:
    """Returns how many were added. Those that the model's exporter did not know are left out."""
    listed = (
        () if model._meta_graph is None else model._meta_graph.meta_info_def.stripped_op_list.op
    )
    known_at_export = {op.name: {attr.name for attr in op.attr} for op in listed}
    count = 0
    for node, op in _nodes_with_ops(model):
        defaults: Mapping[str, Proto] = op.defaults
        known = known_at_export.get(op.name, defaults)
        for name, default in defaults.items():
            if name in known and name not in node._proto.attr:
                node._store_attr(name, default)
                count += 1
    _record(model, stripped=False)
    return count


def _nodes_with_ops(model: Module) -> Iterator[tuple[Node, Op]]:
    for graph in model.graphs:
        for node in graph.nodes:
            if node._op not in model._functions and (op := node._definition()):
                yield node, op


def _record(model: Module, *, stripped: bool) -> None:
    meta = model._meta_graph
    if meta is not None and meta.meta_info_def.stripped_default_attrs != stripped:
        meta.meta_info_def.stripped_default_attrs = stripped
        model._journal.other_changed()

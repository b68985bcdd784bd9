"""The steps of putting a function's body in the place of a call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphrewrite.ir.core import type_checks
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import (
    ASSIGNED_DEVICE,
    COLOCATION,
)
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor

_ATTRS_OF_ANY_NODE = (COLOCATION, ASSIGNED_DEVICE, "_output_shapes")


def join_contexts(nodes: Iterable[Node], *, like: Node) -> None:
    """Lists `nodes` in the TF1 control flow contexts of `like`, which gradients rely on."""
    for node in nodes:
        node._graph._model._names.join_contexts(node, like=like)


def forward(node: Node, values: Sequence[Value]) -> None:
    """Turns `node`, in place, into an Identity, IdentityN or NoOp that hands on `values`."""
    op = {0: "NoOp", 1: "Identity"}.get(len(values), "IdentityN")
    type_checks.reshape_node(node, op, list(values))
    for name in sorted(node._proto.attr):
        if name.startswith("_") and name not in _ATTRS_OF_ANY_NODE:
            node._store_attr(name, None)


def become_identity(node: Node, value: Value, *, port: int = 0) -> None:
    """Turns a Switch or Merge, in place, into an Identity of `value`, which output `port` was.

    No other output may be read or named, and `port` may be named only if it is 0.
    """
    graph, first = node._graph, node._output(0)
    if port:
        node._output(port).redirect(first)
    for reference in graph._references.pop(node, ()):
        if reference.index in (None, port):
            reference.index = None if reference.index is None else 0
            graph._hold(reference, node)
        else:
            reference.node = None
    type_checks.reshape_node(node, "RefIdentity" if first.is_ref else "Identity", [value])


def become_identity_n(node: Node, values: Sequence[Value]) -> None:
    type_checks.reshape_node(node, "IdentityN", list(values))


def become(node: Node, op: str, inputs: Sequence[Value], tensor: Tensor | None = None) -> None:
    """Gives a node another op and inputs whatever its readers take. A Const holds `tensor`."""
    graph = node._graph
    definition = type_checks.require_op(graph, op)
    ports = definition.inputs
    implied = {name for p in ports for name in (p.type_attr, p.number_attr, p.type_list_attr)}
    for name in sorted(node._proto.attr):
        is_kept = name in (COLOCATION, ASSIGNED_DEVICE) or name in definition.attr_kinds
        if name in implied or not (is_kept or (name.startswith("_") and tensor is None)):
            node._store_attr(name, None)
    node._proto.ClearField("experimental_type")
    graph._lazy_values.pop(node, None)
    graph._set_op(node, op)
    node._connect(inputs)
    for name, attr in type_checks.infer_attrs(definition, inputs, node._proto.attr).items():
        node._store_attr(name, attr)
    if tensor is not None:
        node._store_attr("dtype", encode("dtype", tensor.dtype))
        node._write_constant(tensor)


def cut_to_constant(value: Value, tensor: Tensor) -> Value:
    """Has all that reads `value` read a constant, which keeps the name where it can."""
    node = _cut(value, "Const", {"dtype": tensor.dtype, "value": tensor})
    if tensor.dtype in HOST_ONLY_DTYPES:
        node.assigned_device = node.requested_device = ""
    return node.outputs[0]


def cut_to_placeholder(value: Value, shape: Shape) -> Value:
    """As `cut_to_constant`, with a Placeholder."""
    return _cut(value, "Placeholder", {"dtype": value.dtype, "shape": shape}).outputs[0]


def _cut(value: Value, op: str, attrs: Mapping[str, Any]) -> Node:
    node, graph = value.node, value.node.graph
    if node in graph and len(node.outputs) == 1 and node._output_slots() is not None:
        node._connect(())
        node.control_inputs = node.colocated_with = ()
        for name in sorted(set(node._proto.attr) - {COLOCATION}):
            node._store_attr(name, None)
        node._proto.ClearField("experimental_type")
        graph._lazy_values.pop(node, None)
        graph._set_op(node, op)
        for name, attr in attrs.items():
            node._store_attr(name, encode(name, attr))
        return node
    suffix = value.index if node in graph else "bound"
    new = graph.add(op, name=f"{node.name}/{suffix}", attrs=attrs)
    value.redirect(new.outputs[0])
    for consumer in () if node in graph else node.control_consumers:
        consumer.control_inputs = tuple(new if n is node else n for n in consumer.control_inputs)
    return new

"""Changes of a node's op that need more than `Node.become` allows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from graphrewrite.ir.core import type_checks
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import (
    ASSIGNED_DEVICE,
)
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor


def join_contexts(nodes: Iterable[Node], *, like: Node) -> None:
    """Lists `nodes` in the TF1 control flow contexts of `like`, which gradients rely on."""
    for node in nodes:
        node._graph._model._names.join_contexts(node, like=like)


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
    node.become("RefIdentity" if first.is_ref else "Identity", [value])


def cut_to_constant(value: Value, tensor: Tensor) -> Value:
    """Replaces `value` with a constant, under the same name where that is possible."""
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
        type_checks.change_op(node, op, [], attrs, is_retyping=True)
        node.control_inputs = node.colocated_with = ()
        for name in {*node._marks(), ASSIGNED_DEVICE}:
            node.attrs.pop(name, None)
        return node
    suffix = value.index if node in graph else "bound"
    new = graph.add(op, name=f"{node.name}/{suffix}", attrs=attrs)
    value.redirect(new.outputs[0])
    for consumer in () if node in graph else node.control_consumers:
        consumer.control_inputs = tuple(new if n is node else n for n in consumer.control_inputs)
    return new


def variable_to_constant(variable: Node, tensor: Tensor) -> None:
    """Turns a variable into a Const. The caller must retype the readers of its handle."""
    type_checks.change_op(variable, "Const", [], {"value": tensor}, is_retyping=True)

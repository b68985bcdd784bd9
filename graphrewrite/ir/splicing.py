"""The steps of putting a function's body in the place of a call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphrewrite.ir import typing_rules
from graphrewrite.ir.calls import Call
from graphrewrite.ir.node import Node
from graphrewrite.ir.types.attr_names import ASSIGNED_DEVICE, COLOCATION, GRADIENT_OP_TYPE
from graphrewrite.ir.value import Value

_ATTRS_OF_ANY_NODE = (COLOCATION, ASSIGNED_DEVICE, "_output_shapes")


def has_custom_gradient(call: Call) -> bool:
    """Whether the gradient of a call is other than that of its functions' nodes."""
    override = call.node._text_attr(GRADIENT_OP_TYPE)
    # TensorFlow 2.0 to 2.2 named the ordinary gradient of every call in this way.
    if override and not override.startswith("PartitionedCall"):
        return True
    return any(function._has_custom_gradient() for function in call.functions)


def join_contexts(nodes: Iterable[Node], *, like: Node) -> None:
    """Lists `nodes` in the TF1 control flow contexts of `like`, which gradients rely on."""
    for node in nodes:
        node._graph._model._names.join_contexts(node, like=like)


def forward(node: Node, values: Sequence[Value]) -> None:
    """Turns `node`, in place, into an Identity, IdentityN or NoOp that hands on `values`."""
    op = {0: "NoOp", 1: "Identity"}.get(len(values), "IdentityN")
    typing_rules.reshape_node(node, op, list(values))
    for name in sorted(node._proto.attr):
        if name.startswith("_") and name not in _ATTRS_OF_ANY_NODE:
            node._store_attr(name, None)

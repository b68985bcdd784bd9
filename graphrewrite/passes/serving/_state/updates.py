"""What each op that updates a variable computes, as ordinary ops on its value."""

from __future__ import annotations

import functools
from collections.abc import Callable

from graphrewrite import Builder, Node, Value, ops

_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _assign(b: Builder, node: Node, old: Value) -> Value:
    return node.inputs[1]


def _combine(op: str, b: Builder, node: Node, old: Value) -> Value:
    new: Value = getattr(b, op)(old, node.inputs[1])
    return new


def _scatter_nd(kind: str, b: Builder, node: Node, old: Value) -> Value:
    policy = node.attrs.get("bad_indices_policy")
    attrs = {"bad_indices_policy": policy} if policy else {}
    new: Value = getattr(b, f"TensorScatter{kind}")(old, *node.inputs[1:], **attrs)
    return new


def _scatter(kind: str, b: Builder, node: Node, old: Value) -> Value:
    """The indices select rows, and may have any shape. The update may be a scalar."""
    _, indices, updates = node.inputs
    count, row = b.SplitV(b.Shape(old), [1, -1], 0, num_split=2)
    updates = b.BroadcastTo(updates, b.ConcatV2([b.Shape(indices), row], 0))
    if kind in ("Mul", "Div"):  # There is no TensorScatter for these.
        new: Value = getattr(b, kind)(
            old, b.UnsortedSegmentProd(updates, indices, b.Squeeze(count))
        )
        return new
    rows = b.Reshape(updates, b.ConcatV2([b.ExpandDims(b.Size(indices), 0), row], 0))
    scattered: Value = getattr(b, f"TensorScatter{kind}")(old, b.Reshape(indices, [-1, 1]), rows)
    return scattered


def _assign_slice(b: Builder, node: Node, old: Value) -> Value:
    masks = {name: node.attrs[name] for name in _SLICE_MASKS}
    new: Value = b.TensorStridedSliceUpdate(old, *node.inputs[1:], **masks)
    return new


UPDATES: dict[str, Callable[[Builder, Node, Value], Value]] = {
    **dict.fromkeys(ops.ASSIGNMENTS, _assign),
    **dict.fromkeys(("AssignAdd", "AssignAddVariableOp"), functools.partial(_combine, "AddV2")),
    **dict.fromkeys(("AssignSub", "AssignSubVariableOp"), functools.partial(_combine, "Sub")),
    **dict.fromkeys(("StridedSliceAssign", "ResourceStridedSliceAssign"), _assign_slice),
    **{
        f"{prefix}Scatter{kind}": functools.partial(_scatter, kind)
        for prefix in ("", "Resource")
        for kind in ("Update", "Add", "Sub", "Min", "Max", "Mul", "Div")
    },
    **{
        f"{prefix}ScatterNd{kind}": functools.partial(_scatter_nd, kind)
        for prefix in ("", "Resource")
        for kind in ("Update", "Add", "Sub", "Min", "Max")
    },
}
"""By op: builds the variable's new value from the node and the old value."""

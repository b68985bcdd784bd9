"""Spells out the clamping that XLA does by itself, so that ordinary kernels give its answers."""

from __future__ import annotations

import numpy as np

from graphrewrite import Builder, DType, Node, Value


def clamp_like_xla(node: Node) -> bool:
    """Takes a node that has a `difference`. Says whether it now means what it did under XLA."""
    b = Builder(node)
    match node:
        case Node("Cast", [x]):
            node.graph.replace(node, _saturated(b, x, node.attrs["DstT"]))
            return True
        case Node("GatherV2", [table, _, axis]):
            rank = b.Rank(table)
            axis = b.FloorMod(b.Cast(axis, DstT=DType.INT32), rank)
            last = b.Sub(b.GatherV2(_shape(b, table), axis, 0), 1)
        case Node("Gather" | "ResourceGather", [table, _]) if node.attrs.get("batch_dims", 0) >= 0:
            last = b.Sub(b.GatherV2(_shape(b, table), node.attrs.get("batch_dims", 0), 0), 1)
        case Node("GatherNd" | "ResourceGatherNd", [table, indices]):
            depth = b.StridedSlice(b.Shape(indices), [-1], [0], [1], end_mask=1)
            last = b.Sub(b.Slice(_shape(b, table), [0], depth), 1)
        case Node("Slice", [x, _, size]) if size.constant and (size.constant.numpy() >= 0).all():
            last = b.Sub(_shape(b, x), b.Cast(size, DstT=DType.INT64))
        case _:
            return False
    indices = node.inputs[1]
    inside = b.Maximum(b.Minimum(b.Cast(indices, DstT=DType.INT64), last), 0)
    node.set_input(1, b.Cast(inside, DstT=indices.dtype))
    return True


def _shape(b: Builder, table: Value) -> Value:
    read = b.VariableShape if table.dtype is DType.RESOURCE else b.Shape
    return read(table, out_type=DType.INT64)


def _saturated(b: Builder, x: Value, to: DType) -> Value:
    """NaN becomes 0. In an unsigned type, a negative number wraps around."""
    if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        x = b.Cast(x, DstT=DType.FLOAT32)
    assert x.dtype and x.dtype.numpy and to.numpy
    limits, real = np.iinfo(to.numpy.name), x.dtype.numpy.type
    beyond = real(limits.max + 1)  # A power of two, which a float holds exactly.
    number = b.SelectV2(b.Equal(x, x), x, 0)
    inside = b.Maximum(
        b.Minimum(number, np.nextafter(beyond, real(0))), real(limits.min or -(2**63))
    )
    whole = b.Cast(inside, DstT=to if limits.min else DType.INT64)
    if not limits.min:
        whole = b.SelectV2(b.Less(x, 0), b.Cast(whole, DstT=to), b.Cast(inside, DstT=to))
    return b.SelectV2(b.GreaterEqual(x, beyond), to.numpy.type(limits.max), whole)

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    rule,
)
from graphrewrite.passes.lowering import _hashes
from graphrewrite.passes.lowering._shared import operands, shaped_like

_MAX_COMPARISONS = 2**18
"""For one row of a batch."""


@dataclass(frozen=True, kw_only=True)
class LowerFeatureOps(GraphPass):
    """Rewrites the ops that encode features as comparisons and integer arithmetic.

    It knows Bucketize, UpperBound and LowerBound with constant boundaries, OneHot, DenseBincount
    by rows, the hash of an integer's text as Keras's `Hashing` computes it, and the hashed cross of
    dense integers. Every id lands in the same bucket as before.

    DenseBincount no longer fails on a negative id, and the cross of an empty batch keeps its
    width. A hash of strings stays.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_bucketize, _search, _one_hot, _bincount, _hash, _cross]).run(graph, ctx)


def _replace(node: Node, value: Value, ctx: Context) -> None:
    op = node.op
    node.forward(value)
    ctx.count(op)


def _count_true(b: Builder, flags: Value, dtype: DType) -> Value:
    count: Value = b.Sum(b.Cast(flags, DstT=dtype), -1)
    return count


def _is_class(b: Builder, ids: Value, classes: Any) -> Any:
    """TFLite would turn a plain comparison into its OneHot, which cuts an id to 32 bits."""
    return b.Equal(b.Sub(ids, classes), 0) if ids.dtype is DType.INT64 else b.Equal(ids, classes)


@rule("Bucketize", guarantee="inference")
def _bucketize(node: Node, ctx: Context) -> None:
    b, (x,) = Builder(node), operands(node, ctx)
    boundaries = np.array(node.attrs["boundaries"], np.float32)
    ctx.require(bool((boundaries[:-1] <= boundaries[1:]).all()), "its boundaries are not sorted")
    if x.dtype and x.dtype.is_integer:  # The kernel compares them as floats too.
        x = b.Cast(x, DstT=DType.FLOAT32)
    # Counted from above, so that NaN lands in the last bucket.
    above = _count_true(b, b.Less(b.ExpandDims(x, -1), boundaries), DType.INT32)
    _replace(node, b.Sub(len(boundaries), above), ctx)


@rule("UpperBound", "LowerBound", guarantee="inference")
def _search(node: Node, ctx: Context) -> None:
    b, (boundaries, x) = Builder(node), operands(node, ctx)
    rows = ctx.require(boundaries.constant, "its boundaries vary").numpy()
    is_sorted = rows.ndim == 2 and bool((rows[:, :-1] <= rows[:, 1:]).all())
    ctx.require(is_sorted, "its boundaries are not sorted")
    ctx.require(rows.shape[1] <= _MAX_COMPARISONS, "it has too many boundaries to compare with all")
    ctx.require(rows.dtype.kind == "f", "it does not search floats")
    column, rows, dtype = b.ExpandDims(x, -1), rows[:, None], node.attrs["out_type"]
    if node.op == "LowerBound":
        _replace(node, _count_true(b, b.Less(rows, column), dtype), ctx)
    else:
        _replace(node, b.Sub(rows.shape[-1], _count_true(b, b.Less(column, rows), dtype)), ctx)


@rule("OneHot", guarantee="inference")
def _one_hot(node: Node, ctx: Context) -> None:
    """ONNX counts a negative id from the end, and TFLite fails on `one_hot(x) @ w`."""
    b, (ids, depth, on, off), axis = Builder(node), operands(node, ctx), node.attrs["axis"]
    if ids.dtype not in (DType.INT32, DType.INT64):
        ids = b.Cast(ids, DstT=DType.INT32)
    classes = b.Cast(b.Range(0, depth, 1), DstT=ids.dtype)
    if axis != -1:
        ones = b.Fill([b.Sub(b.Size(b.Shape(ids)), axis)], 1)
        classes = b.Reshape(classes, b.ConcatV2([[depth], ones], 0))
    is_hot = _is_class(b, b.ExpandDims(ids, axis), classes)
    is_flag = on.literal == 1 and off.literal == 0
    _replace(node, b.Cast(is_hot, DstT=on.dtype) if is_flag else b.SelectV2(is_hot, on, off), ctx)


@rule("DenseBincount", guarantee="inference")
def _bincount(node: Node, ctx: Context) -> None:
    b, (ids, size, weights) = Builder(node), operands(node, ctx)
    depth = ctx.require(_clamped_constant(size), "its number of bins varies")
    ctx.require(ctx.shape(weights).size == 0, "it has weights")
    dims = ctx.shape(ids).dims or ()
    width = ctx.require(dims[1] if len(dims) == 2 else None, "its ids are no rows of a known width")
    is_small = width == 1 or 0 < width * depth <= _MAX_COMPARISONS
    ctx.require(is_small, "it has too many ids and bins to compare each with each")
    rows = ids if width == 1 else b.ExpandDims(ids, -1)
    counts = b.Cast(_is_class(b, rows, np.arange(depth)), DstT=weights.dtype)
    if width > 1:
        counts = (b.Max if node.attrs["binary_output"] else b.Sum)(counts, 1)
    _replace(node, counts, ctx)


def _clamped_constant(size: Value) -> Any:
    """`tf.math.bincount` clamps the largest id between two bounds, which Keras makes equal."""
    match size.source.node:
        case Node("Minimum", [upper, Value(Node("Maximum", [lower, _]) as inner)]) as outer:
            is_fixed = upper.literal == lower.literal and not (inner.can_be_fed or outer.can_be_fed)
            size = upper if is_fixed else size
    return size.literal if isinstance(size.literal, int) else None


def _bucket_count(node: Node, ctx: Context) -> int:
    count: int = node.attrs["num_buckets"]
    ctx.require(0 < count <= _hashes.MAX_BUCKETS, "it has more than 2**31 buckets")
    return count


@rule("StringToHashBucketFast", guarantee="inference")
def _hash(node: Node, ctx: Context) -> None:
    b, text = Builder(node), operands(node, ctx)[0].source.node
    is_decimal = text.op == "AsString" and text.attrs.get("T") in (DType.INT32, DType.INT64)
    ctx.require(is_decimal and not text.can_be_fed, "no converter has an op that hashes strings")
    ctx.require(text.attrs["width"] == -1 and not text.attrs["fill"], "its numbers are padded")
    (x,) = operands(text, ctx)
    flat = b.Cast(b.Reshape(x, [-1]), DstT=DType.INT64)
    hashed = _hashes.fingerprint_of_decimal(b, flat, fits_int32=x.dtype is DType.INT32)
    buckets = _hashes.unsigned_remainder(b, hashed, _bucket_count(node, ctx))
    _replace(node, shaped_like(b, buckets, x, ctx), ctx)


@rule("SparseToDense", guarantee="inference")
def _cross(node: Node, ctx: Context) -> None:
    b, cross = Builder(node), operands(node, ctx)[0].source.node
    if cross.op != "SparseCross" or cross.can_be_fed:
        return
    indices, values, shape = cross.outputs
    is_whole = [value.source for value in node.inputs[:3]] == [indices, shape, values]
    ctx.require(is_whole and not cross.attrs["N"], "its cross is sparse")
    is_of_integers = all(column.dtype is DType.INT64 for column in operands(cross, ctx))
    ctx.require(is_of_integers and cross.attrs["hashed_output"], "it crosses strings")
    shapes = [ctx.shape(column).dims or () for column in cross.inputs]
    widths = [
        ctx.require((dims[1] or None) if len(dims) == 2 else None, "a feature has no known width")
        for dims in shapes
    ]
    ctx.require(math.prod(widths) <= _MAX_COMPARISONS // 64, "it has too many combinations")
    picks = np.array(list(itertools.product(*map(range, widths))), np.int32).T
    features = [
        b.Reshape(column if len(pick) == 1 else b.GatherV2(column, pick, 1), [-1])
        for column, pick in zip(cross.inputs, picks, strict=True)
    ]
    key = b.constant([cross.attrs["hash_key"]], DType.INT64)
    hashed = functools.reduce(functools.partial(_hashes.concat_fingerprints, b), features, key)
    buckets = _hashes.unsigned_remainder(b, hashed, _bucket_count(cross, ctx))
    node.forward(b.Reshape(buckets, [-1, picks.shape[1]]))
    ctx.count("SparseCross")

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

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
from graphrewrite.passes.lowering._shared import operands


@dataclass(frozen=True, kw_only=True)
class LowerSparseOps(GraphPass):
    """Rewrites the sparse ops of embedding and linear feature columns, which TFLite lacks.

    It knows SparseFillEmptyRows, the sum, mean and SqrtN of sparse segments, and a SparseReshape
    that merges all axes but the last. Segment ids that are not sorted no longer fail.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_reshape, _fill_empty_rows, _reduce_segments]).run(graph, ctx)


def _count_by_row(b: Builder, rows: Value, row_count: Value) -> Any:
    return b.UnsortedSegmentSum(b.Fill(b.Shape(rows), 1), rows, row_count)


@rule("SparseReshape", guarantee="inference")
def _reshape(node: Node, ctx: Context) -> None:
    """Any other would divide int64, which TFLite cannot."""
    b, (indices, shape, new_shape) = Builder(node), operands(node, ctx)
    old, new = (ctx.sizes(value) or () for value in (shape, new_shape))
    is_merge = len(old) >= len(new) == 2 and old[-1] == new[-1]
    ctx.require(is_merge, "it does more than merge all axes but the last")
    rows, row_count = b.GatherV2(indices, 0, 1), b.GatherV2(shape, 0, 0)
    for axis in range(1, len(old) - 1):
        size = b.GatherV2(shape, axis, 0)
        rows = b.AddV2(b.Mul(rows, size), b.GatherV2(indices, axis, 1))
        row_count = b.Mul(row_count, size)
    columns, width = b.GatherV2(indices, len(old) - 1, 1), b.GatherV2(shape, len(old) - 1, 0)
    merged = [b.Pack([rows, columns], axis=1), b.Pack([row_count, width])]
    node.graph.replace(node, merged if len(old) > 2 else [indices, shape])
    ctx.count("SparseReshape")


@rule("SparseFillEmptyRows", guarantee="inference")
def _fill_empty_rows(node: Node, ctx: Context) -> None:
    b, (indices, values, shape, default) = Builder(node), operands(node, ctx)
    rank = ctx.require(ctx.shape(shape).size or None, "its rank is unknown")
    rows = b.Cast(b.GatherV2(indices, 0, 1), DstT=DType.INT32)
    row_count = b.Cast(b.GatherV2(shape, 0, 0), DstT=DType.INT32)
    is_empty = b.Equal(_count_by_row(b, rows, row_count), 0)
    added = b.Where(is_empty)
    indices = b.ConcatV2([indices, b.Mul(added, [[1] + [0] * (rank - 1)])], 0)
    values = b.ConcatV2([values, b.Fill(b.Slice(b.Shape(added), [0], [1]), default)], 0)
    # TopKV2 is a stable sort.
    keys = b.Neg(b.Cast(b.GatherV2(indices, 0, 1), DstT=DType.INT32))
    _, order = b.TopKV2(keys, b.Size(keys))
    filled = [b.GatherV2(indices, order, 0), b.GatherV2(values, order, 0)]
    node.graph.replace(node, [*filled, is_empty, None])
    ctx.count("SparseFillEmptyRows")


@rule("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN", guarantee="inference")
def _reduce_segments(node: Node, ctx: Context) -> None:
    b, (data, picks, segments), op = Builder(node), operands(node, ctx), node.op
    rank = ctx.require(ctx.shape(data).rank, "the rank of its data is unknown")
    ctx.require(data.dtype in (DType.FLOAT32, DType.FLOAT64), "it accumulates in a wider type")
    segments = b.Cast(segments, DstT=DType.INT32)
    count = b.AddV2(b.Max(b.ConcatV2([segments, [-1]], 0), 0), 1)
    result = b.UnsortedSegmentSum(b.GatherV2(data, picks, 0), segments, count)
    if op != "SparseSegmentSum":
        sizes = b.Cast(b.Maximum(_count_by_row(b, segments, count), 1), DstT=data.dtype)
        sizes = b.Reshape(sizes, [-1] + [1] * (rank - 1))
        result = b.RealDiv(result, sizes if op == "SparseSegmentMean" else b.Sqrt(sizes))
    node.forward(result)
    ctx.count(op)

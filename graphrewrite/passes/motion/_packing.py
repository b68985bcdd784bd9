"""Finds the live positions of a padded batch as the model runs, and gathers them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from graphrewrite import Builder, Context, DType, Value
from graphrewrite.passes.motion._masks import Demand, FactorMask, ScoreMask, any_along_others
from graphrewrite.passes.motion._picks import Pick
from graphrewrite.passes.motion._rows import Rows, rank_of
from graphrewrite.passes.motion._sizes import Size, Sizes


def live_positions(
    b: Builder,
    demands: Mapping[Demand, set[int | None]],
    features: Iterable[tuple[Value, Rows]],
    dims: tuple[Size, Size],
    sizes: Sizes,
    ctx: Context,
) -> Value:
    """Flags of shape `dims`, with at least one for each example.

    A position where one of `features` is not finite is live, since no mask hides that.
    """
    parts: list[Value] = []
    queries: list[Value] = []
    for demand, axes in demands.items():
        if isinstance(demand, ScoreMask):
            is_seen, needs_all = demand.evaluate(b, ctx)
            parts.append(is_seen)
            for axis in {demand.keys} if None in axes else sorted(filter(None, axes)):
                flags = any_along_others(b, needs_all, demand.rank, axis)
                (parts if axis == demand.keys else queries).append(flags)
        elif isinstance(demand, FactorMask):
            parts.append(demand.evaluate(b, ctx))
        else:
            parts.append(_picked(b, demand, dims[1], sizes))
    for x, rows in features:
        others = [axis for axis in range(rank_of(x, ctx)) if axis not in rows.axes]
        total = b.Reshape(b.Sum(x, others), sizes.shape(dims)) if rows.flat else b.Sum(x, others)
        # Grappler would turn a negated Less into a GreaterEqual, which is false for NaN.
        parts.append(b.Equal(b.Less(b.Abs(total), math.inf), False))
    live: Value = functools.reduce(b.LogicalOr, parts)
    if queries:
        needs_all = b.LogicalAnd(functools.reduce(b.LogicalOr, queries), live)
        live = b.LogicalOr(live, b.Any(needs_all, [1], keep_dims=True))
    if ctx.dims(live) != dims:
        # A mask may be repeated for the examples; or they for the masks, and then all is live.
        shape = sizes.shape(dims)
        live = b.LogicalOr(live, b.Fill(shape, False))
        live = b.LogicalOr(live, b.NotEqual(b.Size(live), sizes.size(dims[0] * dims[1])))
        live = b.Slice(live, [0, 0], shape)
    never_empty: Value = b.LogicalOr(live, b.LogicalNot(b.Any(live, [1], keep_dims=True)))
    return never_empty


def _picked(b: Builder, pick: Pick, length: Size, sizes: Sizes) -> Value:
    if isinstance(pick.positions, int):  # A length of 1 may be broadcast to a longer one.
        end = pick.positions + 1 or None
        pick = dataclasses.replace(pick, positions=slice(pick.positions, end))
    indices = pick.indices(b, length, sizes)
    indices = b.ExpandDims(indices, 0) if pick.rows.batch is None else indices
    positions = b.Range(0, sizes.size(length), 1)
    if indices.dtype is not DType.INT32:
        positions = b.Cast(positions, DstT=indices.dtype)
    flags: Value = b.Any(b.Equal(b.ExpandDims(indices, 2), positions), [1])
    return flags


class Packing:
    """Moves tensors between the padded layout and a batch of one sequence of the live positions."""

    def __init__(self, b: Builder, live: Value, dims: tuple[Size, Size], sizes: Sizes) -> None:
        self._b, self._dims, self._sizes = b, dims, sizes
        flat = b.Reshape(live, [-1])
        self._positions = b.Reshape(b.Where(flat), [-1])
        self._count = b.Size(self._positions)
        # A dead position gets a copy of a live one of its example, so that a NaN stays there.
        before = b.Cumsum(b.Cast(flat, DstT=DType.INT32), 0, exclusive=True)
        before = b.Reshape(before, sizes.shape(dims))
        self._sources = b.Minimum(before, b.Max(b.SelectV2(live, before, 0), [1], keep_dims=True))
        self._flat_sources = b.Reshape(self._sources, [-1])
        self._batch_of_positions = b.ExpandDims(self._positions, 0)
        sizes.spare += [self._count, self._flat_sources, self._batch_of_positions]

    def sizes(self, _: object, rows: Rows) -> dict[int, Size | Value]:
        return {rows.axis: self._count} if rows.flat else {0: 1, 1: self._count}

    def packed(self, x: Value, rows: Rows, dims: Sequence[Size]) -> Value:
        b = self._b
        result: Value
        if rows.flat:
            result = b.GatherV2(x, self._positions, rows.axis)
        else:
            flat = b.Reshape(x, self._sizes.target([math.prod(self._dims), *dims[2:]]))
            result = b.GatherV2(flat, self._batch_of_positions, 0)
        return result

    def padded(self, x: Value, rows: Rows) -> Value:
        b = Builder(x.node)
        result: Value
        if rows.flat:
            result = b.GatherV2(x, self._flat_sources, rows.axis)
        else:
            result = b.GatherV2(b.Squeeze(x, squeeze_dims=[0]), self._sources, 0)
        return result

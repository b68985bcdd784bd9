"""Lookups of sparse ids as segment reductions, singly and merged."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value
from graphrewrite.passes.fusion._embeddings.ids import Lanes, Terms, first_sizes, lane_numbers
from graphrewrite.passes.fusion._embeddings.matching import view
from graphrewrite.passes.fusion._embeddings.siblings import JoinedTable, Lookup
from graphrewrite.passes.fusion._embeddings.sparse_inputs import (
    SparseRows,
    has_one_value_per_index,
    ordered_rows,
    row_counts,
    row_numbers,
)

COMBINERS: tuple[str, ...] = ("Sum", "Mean", "SqrtN")


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseLookup(Lookup):
    """Combines the table's rows for the ids in each row of a sparse matrix; zeros for none."""

    rows: SparseRows
    combiner: str
    weights: Value | None
    pairing: Value | None
    """If set, the mask `ids >= 0` broadcast against the weights, which may differ in number.

    They do where a dense input has an empty string or a zero weight, since each is left out alone.
    """
    drops_ids: bool
    """Whether there may be negative ids, which do not count."""
    drops_weights: bool
    """Whether only entries with a positive weight count."""
    divides_by_zero: bool
    """Whether weights that add up to zero give NaN, as they did before TensorFlow 2."""
    unique: Node | None
    """If set, `table` is computed from this node's distinct ids, and has one row for each."""

    def rewrite_alone(self) -> None:
        b, table = Builder(self.result), self.table
        entries = [self.ids.value, row_numbers(b, [self.rows]), *filter(None, [self.weights])]
        conditions = []
        if self.pairing:
            entries = _retain(b, [self.pairing], entries)
        elif self.drops_ids:
            conditions.append(b.GreaterEqual(entries[0], 0))
        if self.drops_weights:
            conditions.append(b.Greater(entries[2], 0))
        ids, segments, *kept_weights = _retain(b, conditions, entries)
        if self.unique:
            # Were the Unique to stay, Grappler would replace a ResourceGather behind it with a
            # read that has lost its control edges.
            self.unique.outputs[0].redirect(ids)
            ids = b.Range(0, b.Size(ids), 1)
        count = b.Cast(b.Squeeze(row_counts(b, [self.rows])), DstT=DType.INT32)
        assert table is not None
        reduction = _SegmentReducer(b, table, ids, segments, count, *kept_weights)
        self.result.forward(reduction.combined(self.combiner, self.divides_by_zero))

    @classmethod
    def merged(
        cls, b: Builder, lookups: Sequence[SparseLookup], table: JoinedTable
    ) -> Sequence[Value]:
        """Stacks the sparse matrices, so that one reduction serves them all."""
        lanes = Lanes(b, [lookup.ids for lookup in lookups], rank=1)
        matrices = [lookup.rows for lookup in lookups]
        counts = row_counts(b, matrices)
        first_rows = lanes.spread(b.Cumsum(counts, 0, exclusive=True))
        entries = [
            table.positions(lookups, lanes, check_sign=False),
            b.AddV2(row_numbers(b, matrices), first_rows),
        ]
        conditions = [b.GreaterEqual(lanes.ids, 0)] if any(one.drops_ids for one in lookups) else []
        if weights := [lookup.weights for lookup in lookups if lookup.weights]:
            if lookups[0].pairing:
                paired, is_kept = _paired_weights(b, lanes, weights, conditions)
                entries, conditions = [*entries, paired], [is_kept]
            else:
                entries.append(b.ConcatV2(weights, 0) if len(weights) > 1 else weights[0])
            keeps_all = np.array([not lookup.drops_weights for lookup in lookups])
            if not keeps_all.all():
                counts_in = b.Greater(entries[-1], 0)
                if keeps_all.any():
                    counts_in = b.LogicalOr(counts_in, lanes.spread(keeps_all))
                conditions.append(counts_in)
        ids, segments, *kept_weights = _retain(b, conditions, entries)
        total = b.Cast(b.Sum(counts, 0), DstT=DType.INT32)
        reduction = _SegmentReducer(b, table.value(b), ids, segments, total, *kept_weights)
        combiners, divides_by_zero = [one.combiner for one in lookups], lookups[0].divides_by_zero
        if len(set(combiners)) == 1:
            result = reduction.combined(combiners[0], divides_by_zero)
        else:
            lane_of_row = lane_numbers(b, counts, len(lookups))
            result = reduction.combined_by_lane(combiners, lane_of_row, divides_by_zero)
        results: Sequence[Value] = b.SplitV(result, counts, 0, num_split=len(lookups))
        return results


def _paired_weights(
    b: Builder, lanes: Lanes, weights: Sequence[Value], conditions: Sequence[Value]
) -> tuple[Value, Value]:
    """The weight of each id, and whether the id is kept: what `pairing` does in each lane.

    Broadcasting fails unless the two lengths are equal or one is 1. A single id without a weight
    is dropped. Any other id that is kept needs a weight, and no weight may follow the last.
    """
    id_counts = lanes.lengths
    counts = first_sizes(b, b.ShapeN(weights, out_type=DType.INT64), 1)
    has_single = b.LogicalOr(b.Equal(id_counts, 1), b.Equal(counts, 1))
    broadcasts = b.LogicalOr(b.Equal(id_counts, counts), has_single)
    # Position 0 holds a stand-in for the dropped ids, and a gather fails at position -1.
    starts = b.AddV2(b.Cumsum(counts, 0, exclusive=True), 1)
    starts = b.GatherV2(starts, b.SelectV2(broadcasts, np.arange(len(weights)), -1), 0)
    ends = b.SelectV2(b.LessEqual(counts, id_counts), b.AddV2(starts, counts), 0)
    _, positions = b.RaggedRange(starts, b.AddV2(starts, id_counts), 1)
    positions = b.SelectV2(b.Less(positions, lanes.spread(ends)), positions, -1)
    is_accompanied = lanes.spread(b.NotEqual(b.AddV2(id_counts, counts), 1))
    is_kept = functools.reduce(b.LogicalAnd, conditions, is_accompanied)
    return b.GatherV2(b.ConcatV2([[0], *weights], 0), b.SelectV2(is_kept, positions, 0), 0), is_kept


def _retain(b: Builder, conditions: Sequence[Value], vectors: list[Value]) -> list[Value]:
    """The elements of each vector at which all conditions hold."""
    if not conditions:
        return vectors
    positions = b.Where(functools.reduce(b.LogicalAnd, conditions))
    return [b.GatherNd(vector, positions) for vector in vectors]


@dataclass
class _SegmentReducer:
    """Builds `count` rows, each from the entries that have its number in `segments`."""

    b: Builder
    table: Value
    ids: Value
    segments: Value
    count: Value
    weights: Value | None = None

    def combined(self, combiner: str, divides_by_zero: bool = False) -> Value:
        b = self.b
        if self.weights is None:
            reduce = getattr(b, f"SparseSegment{combiner}WithNumSegments")
            result: Value = reduce(self.table, self.ids, self.segments, self.count)
            return result
        total = self._sum(b.Mul(b.GatherV2(self.table, self.ids, 0), b.ExpandDims(self.weights, 1)))
        if combiner == "Sum":
            return total
        return self._divide(total, self._divisor(combiner), divides_by_zero)

    def combined_by_lane(
        self, combiners: Sequence[str], lane_of_row: Value, divides_by_zero: bool
    ) -> Value:
        b = self.b
        divisor = b.constant(1, self.table.dtype)
        for combiner in sorted(set(combiners) - {"Sum"}):
            applies = b.GatherV2(np.array(combiners) == combiner, lane_of_row, 0)
            divisor = b.SelectV2(applies, self._divisor(combiner), divisor)
        return self._divide(self.combined("Sum"), divisor, divides_by_zero)

    def _divisor(self, combiner: str) -> Value:
        b, weights = self.b, self.weights
        if combiner == "Mean":
            return self._sum(weights) if weights else self._entry_counts
        norm: Value = b.Sqrt(self._sum(b.Square(weights)) if weights else self._entry_counts)
        return norm

    def _divide(self, total: Value, divisor: Value, divides_by_zero: bool) -> Value:
        b = self.b
        if divides_by_zero:  # But not in a row without entries.
            divisor = b.SelectV2(b.Equal(self._entry_counts, 0), 1, divisor)
        divide = b.RealDiv if divides_by_zero else b.DivNoNan
        quotient: Value = divide(total, b.ExpandDims(divisor, 1))
        return quotient

    @functools.cached_property
    def _entry_counts(self) -> Value:
        b = self.b
        return self._sum(b.Fill(b.Shape(self.ids), b.constant(1, self.table.dtype)))

    def _sum(self, entries: Value) -> Value:
        total: Value = self.b.UnsortedSegmentSum(entries, self.segments, self.count)
        return total


@dataclass(frozen=True, kw_only=True, eq=False)
class Indicator(Lookup):
    """Counts how often each id below `depth` is in each row of a sparse matrix."""

    rows: SparseRows
    depth: int

    @classmethod
    def match(cls, node: Node, terms: Terms, ctx: Context) -> Indicator | None:
        """Matches a Sum of the one-hot vectors of ids that are padded with a negative one."""
        match view(node.outputs[0]), view(node.inputs[0]):
            case ("Sum", [one_hot, axis]), ("OneHot", [padded, *numbers]) if (
                axis.literal in (1, -2, (1,), (-2,))
                and not node.attrs["keep_dims"]
                and one_hot.node.attrs["axis"] in (-1, 2)
                and view(padded)[0] == "SparseToDense"
            ):
                indices, shape, ids, padding = view(padded)[1]
                depth, on, off = (number.literal for number in numbers)
            case _:
                return None
        if not depth or (on, off, padding.literal) != (1, 0, -1) or ctx.shape(shape).dims != (2,):
            return None
        is_aligned = has_one_value_per_index(indices, ids, terms)
        found = is_aligned and ordered_rows(indices, shape, terms, ctx)
        rows = ctx.require(found, "its indices may be out of order")
        ctx.require(one_hot.dtype is DType.FLOAT32, "its result is not float32")
        # OneHot fills a tensor as large as the longest row times `depth`, so it counts as several.
        return cls(result=node, ids=terms.of(ids), kernel_count=4, rows=rows, depth=depth)

    @classmethod
    def merged(cls, b: Builder, lookups: Sequence[Indicator], table: JoinedTable) -> list[Value]:
        """Counts into one vector that holds all the results, flattened."""
        lanes = Lanes(b, [lookup.ids for lookup in lookups], rank=1)
        matrices = [lookup.rows for lookup in lookups]
        depths = np.array([lookup.depth for lookup in lookups], np.int64)
        sizes, depth = b.Mul(row_counts(b, matrices), depths), lanes.spread(depths)
        starts = lanes.spread(b.Cumsum(sizes, 0, exclusive=True))
        cells = b.AddV2(b.AddV2(starts, b.Mul(row_numbers(b, matrices), depth)), lanes.ids)
        # OneHot ignores an id that is out of range, as UnsortedSegmentSum does a negative one.
        is_in_range = b.LogicalAnd(b.GreaterEqual(lanes.ids, 0), b.Less(lanes.ids, depth))
        ones = b.Fill(b.Shape(cells), 1.0)
        counts = b.UnsortedSegmentSum(ones, b.SelectV2(is_in_range, cells, -1), b.Sum(sizes, 0))
        parts = b.SplitV(counts, sizes, 0, num_split=len(lookups))
        return [b.Reshape(part, [-1, one.depth]) for part, one in zip(parts, lookups, strict=True)]

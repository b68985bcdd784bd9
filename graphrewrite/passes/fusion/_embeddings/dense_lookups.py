"""Gathers of dense ids, as Keras's `Embedding` layer makes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrewrite import Builder, Context, Node, Value
from graphrewrite.passes.fusion._embeddings.columns import Column
from graphrewrite.passes.fusion._embeddings.ids import AlignedLanes, Lanes, Terms
from graphrewrite.passes.fusion._embeddings.matching import readers, view
from graphrewrite.passes.fusion._embeddings.siblings import JoinedTable, Lookup

_MIN_STACKED = 8  # The lookups for each concatenation that repay a gather of its own.


class _Pooling(NamedTuple):
    """A Reshape or a reduction that treats each example by itself, and so can precede the split."""

    op: str
    operand: tuple[int, ...]  # The shape of an example, or the axes.
    keep_dims: bool = False

    def apply(self, b: Builder, rows: Value, lane_axis: tuple[int, ...]) -> Value:
        """`lane_axis` has the size of a further axis behind the batch, if the rows have one."""
        result: Value
        if self.op == "Reshape":
            result = b.Reshape(rows, [-1, *lane_axis, *self.operand])
        else:
            axes = [axis + len(lane_axis) for axis in self.operand]
            result = getattr(b, self.op)(rows, axes, keep_dims=self.keep_dims)
        return result


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseLookup(Lookup):
    """The table's row for each id, perhaps flattened or pooled."""

    rank: int
    pooling: _Pooling | None
    column: Column | None

    @classmethod
    def match(
        cls, columns: Mapping[Value, Column], node: Node, terms: Terms, ctx: Context
    ) -> DenseLookup | None:
        """Matches a gather of rows from a constant."""
        match view(node.outputs[0]):
            case "Gather", [table, ids] if table.constant and len(table.constant.shape) > 1:
                dims = ctx.shape(ids).dims
            case _:
                return None
        if dims == () or ids.constant or view(ids)[0] == "Unique":
            return None
        dims = ctx.require(dims, "the rank of its ids is not known")
        ctx.require(None not in dims[1:], "its ids have unknown sizes besides the first")
        example = [size or 0 for size in (*dims[1:], *table.constant.shape[1:])]
        result, pooling = _pooled(node, example, ctx)
        if any(reader.op in ("SplitV", "Unpack") for reader in readers(result.outputs[0])):
            return None  # It is merged already.
        return cls(
            result=result,
            ids=terms.of(ids),
            kind=(dims[1:], pooling),
            kernel_count=2 if pooling else 1,
            table=table,
            table_reader=node,
            rank=len(dims),
            pooling=pooling,
            column=columns.get(result.outputs[0]),
        )

    @classmethod
    def merged(
        cls, b: Builder, lookups: Sequence[DenseLookup], table: JoinedTable
    ) -> Sequence[Value]:
        """Concatenates on the batch axis, unless the lookups must agree on it."""
        by_concat: dict[Node | None, list[tuple[int, DenseLookup]]] = {}
        for lookup in lookups:
            concat, position = lookup.column or (None, 0)
            by_concat.setdefault(concat, []).append((position, lookup))
        is_worth_it = len(by_concat) == 1 or len(by_concat) * _MIN_STACKED <= len(lookups)
        if None not in by_concat and is_worth_it:
            results: dict[DenseLookup, Value] = {}
            for columns in by_concat.values():
                ordered = [one for _, one in sorted(columns, key=lambda c: (c[1].ids.form, c[0]))]
                results.update(zip(ordered, _stacked(b, ordered, table), strict=True))
            return [results[lookup] for lookup in lookups]
        lanes = Lanes(b, [lookup.ids for lookup in lookups], lookups[0].rank)
        rows = _rows(b, lookups, table, lanes)
        parts: Sequence[Value] = b.SplitV(rows, lanes.lengths, 0, num_split=len(lookups))
        return parts


def _stacked(b: Builder, lookups: Sequence[DenseLookup], table: JoinedTable) -> Sequence[Value]:
    lanes = AlignedLanes(b, [lookup.ids for lookup in lookups], lookups[0].rank)
    rows = _rows(b, lookups, table, lanes, lane_axis=(len(lookups),))
    parts: Sequence[Value] = b.Unpack(rows, num=len(lookups), axis=1)
    return parts


def _rows(
    b: Builder,
    lookups: Sequence[DenseLookup],
    table: JoinedTable,
    lanes: Lanes,
    lane_axis: tuple[int, ...] = (),
) -> Value:
    """What all the lookups give, in one tensor."""
    rows: Value = b.GatherV2(table.value(b), table.positions(lookups, lanes, check_sign=True), 0)
    pooling = lookups[0].pooling
    return pooling.apply(b, rows, lane_axis) if pooling else rows


def _pooled(gather: Node, example: list[int], ctx: Context) -> tuple[Node, _Pooling | None]:
    """The gather's only reader if that is a pooling, else the gather. Each example has a shape."""
    [rows], users = gather.outputs, readers(gather.outputs[0])
    if len(users) != 1 or gather.named_by or len(users[0].outputs) != 1:
        return gather, None
    [reader] = users
    match view(reader.outputs[0]):
        case "Reshape" | "Squeeze", [x, *_] if x is rows and ctx.shape(reader.outputs[0]).rank:
            new = [size or 0 for size in (ctx.shape(reader.outputs[0]).dims or ())[1:]]
            if math.prod(new) == math.prod(example) > 0:
                return reader, _Pooling("Reshape", tuple(new))
        case "Sum" | "Mean" | "Max" as op, [x, axis] if x is rows and axis.literal:
            axes = (np.ravel(axis.literal) % (1 + len(example))).tolist()
            if all(axes):
                return reader, _Pooling(op, tuple(axes), reader.attrs["keep_dims"])
    return gather, None

"""The elementwise steps that turn a feature into ids, and running them for many features at once.

As in SLP vectorization, each feature is a lane, and lanes with isomorphic expressions share their
kernels: the operands are concatenated on axis 0, and each op runs once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, ops
from graphrewrite.passes.fusion._embeddings.matching import view

_FAST_HASH = "StringToHashBucketFast"
_HASHES = {_FAST_HASH, "StringToHashBucketStrong", "StringToHashBucket"}
_ELEMENTWISE = {
    *_HASHES,
    *ops.COMPARISONS,
    *("AsString", "StringLower", "StringStrip", "StringToNumber", "Cast", "Bucketize"),
    *("AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Minimum", "Maximum", "Abs"),
    *("LogicalAnd", "LogicalOr", "LogicalNot", "Select", "ZerosLike", "OnesLike"),
}
_INDEX_TYPES = (DType.INT32, DType.INT64)
_MAX_DEPTH = 24
_LANE_SHIFT = 32  # No lane has 2**32 rows.


@dataclass(frozen=True, eq=False)
class Term:
    """A value as an elementwise expression. One without operands is a leaf."""

    value: Value
    form: int
    """Equal for the terms that one sequence of kernels can compute."""
    origin: Value | None
    """A value that is sure to have the same shape, as far up as is known; None for a scalar."""
    bounds: tuple[int, int] | None = None
    """The least and the greatest that an element can be."""
    op: str = ""
    operands: tuple[Term, ...] = field(default=(), repr=False)

    @functools.cached_property
    def computed(self) -> frozenset[Value]:
        """The values in the expression that take a kernel each."""
        own = frozenset([self.value] if self.operands else [])
        return own.union(*(operand.computed for operand in self.operands))

    @property
    def may_be_negative(self) -> bool:
        return self.bounds is None or self.bounds[0] < 0

    def may_reach(self, limit: int) -> bool:
        return self.bounds is None or self.bounds[1] >= limit


class Terms:
    """Parses values into terms, and remembers them."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._terms: dict[Value, Term] = {}
        self._forms: dict[Hashable, int] = {}

    def of(self, value: Value, depth: int = 0) -> Term:
        if value not in self._terms:
            self._terms[value] = self._parse(value, depth + 1)
        return self._terms[value]

    def _parse(self, value: Value, depth: int) -> Term:
        if self._ctx.shape(value).rank == 0:
            number = value.literal if value.dtype in _INDEX_TYPES else None
            bounds = None if number is None else (number, number)
            return Term(value, self._form("scalar", value.dtype), None, bounds)
        leaf = functools.partial(Term, value, self._form("tensor", value.dtype))
        if depth > _MAX_DEPTH:
            return leaf(value)
        match view(value):
            case "LookupTableFindV2", [table, keys, _] if view(table)[0] == "HashTableV2":
                return leaf(self.of(keys, depth).origin)
            case "Gather" | "GatherNd", [elements, _]:
                return leaf(value, self.of(elements, depth).bounds)
            case "Fill", [shape, element] if view(shape)[0] == "Shape":
                op, operands = "Fill", [*view(shape)[1], element]
            case op, operands if op in _ELEMENTWISE:
                pass
            case _:
                return leaf(value)
        terms = tuple(self.of(operand, depth) for operand in operands)
        origins = {term.origin for term in terms} - {None}
        if len(origins) != 1 or not self._ctx.is_local(value.node):
            return leaf(value)
        if op == "Select" and _is_never_true(terms[0]) and terms[2].origin:
            return terms[2]  # Keras 3 wraps negative ids around, also behind a hash.
        attrs = {} if op == _FAST_HASH else _attrs(value.node)
        form = self._form(op, repr(attrs), *(term.form for term in terms))
        return Term(value, form, origins.pop(), _bounds(value, op, terms), op, terms)

    def _form(self, *key: Hashable) -> int:
        return self._forms.setdefault(key, len(self._forms))


def _attrs(node: Node) -> dict[str, Any]:
    return {name: node.attrs[name] for name in sorted(node.attrs) if not name.startswith("_")}


def _is_never_true(condition: Term) -> bool:
    if condition.op != "Less":
        return False
    left, right = (operand.bounds for operand in condition.operands)
    return bool(left and right and left[0] >= right[1])


def _bounds(value: Value, op: str, operands: Sequence[Term]) -> tuple[int, int] | None:
    if value.dtype not in _INDEX_TYPES:
        return None
    match op, [operand.bounds for operand in operands]:
        case _ if op in _HASHES:
            low, high = 0, value.node.attrs["num_buckets"] - 1
        case "Bucketize", _:
            low, high = 0, len(value.node.attrs["boundaries"])
        case "ZerosLike" | "OnesLike", _:
            low = high = int(op == "OnesLike")
        case "Cast" | "Fill", [*_, (low, high)]:
            pass
        case "AddV2", [(a, b), (c, d)]:
            low, high = a + c, b + d
        case "Select", [_, (a, b), (c, d)]:
            low, high = min(a, c), max(b, d)
        case "FloorMod", [_, (a, b)] if a > 0:
            low, high = 0, b - 1
        case _:
            return None
    limits = np.iinfo(str(value.dtype))
    return (low, high) if limits.min <= low and high <= limits.max else None


def lane_numbers(b: Builder, lengths: Value, count: int) -> Value:
    """Each number below `count`, repeated as often as the int64 vector `lengths` says."""
    starts = b.constant(np.arange(count, dtype=np.int64) << _LANE_SHIFT)
    _, positions = b.RaggedRange(starts, b.AddV2(starts, lengths), 1)
    numbers: Value = b.RightShift(positions, _LANE_SHIFT)
    return numbers


class Lanes:
    """The ids of several lookups, one after the other on axis 0.

    The terms come sorted by form, and have one rank and the same sizes on the other axes. Nodes are
    added only for what is asked for.
    """

    _AXIS = 0

    def __init__(self, b: Builder, terms: Sequence[Term], rank: int) -> None:
        self._b, self._terms, self._rank = b, terms, rank
        self._runs = [tuple(run) for _, run in itertools.groupby(terms, lambda term: term.form)]
        self._computed: dict[tuple[int, tuple[Term, ...]], Value] = {}

    @functools.cached_property
    def ids(self) -> Value:
        """All the ids, as int64."""
        b = self._b
        parts = [
            self._compute(number, run) if len(run) > 1 else self._join([run[0].value])
            for number, run in enumerate(self._runs)
        ]
        return self._concat(
            [p if p.dtype is DType.INT64 else b.Cast(p, DstT=DType.INT64) for p in parts]
        )

    @functools.cached_property
    def lengths(self) -> Value:
        """The size of each lane on axis 0."""
        b, shapes = self._b, []
        leaves = [_first_tensor(term) for term in self._terms]
        for _, alike in itertools.groupby(leaves, lambda leaf: leaf.dtype):
            shapes += b.ShapeN(list(alike), out_type=DType.INT64)
        return first_sizes(b, shapes, self._rank)

    def spread(self, per_lane: Any) -> Value:
        """For each row of `ids`, its lane's element of a vector, in a shape that broadcasts."""
        return self._spread(per_lane, self._lane_of_row)

    def shifted(self, offsets: Sequence[int], limits: Sequence[int], *, check_sign: bool) -> Value:
        """`ids` plus their lane's offset. One that is outside its lane's limit becomes -1."""
        b, ids, checks = self._b, self.ids, []
        if any(term.may_reach(limit) for term, limit in zip(self._terms, limits, strict=True)):
            checks.append(b.Less(ids, self.spread(np.array(limits, np.int64))))
        if check_sign and any(term.may_be_negative for term in self._terms):
            checks.append(b.GreaterEqual(ids, 0))
        shifted: Value = b.AddV2(ids, self.spread(np.array(offsets, np.int64)))
        return (
            b.SelectV2(functools.reduce(b.LogicalAnd, checks), shifted, -1) if checks else shifted
        )

    @functools.cached_property
    def _lane_of_row(self) -> Value:
        return lane_numbers(self._b, self.lengths, len(self._terms))

    @functools.cached_property
    def _lane_of_row_by_run(self) -> Sequence[Value]:
        b, runs = self._b, self._runs
        if len(runs) == 1:
            return [self._lane_of_row]
        run_of_lane = [number for number, run in enumerate(runs) for _ in run]
        lengths = b.SegmentSum(self.lengths, run_of_lane)
        parts: Sequence[Value] = b.SplitV(self._lane_of_row, lengths, 0, num_split=len(runs))
        return parts

    def _spread(self, per_lane: Any, lane_of_row: Value) -> Value:
        b, shape = self._b, (-1, *[1] * (self._rank - 1))
        if isinstance(per_lane, Value):
            column = b.Reshape(per_lane, shape) if self._rank > 1 else per_lane
        else:
            column = per_lane.reshape(shape)
        spread: Value = b.GatherV2(column, lane_of_row, 0)
        return spread

    def _spread_in_run(self, run: int, scalars: list[Any], dtype: DType | None) -> Value:
        """Like `spread`, for scalars or literals that only the lanes of one run have."""
        padded = scalars[:1] * sum(map(len, self._runs[:run])) + scalars
        return self._spread(self._vector(padded, dtype), self._lane_of_row_by_run[run])

    def _vector(self, scalars: list[Any], dtype: DType | None) -> Any:
        return np.array(scalars, dtype.numpy) if dtype else self._b.Pack(scalars)

    def _compute(self, run: int, terms: tuple[Term, ...]) -> Value:
        if (run, terms) not in self._computed:
            self._computed[run, terms] = self._vectorize(run, terms)
        return self._computed[run, terms]

    def _vectorize(self, run: int, terms: tuple[Term, ...]) -> Value:
        b, first, values = self._b, terms[0], [term.value for term in terms]
        if first.origin is None:
            literals = [value.literal for value in values]
            if None in literals:
                return self._spread_in_run(run, values, None)
            if len(set(map(repr, literals))) == 1:
                return b.constant(literals[0], first.value.dtype)
            return self._spread_in_run(run, literals, first.value.dtype)
        if not first.operands:
            return self._join(values)
        columns = zip(*(term.operands for term in terms), strict=True)
        operands = [self._compute(run, column) for column in columns]
        result: Value
        if first.op == "Fill":
            result = b.BroadcastTo(operands[1], b.Shape(operands[0]))
        elif first.op == "Select":
            result = b.SelectV2(*operands)
        elif first.op == _FAST_HASH:
            result = self._hash(run, operands[0], [v.node.attrs["num_buckets"] for v in values])
        else:
            node = first.value.node
            result = getattr(b, node.op)(*operands, **_attrs(node))
        return result

    def _hash(self, run: int, strings: Value, bucket_counts: list[int]) -> Value:
        """The fast hash is a fingerprint modulo the number of buckets, which may differ by lane."""
        b = self._b
        buckets: Value
        if len(set(bucket_counts)) == 1:
            buckets = b.StringToHashBucketFast(strings, num_buckets=bucket_counts[0])
            return buckets
        flat = b.Reshape(strings, [-1]) if self._rank > 1 else strings
        hashes = b.Bitcast(b.Fingerprint(flat, "farmhash64"), type=DType.UINT64)
        hashes = b.Reshape(hashes, b.Shape(strings)) if self._rank > 1 else hashes
        divisors = self._spread_in_run(run, bucket_counts, DType.UINT64)
        buckets = b.Bitcast(b.FloorMod(hashes, divisors), type=DType.INT64)
        return buckets

    def _join(self, lanes: list[Value]) -> Value:
        return self._concat(lanes)

    def _concat(self, runs: list[Value]) -> Value:
        return self._b.ConcatV2(runs, self._AXIS) if len(runs) > 1 else runs[0]


class AlignedLanes(Lanes):
    """Lanes of one batch size. They are stacked on a new axis 1, and so need no lengths."""

    _AXIS = 1

    def __init__(self, b: Builder, terms: Sequence[Term], rank: int) -> None:
        super().__init__(b, terms, rank + 1)

    def spread(self, per_lane: Any) -> Value:
        shape = (-1, *[1] * (self._rank - 2))
        if isinstance(per_lane, Value):
            spread: Value = self._b.Reshape(per_lane, shape)
            return spread
        return self._b.constant(per_lane.reshape(shape))

    def _spread_in_run(self, run: int, scalars: list[Any], dtype: DType | None) -> Value:
        return self.spread(self._vector(scalars, dtype))

    def _join(self, lanes: list[Value]) -> Value:
        stacked: Value = self._b.Pack(lanes, axis=self._AXIS)
        return stacked


def first_sizes(b: Builder, shapes: Sequence[Value], rank: int) -> Value:
    """The first element of each of several shapes of one rank, as a vector."""
    joined: Value = b.ConcatV2(shapes, 0) if len(shapes) > 1 else shapes[0]
    return b.StridedSlice(joined, [0], [0], [rank], end_mask=1) if rank > 1 else joined


def _first_tensor(term: Term) -> Value:
    """A leaf that has the term's shape."""
    while term.operands:
        term = next(operand for operand in term.operands if operand.origin)
    return term.value

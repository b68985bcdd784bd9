"""Recognizes the masks that keep positions from reaching a result, and evaluates them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Declined,
    DType,
    Function,
    Graph,
    Node,
    Value,
    ancestors,
    ops,
)
from graphrewrite.passes.motion._picks import Pick
from graphrewrite.passes.motion._rows import (
    Rows,
    data_consumers,
    is_product,
    operands_of,
    rank_of,
)

_HIDES = -10_000
"""A position whose score is lowered by this much counts as having no weight."""
_MODERATE = 100
_MAX_NODES = 32
_SUMS = ops.ADDS | ops.BIAS_ADDS | {"Sub"}
_SELECTS = ("Select", "SelectV2")
_BOUNDED = ops.FUSED_BATCH_NORMS | {"Sigmoid", "Tanh"}
_REARRANGE = ops.RESHAPES | ops.PASS_THROUGH | {"Transpose", "Cast", "EnsureShape"}
_SPREAD = _REARRANGE | {"BroadcastTo", "Tile", "StridedSlice"}


class _Step(NamedTuple):
    op: str
    operands: tuple[_Bias, ...]


_Bias: TypeAlias = "Value | _Step | None"
"""What the scores of an attention would be if its products were zero. None is zero."""


@dataclass(frozen=True)
class ScoreMask:
    """Hides the positions along `keys` from a Softmax or a maximum."""

    bias: _Step
    rank: int
    keys: int
    dtype: DType

    @property
    def values(self) -> list[Value]:
        return list(_values_in(self.bias))

    def evaluate(self, b: Builder, ctx: Context) -> tuple[Value, Value]:
        """The positions that any query sees, as [batch, length]; and the queries that need all.

        The second has the axes of the scores, and the size 1 along the keys. A query needs all
        positions if it sees none, since they then count alike, or if the mask only lowers some.
        """
        bias = self._built(self.bias, b)
        for _ in range(self.rank - max(rank_of(value, ctx) for value in self.values)):
            bias = b.ExpandDims(bias, 0)
        is_seen = b.Greater(bias, _HIDES)
        is_plain = b.LessEqual(b.Abs(bias), _MODERATE)
        needs_all = b.LogicalOr(
            b.LogicalNot(b.Any(is_plain, [self.keys], keep_dims=True)),
            b.Any(b.LogicalAnd(is_seen, b.LogicalNot(is_plain)), [self.keys], keep_dims=True),
        )
        return any_along_others(b, is_seen, self.rank, self.keys), needs_all

    def _built(self, bias: _Bias, b: Builder) -> Value:
        if not isinstance(bias, _Step):
            return bias or b.constant(0, self.dtype)
        result: Value = getattr(b, bias.op)(*(self._built(each, b) for each in bias.operands))
        return result


@dataclass(frozen=True)
class FactorMask:
    """A factor or a condition, which drops the positions where it is zero."""

    mask: Value
    axis: int
    is_inverted: bool = False

    def evaluate(self, b: Builder, ctx: Context) -> Value:
        is_kept = self.mask if self.mask.dtype is DType.BOOL else b.NotEqual(self.mask, 0)
        is_kept = b.LogicalNot(is_kept) if self.is_inverted else is_kept
        return any_along_others(b, is_kept, rank_of(self.mask, ctx), self.axis)


Demand: TypeAlias = ScoreMask | FactorMask | Pick
"""Says which positions of a tensor one of its readers needs."""


def any_along_others(b: Builder, flags: Value, rank: int, axis: int) -> Value:
    """Reduces flags to [batch, length]."""
    others = [each for each in range(1, rank) if each != axis]
    reduced: Value = b.Any(flags, others) if others else flags
    return reduced


class Masks:
    """Finds the masks of one graph. A mask comes from the inputs without a product on the way."""

    def __init__(self, graph: Graph, ctx: Context) -> None:
        self._ctx = ctx
        self.computed = ancestors(filter(is_product, graph.nodes), data_consumers)
        """The nodes whose elements depend on a product."""
        inputs = [node for node in graph.nodes if node.can_be_fed]
        inputs += [value.node for value in graph.arguments] if isinstance(graph, Function) else []
        self._fed = ancestors(inputs, data_consumers)
        self._from_floats = ancestors(filter(_is_floating, inputs), data_consumers)
        self.applying: set[Node] = set()
        """The nodes that bring a mask to the scores. They must do so at every position."""
        self.of_scores = functools.cache(self._of_scores)

    def _of_scores(self, node: Node) -> ScoreMask | None:
        """The mask before a Softmax, or before a maximum over the positions."""
        ctx, scores = self._ctx, node.inputs[0]
        if scores.node not in self.computed or node.can_be_fed or not node.is_well_formed:
            return None
        rank, dtype = ctx.shape(scores).rank or 0, scores.dtype
        if rank < 2 or not dtype or not dtype.is_floating:
            return None
        if node.op == "Max" and node.inputs[1].literal not in (1, (1,), 1 - rank, (1 - rank,)):
            return None
        try:
            bias = self._bias(scores, [])
            values = [value for value in _values_in(bias) if value.node in self._fed]
            if not isinstance(bias, _Step) or not values:
                return None
            keys = 1 if node.op == "Max" else rank - 1
            mask = ScoreMask(bias, rank, keys, dtype)
            for value in mask.values:
                rank_of(value, ctx)
        except Declined:
            return None
        return mask if any(self._varies_along(v, keys - rank) for v in values) else None

    def _varies_along(self, value: Value, axis: int) -> bool:
        dims = self._ctx.shape(value).dims or ()
        return -axis <= len(dims) and dims[axis] != 1

    def _bias(self, scores: Value, seen: list[Node]) -> _Bias:
        if scores.node not in self.computed:
            return scores
        bias = self._computed_bias(scores.node, seen)
        if bias is not None:
            self.applying.add(scores.node)
        return bias

    def _computed_bias(self, node: Node, seen: list[Node]) -> _Bias:
        seen.append(node)
        self._ctx.require(
            len(seen) <= _MAX_NODES and not node.can_be_fed, "its origin is not known"
        )
        computed = [value for value in node.inputs if value.node in self.computed]
        is_norm = node.op == "Mul" and any(value.node.op == "Rsqrt" for value in computed)
        if is_norm or is_product(node) or node.op in _BOUNDED:
            return None
        parts = tuple(self._bias(value, seen) for value in node.inputs)
        if node.op in ops.PASS_THROUGH:
            return parts[0]
        if node.op in _SUMS:
            first, second = (None if _is_moderate(part) else part for part in parts)
            if second is None:
                return first
            if node.op not in ops.BIAS_ADDS:
                return _Step("Sub" if node.op == "Sub" else "AddV2", (first, second))
        elif len(computed) == 1 and (
            node.op == "Mul" or (node.op == "RealDiv" and node.inputs[0] in computed)
        ):
            return None if None in parts else _Step(node.op, parts)
        elif node.op in _SELECTS and node.inputs[0] not in computed:
            ranks = {rank_of(value, self._ctx) for value in node.inputs}
            if node.op == "SelectV2" or len(ranks) == 1:
                return _Step("SelectV2", parts)
        # A mask that is applied in any other way would decide which queries see nothing.
        data = parts[:1] if node.op in _SPREAD | ops.GATHERS | {"Slice"} else parts
        self._ctx.require(all(map(_is_moderate, data)), "it may have another mask")
        return None

    def zeros_of(self, value: Value, rows: Rows) -> ScoreMask | FactorMask | None:
        """The mask that makes a factor zero at some positions."""
        pending = [(value, rows)]
        for value, rows in pending:
            node = value.node
            if rows.flat or rows.batch != 0 or len(pending) > _MAX_NODES:
                continue
            if node not in self.computed:
                if self.is_mask(value):
                    return FactorMask(value, rows.axis)
            elif node.op == "Softmax":
                if (mask := self.of_scores(node)) and mask.keys == rows.axis:
                    return mask
            elif node.op in _SPREAD | {"Mul", "RealDiv"}:
                for slot, operand in (operands_of(node, rows, self._ctx) or {}).items():
                    if operand.rows and (not slot or node.op == "Mul"):
                        pending.append((node.inputs[slot], operand.rows))
        return None

    def is_fed_feature(self, value: Value) -> bool:
        """Whether a value holds floats of the caller's, which need not be finite."""
        node = value.node
        return node in self._from_floats and node not in self.computed and _is_floating(node)

    def is_mask(self, value: Value) -> bool:
        """Whether a value is likely to be zero at times: flags, or an input without features."""
        for _ in range(_MAX_NODES):
            node = value.node
            if node in self.computed or node not in self._fed or value.dtype is None:
                return False
            if not value.dtype.is_floating:
                return True
            if node.can_be_fed or not node.inputs:
                dims = self._ctx.shape(value).dims or ()
                return len(dims) - dims.count(1) <= 2
            if node.op not in _SPREAD | {"Mul", "RealDiv", "Sub"}:
                return False
            value = next((x for x in node.inputs if x.node in self._fed), value)
        return False


def _is_floating(node: Node) -> bool:
    return any(value.dtype and value.dtype.is_floating for value in node.outputs)


def _is_moderate(bias: _Bias) -> bool:
    tensor = bias.constant if isinstance(bias, Value) else None
    return bias is None or bool(tensor and np.all(abs(tensor.numpy()) <= _MODERATE))


def _values_in(bias: _Bias) -> Iterator[Value]:
    if isinstance(bias, _Step):
        for operand in bias.operands:
            yield from _values_in(operand)
    elif bias is not None:
        yield bias

"""Sizes that are known only at run time, as symbols. Equal symbols are equal sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphrewrite import Context, Node, Value, ops
from graphrewrite.passes.fusion._patterns import INDEX_TYPES, MAX_SMALL_SIZE, literal, source, view

_MAX_SIZE_DEPTH = 16
_KEEP_THE_SHAPE = {"Identity", "BiasAdd", "Softmax", "LogSoftmax", "ReverseV2", "Cumsum"}
_REDUCTIONS = ("Mean", "Sum", "Max", "Min")


@dataclass(frozen=True)
class Dimension:
    """The size of an axis of a tensor."""

    tensor: Value
    axis: int


@dataclass(frozen=True)
class Element:
    """An element of an integer tensor that is computed at run time."""

    vector: Value
    position: int


Size: TypeAlias = int | Dimension | Element


def sizes(value: Value, ctx: Context, depth: int = 0) -> list[Size]:
    """The elements of a shape, or of a part of one, as symbols.

    The list is empty where not even their number is known.
    """
    value = source(value)
    count = ctx.shape(value).size
    if value.dtype not in INDEX_TYPES or count is None or count > MAX_SMALL_SIZE:
        return []
    found = _derived_sizes(value, ctx, depth + 1) if depth < _MAX_SIZE_DEPTH else []
    if len(found) != count:
        found = [Element(value, position) for position in range(count)]
    known = ctx.elements(value) or [None] * count
    return [symbol if size is None else size for symbol, size in zip(found, known, strict=True)]


def dimension(tensor: Value, axis: int, ctx: Context) -> Size:
    """The symbol that `sizes` has for an axis of a tensor."""
    dims = ctx.shape(tensor).dims
    size = dims[axis] if dims else None
    return Dimension(tensor, axis) if size is None else size


def _derived_sizes(value: Value, ctx: Context, depth: int) -> Sequence[Size]:
    def of(operand: Value) -> list[Size]:
        return sizes(operand, ctx, depth)

    match view(value):
        case "Shape", [tensor]:
            return [Dimension(tensor, axis) for axis in range(ctx.shape(tensor).rank or 0)]
        case "Cast" | "Reshape" | "Squeeze" | "ExpandDims" | "Prod", [x, *_]:
            return of(x)  # A product of several has fewer elements, and is thrown away.
        case "Pack", parts if ctx.shape(value).rank == 1:
            return [size for part in parts for size in of(part)]
        case "ConcatV2", [*parts, _] if ctx.shape(value).rank == 1:
            return [size for part in parts for size in of(part)]
        case "Gather", [vector, position] if isinstance(at := literal(position), int):
            return of(vector)[at : at + 1] if ctx.shape(vector).rank == 1 else []
        case "Gather", [vector, positions] if ctx.shape(vector).rank == 1 and literal(positions):
            whole = of(vector)
            return [whole[at] for at in np.ravel(literal(positions)) if 0 <= at < len(whole)]
        case _, [vector] if value.node.op == "Unpack" and ctx.shape(vector).rank == 1:
            return of(vector)[value.index :][:1]
        case _, [vector, lengths, _] if value.node.op == "SplitV" and ctx.shape(vector).rank == 1:
            skipped = sum(ctx.shape(part).size or 0 for part in value.node.outputs[: value.index])
            return of(vector)[skipped:][: ctx.shape(value).size] if literal(lengths) else []
        case "Slice", [vector, begin, _] if start := ctx.elements(begin):
            is_known = len(start) == 1 and start[0] is not None
            return of(vector)[start[0] :][: ctx.shape(value).size] if is_known else []
        case "StridedSlice", [vector, begin, _, step] if start := ctx.elements(begin):
            attrs = value.node.attrs
            first = 0 if attrs["begin_mask"] and not attrs["shrink_axis_mask"] else start[0]
            is_plain = not (attrs["ellipsis_mask"] or attrs["new_axis_mask"])
            if (
                is_plain
                and ctx.shape(vector).rank == 1
                and literal(step) == [1]
                and first is not None
            ):
                return of(vector)[first:][: ctx.shape(value).size]
    return []


class SymbolicShapes:
    """Traces each unknown dimension back to the first tensor that is sure to have that size."""

    def __init__(self, nodes: Iterable[Node], ctx: Context) -> None:
        """`nodes` come with their producers first."""
        self._ctx = ctx
        self._dims: dict[Value, list[Size]] = {}
        for node in nodes:
            for value in node.outputs:
                dims = ctx.shape(value).dims or ()
                found = self._inherited(node) if None in dims and not node.can_be_fed else []
                if len(found) == len(dims):
                    self._dims[value] = [
                        (symbol or Dimension(value, axis)) if size is None else size
                        for axis, (size, symbol) in enumerate(zip(dims, found, strict=True))
                    ]

    def dims(self, value: Value) -> list[Size]:
        """One size for each axis; none if the rank is not known."""
        axes = range(self._ctx.shape(value).rank or 0)
        return self._dims.get(value) or [dimension(value, axis, self._ctx) for axis in axes]

    def elements(self, shape: Value) -> list[Size]:
        """Like `sizes`, with each dimension traced back."""
        return [
            self.dims(size.tensor)[size.axis] if isinstance(size, Dimension) else size
            for size in sizes(shape, self._ctx)
        ]

    def _inherited(self, node: Node) -> Sequence[Size | None]:
        if any(self._ctx.shape(value).rank is None for value in node.inputs):
            return []
        match node:
            case Node(op, [x, *_]) if op in _KEEP_THE_SHAPE:
                return self.dims(x)
            case Node(op, [x, reduced], attrs={"keep_dims": True}) if op in _REDUCTIONS:
                return self.dims(x) if reduced.constant else []  # Those axes are known to be 1.
            case Node(op, operands) if op in ops.ELEMENTWISE:
                return _broadcast(map(self.dims, operands))
            case Node("Reshape", [_, shape]) | Node("Fill", [shape, _]):
                # Any other element may be -1.
                return [s if isinstance(s, Dimension) else None for s in self.elements(shape)]
            case Node("Transpose", [x, order]) if axes := literal(order):
                dims = self.dims(x)
                return [dims[axis] for axis in axes if -len(dims) <= axis < len(dims)]
            case Node("Unpack", [x], attrs={"axis": 0}):
                return self.dims(x)[1:]
            case Node("GatherV2", [table, ids, _]) if view(node.outputs[0])[0] == "Gather":
                return [*self.dims(ids), *self.dims(table)[1:]]
            case Node(op, [x, y]) if op in ops.BATCH_MATMULS:
                left, right = self.dims(x), self.dims(y)
                rows = left[-1:] if node.attrs["adj_x"] else left[-2:-1]
                columns = right[-2:-1] if node.attrs["adj_y"] else right[-1:]
                return [*_broadcast([left[:-2], right[:-2]]), *rows, *columns]
        return []


def _broadcast(shapes: Iterable[Sequence[Size]]) -> list[Size | None]:
    """Two different symbols give none, since either size may be 1."""
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    candidates = [{size for size in axis if size != 1} for axis in axes]
    return [found.pop() if len(found) == 1 else None for found in reversed(candidates)]

"""Reads the ops that cut a part out of a tensor as NumPy indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

Index: TypeAlias = tuple[int | slice | None, ...]
Elements: TypeAlias = Callable[[Value], Sequence[int | None] | None]

WHOLE = slice(None)
UNKNOWN_RANGE = slice(..., ...)
"""Stands for a slice whose bounds are computed."""


def data_input(node: Node) -> Value:
    return node.inputs[1 if node.op == "Split" else 0]


def selection_of(value: Value, dims: Sequence[int | None], elements: Elements) -> Index | None:
    """The index that cuts `value` from a tensor of these sizes; None unless all of it is known."""
    index = partial_selection(value, dims, elements)
    is_known = index is not None and not any(i is ... or i is UNKNOWN_RANGE for i in index)
    return index if is_known else None


def partial_selection(
    value: Value, dims: Sequence[int | None], elements: Elements
) -> tuple[Any, ...] | None:
    """One entry for each axis, and None for each new one. `...` is a position that is computed.

    An axis that is taken whole has `WHOLE`.
    """
    node, rank = value.node, len(dims)
    match node.op, [elements(x) for x in node.inputs if x is not data_input(node)]:
        case "StridedSlice", [begin, end, [*strides]]:
            unknown = [None] * len(strides)
            index = _strided(node, begin or unknown, end or unknown, strides, rank)
        case "Slice", [begin, size]:
            index = list(map(_range, begin or [None] * rank, size or [None] * rank))
        case "Unpack", [] if -rank <= node.attrs["axis"] < rank:
            index = [*[WHOLE] * (node.attrs["axis"] % rank), value.index]
        case "Split" | "SplitV", [*given, [int(axis)]] if -rank <= axis < rank:
            index = [*[WHOLE] * (axis % rank), _part(value, dims[axis], *given)]
        case _:
            return None
    if (missing := rank - sum(entry is not None for entry in index)) < 0:
        return None
    sizes = iter(dims)
    return tuple(e if e is None else _simplest(e, next(sizes)) for e in index + [WHOLE] * missing)


def _strided(
    node: Node,
    begin: Sequence[int | None],
    end: Sequence[int | None],
    strides: list[int | None],
    rank: int,
) -> list[Any]:
    def entry(position: int, start: int | None, stop: int | None, stride: int | None) -> Any:
        def has(mask: str) -> bool:
            return bool(node.attrs[f"{mask}_mask"] >> position & 1)

        if has("ellipsis") or has("new_axis"):
            return "..." if has("ellipsis") else None
        if has("shrink_axis"):
            return ... if start is None else start
        if not stride or (start is None and not has("begin")) or (stop is None and not has("end")):
            return UNKNOWN_RANGE
        return slice(None if has("begin") else start, None if has("end") else stop, stride)

    index = list(map(entry, range(len(strides)), begin, end, strides))
    if "..." in index:
        at = index.index("...")
        index[at : at + 1] = [WHOLE] * (rank + 1 - sum(each is not None for each in index))
    return index


def _range(begin: int | None, size: int | None) -> slice:
    if begin is None or size is None:
        return UNKNOWN_RANGE
    return slice(begin, None if size == -1 else begin + size)


def _part(value: Value, total: int | None, given: Sequence[int | None] | None = ()) -> slice:
    count = len(value.node.outputs)
    if count == 1:
        return WHOLE
    if total is None or given is None or None in given:
        return UNKNOWN_RANGE
    sizes = [size or 0 for size in given] or [total // count] * count
    sizes = [total - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != total or len(sizes) != count:
        return UNKNOWN_RANGE
    return _range(sum(sizes[: value.index]), sizes[value.index])


def _simplest(entry: Any, size: int | None) -> Any:
    if not isinstance(entry, slice) or entry is UNKNOWN_RANGE:
        return entry
    reaches_end = entry.stop is None or (size is not None and entry.stop >= size)
    return WHOLE if not entry.start and reaches_end and entry.step in (None, 1) else entry

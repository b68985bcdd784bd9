"""Evaluates the elementwise ops that programs compute shapes and indices with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrewrite import DType
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._views import MAX_ARRAY_SIZE, limits_of

_MAX_SPELLING = 1000  # A hash that is unrolled over scalars would grow exponentially.


def _less(a: Size, b: Size, dtype: DType) -> bool | None:
    if sizes.is_at_most(b, a, dtype):
        return False
    is_less = sizes.fits(a, dtype) and sizes.fits(b, dtype) and sizes.is_at_most(a, b - 1, dtype)
    return is_less or None


def _equal(a: Size, b: Size, dtype: DType) -> bool | None:
    return a == b or (False if _less(a, b, dtype) or _less(b, a, dtype) else None)


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _cast(a: Size, dtype: DType) -> Size:
    """A wider type must not undo an overflow."""
    return a if sizes.fits(a, dtype) else sizes.computed("AddV2", a, 0, dtype)


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "AddV2": lambda a, b, _: a + b,
    "Sub": lambda a, b, _: a - b,
    "Mul": lambda a, b, _: a * b,
    "Neg": lambda a, _: -a,
    "Minimum": sizes.minimum,
    "Maximum": sizes.maximum,
    "SelectV2": lambda condition, a, b, _: a if condition else b,
}
_COMPARISONS: dict[str, Callable[[Size, Size, DType], bool | None]] = {
    "Less": _less,
    "Greater": lambda a, b, dtype: _less(b, a, dtype),
    "LessEqual": lambda a, b, dtype: _negated(_less(b, a, dtype)),
    "GreaterEqual": lambda a, b, dtype: _negated(_less(a, b, dtype)),
    "Equal": _equal,
    "NotEqual": lambda a, b, dtype: _negated(_equal(a, b, dtype)),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": operator.invert,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
}


def fold(
    op: str, arrays: Sequence[Any], dtype: DType, to: DType | None
) -> tuple[Array, DType] | None:
    """The result and its dtype, if they are certain. `to` is the dtype of a Cast."""
    if (together := np.broadcast(*arrays, 0)).size > MAX_ARRAY_SIZE:
        return None
    if dtype is DType.BOOL and op in _LOGIC:
        return np.asarray(_LOGIC[op](*arrays)), dtype
    if dtype is DType.BOOL and to in sizes.DTYPES:
        return arrays[0].astype(int).astype(object), to
    if dtype not in sizes.DTYPES:
        return None
    rows = [row[:-1] for row in together]
    if op in _COMPARISONS:
        answers = [_COMPARISONS[op](a, b, dtype) for a, b in rows]
        is_known = None not in answers
        return (np.array(answers, bool).reshape(together.shape), DType.BOOL) if is_known else None
    if to in sizes.DTYPES:
        results, dtype = [_cast(a, dtype) for (a,) in rows], to
    elif op in _ARITHMETIC:
        results = [_ARITHMETIC[op](*row, dtype) for row in rows]
    else:
        return None
    if any(len(str(size)) > _MAX_SPELLING for size in results):
        return None
    low, high = limits_of(dtype)
    wrapped = [(n - low) % (high - low + 1) + low if isinstance(n, int) else n for n in results]
    return np.array(wrapped, object).reshape(together.shape), dtype

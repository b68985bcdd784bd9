"""Fourier transforms as matrix products. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import Builder, Context, Declined
from graphrewrite.ir.types.tensors import Array

Pair: TypeAlias = tuple[Any, Any]
"""The real and the imaginary part, as values or arrays. The second is None if it is zero."""

_MAX_DIRECT_LENGTH = 512
"""A longer transform is cheaper in two steps."""
_MAX_FACTOR = 2048


def multiply(b: Builder, x: Pair, y: Pair, times: Callable[..., Any]) -> Pair:
    (real, imag), (c, d) = x, y
    if imag is None:
        return times(real, c), times(real, d)
    return b.Sub(times(real, c), times(imag, d)), b.AddV2(times(real, d), times(imag, c))


def transform(
    b: Builder,
    x: Pair,
    width: int,
    length: int,
    bins: int,
    ctx: Context,
    *,
    inverse: Array | None = None,
) -> Pair:
    """The first `bins` of a transform of `length`, of the first `width` along the last axis.

    An inverse transform weights its input with `inverse`.
    """
    *outer, last = ctx.require(ctx.dims(x[0]) or None, "the rank of its transform is unknown")
    if last != width:
        x = _each(x, b.Slice, [0] * (len(outer) + 1), [-1] * len(outer) + [width])
    x = _each(x, b.Reshape, [-1, width])
    x = x if inverse is None else _each(x, b.Mul, inverse)
    rows = _transform_rows(b, x, width, length, bins, -1 if inverse is None else 1)
    return _each(rows, b.reshape, [*outer, bins])


def _each(pair: Pair, step: Callable[..., Any], *operands: Any) -> Pair:
    real, imag = (None if part is None else step(part, *operands) for part in pair)
    return real, imag


def _transform_rows(b: Builder, x: Pair, width: int, length: int, bins: int, sign: int) -> Pair:
    inner = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    outer = length // inner
    if outer > _MAX_FACTOR:
        raise Declined(f"a transform of length {length} would need too large a matrix")
    if length <= _MAX_DIRECT_LENGTH or inner == 1:
        return multiply(b, x, _roots(width, bins, length, sign), b.MatMul)

    def transposed(pair: Pair, rows: int, columns: int, width: int) -> Pair:
        swapped = _each(_each(pair, b.Reshape, [-1, rows, columns]), b.Transpose, [0, 2, 1])
        return _each(swapped, b.Reshape, [-1, width])

    # One step of Cooley and Tukey's algorithm.
    x = _each(x, b.Pad, [[0, 0], [0, length - width]]) if width < length else x
    x = multiply(b, transposed(x, outer, inner, outer), _roots(outer, outer, outer, sign), b.MatMul)
    x = multiply(
        b, _each(x, b.Reshape, [-1, inner, outer]), _roots(inner, outer, length, sign), b.Mul
    )
    x = multiply(b, transposed(x, inner, outer, inner), _roots(inner, inner, inner, sign), b.MatMul)
    x = transposed(x, outer, inner, length)
    return _each(x, b.Slice, [0, 0], [-1, bins]) if bins < length else x


def _roots(rows: int, columns: int, length: int, sign: int) -> tuple[Array, Array]:
    """exp(sign * 2 pi i * row * column / length), with exact zeros."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    cosines, sines = np.cos(2 * np.pi * turns), sign * np.sin(2 * np.pi * turns)
    return np.where(turns % 0.5 == 0.25, 0, cosines), np.where(turns % 0.5 == 0, 0, sines)

"""Integers that are known only as the model runs, as polynomials with bounds.

A program with free dimensions computes every shape as a tensor. Following that arithmetic here
leaves none of it in the graph, and shows which clamps and broadcasts do nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphrewrite import DType, Value

_LIMITS = {DType.INT32: 2**31, DType.INT64: 2**63}
DTYPES = frozenset(_LIMITS)
_MAX_SUBSTITUTIONS = 4


@dataclass(frozen=True, order=True)
class Symbol:
    """The `Shape` of a value along an axis, an `Element` of one, or a binary op on two sizes."""

    key: str
    op: str = field(compare=False)
    operands: tuple[Any, Any] = field(compare=False)
    dtype: DType = field(compare=False)
    lows: tuple[Size, ...] = field(default=(), compare=False)
    """It is at least each of these."""
    highs: tuple[Size, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Polynomial:
    """It is never a constant: arithmetic gives an int for that."""

    terms: tuple[tuple[tuple[Symbol, ...], int], ...]

    def __str__(self) -> str:
        return "+".join("*".join([str(n), *(s.key for s in term)]) for term, n in self.terms)

    def __add__(self, other: Size) -> Size:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collected(
            (tuple(sorted(ours + theirs)), m * n)
            for ours, m in self.terms
            for theirs, n in _terms(other)
        )

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Polynomial


def of_symbol(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), 1),))


def as_symbol(size: Size) -> Symbol | None:
    match _terms(size):
        case (((symbol,), 1),):
            return symbol
    return None


def size_along(value: Value, axis: int) -> Size:
    key = f"{value.node.graph.name}/{value.name}.shape[{axis}]"
    return of_symbol(Symbol(key, "Shape", (value, axis), DType.INT32, lows=(0,)))


def element(
    value: Value, index: int | None, lows: tuple[Size, ...] = (), highs: tuple[Size, ...] = ()
) -> Size:
    """That of a vector, or with None the value of a scalar."""
    assert value.dtype
    key = f"{value.node.graph.name}/{value.name}[{index}]"
    return of_symbol(Symbol(key, "Element", (value, index), value.dtype, lows, highs))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def is_at_most(a: Size, b: Size, dtype: DType = DType.INT32) -> bool:
    """Whether `a <= b` for certain. Nothing is certain of a size that may have overflowed."""
    return a == b or (fits(a, dtype) and fits(b, dtype) and _is_nonnegative(b - a))


def fits(size: Size, dtype: DType) -> bool:
    low, high = _bounds(size)
    return -_LIMITS[dtype] <= low and high < _LIMITS[dtype]


def minimum(a: Size, b: Size, dtype: DType = DType.INT32) -> Size:
    if is_at_most(a, b, dtype) or is_at_most(b, a, dtype):
        return a if is_at_most(a, b, dtype) else b
    highs = tuple(size for size in (a, b) if fits(size, dtype))
    lows = (min(_bounds(size)[0] for size in highs),) if len(highs) == 2 else ()
    return computed("Minimum", a, b, dtype, lows, highs)


def maximum(a: Size, b: Size, dtype: DType = DType.INT32) -> Size:
    if is_at_most(a, b, dtype) or is_at_most(b, a, dtype):
        return b if is_at_most(a, b, dtype) else a
    lows = tuple(size for size in (a, b) if fits(size, dtype))
    highs = (max(_bounds(size)[1] for size in lows),) if len(lows) == 2 else ()
    return computed("Maximum", a, b, dtype, lows, highs)


def floor_divide(a: Size, divisor: int) -> Size:
    """By a positive number."""
    if isinstance(a, int):
        return a // divisor
    if all(n % divisor == 0 for _, n in a.terms):
        return _collected((term, n // divisor) for term, n in a.terms)
    return computed("FloorDiv", a, divisor, DType.INT32)


def computed(
    op: str,
    a: Size,
    b: Size,
    dtype: DType,
    lows: tuple[Size, ...] = (),
    highs: tuple[Size, ...] = (),
) -> Size:
    return of_symbol(Symbol(f"{op}<{dtype}>({a},{b})", op, (a, b), dtype, lows, highs))


def substituted(size: Size, replacements: Mapping[Symbol, Size]) -> Size:
    return sum(
        n * product(replacements.get(symbol, of_symbol(symbol)) for symbol in term)
        for term, n in _terms(size)
    )


def _terms(size: Size) -> tuple[tuple[tuple[Symbol, ...], int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _collected(terms: Iterable[tuple[tuple[Symbol, ...], int]]) -> Size:
    sums: dict[tuple[Symbol, ...], int] = {}
    for term, n in terms:
        sums[term] = sums.get(term, 0) + n
    kept = tuple(sorted((term, n) for term, n in sums.items() if n))
    return Polynomial(kept) if any(term for term, _ in kept) else sums.get((), 0)


def _bounds(size: Size) -> tuple[int, int]:
    low = high = 0
    for term, n in _terms(size):
        ends = [n]
        for symbol in term:
            limit = _LIMITS[symbol.dtype]
            least = max([-limit, *(_bounds(each)[0] for each in symbol.lows)])
            most = min([limit - 1, *(_bounds(each)[1] for each in symbol.highs)])
            ends = [end * factor for end in (min(ends), max(ends)) for factor in (least, most)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _is_nonnegative(size: Size, substitutions: int = _MAX_SUBSTITUTIONS) -> bool:
    """By its bounds, or once a symbol is replaced by a limit, as a counter is by a length."""
    if _bounds(size)[0] >= 0:
        return True
    return substitutions > 0 and any(
        _is_nonnegative(size + n * (limit - of_symbol(term[0])), substitutions - 1)
        for term, n in _terms(size)
        if len(term) == 1
        for limit in (term[0].lows if n > 0 else term[0].highs)
        if isinstance(limit, Polynomial)
    )


def values_in(size: Size) -> Iterator[Value]:
    """The tensors that it is computed from."""
    for symbol in (symbol for term, _ in _terms(size) for symbol in term):
        if isinstance(symbol.operands[0], Value):
            yield symbol.operands[0]
        else:
            yield from (value for operand in symbol.operands for value in values_in(operand))

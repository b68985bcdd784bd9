"""Sizes that are known only as the model runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from graphrewrite.ir.core.value import Value


@dataclass(frozen=True, order=True)
class Symbol:
    """An unknown integer, and one place where the graph has it."""

    number: int
    tensor: Value = field(compare=False)
    index: int = field(compare=False)
    is_element: bool = field(default=False, compare=False)
    """Whether it is an element of the tensor, which may be negative, and not one of its sizes."""


@dataclass(frozen=True)
class Dim:
    """A size that is known only as the model runs. Equal Dims are equal sizes.

    It is a product of unknown sizes and a constant, so Dims and ints can be multiplied.
    """

    _symbols: tuple[Symbol, ...]
    factor: int = 1
    """The constant, of which the size is a multiple."""

    def __repr__(self) -> str:
        names = [
            f"{s.tensor.name}{'' if s.is_element else '.shape'}[{s.index}]" for s in self._symbols
        ]
        return " * ".join([str(self.factor)] * (self.factor != 1) + names)

    def __mul__(self, other: Size) -> Size:
        return _size(self._symbols + symbols_of(other), self.factor * _factor(other))

    __rmul__ = __mul__

    @property
    def tensors(self) -> tuple[Value, ...]:
        """The tensors that it is read from: the earliest that are sure to have its sizes."""
        return tuple({symbol.tensor: None for symbol in self._symbols})

    @property
    def may_be_negative(self) -> bool:
        """Whether it depends on the elements of a tensor, and not only on sizes."""
        return any(symbol.is_element for symbol in self._symbols)


Size: TypeAlias = int | Dim


def symbols_of(size: Size) -> tuple[Symbol, ...]:
    return size._symbols if isinstance(size, Dim) else ()


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is sure to leave no remainder."""
    symbols = Counter(symbols_of(size))
    symbols.subtract(symbols_of(divisor))
    if not divisor or _factor(size) % _factor(divisor) or any(n < 0 for n in symbols.values()):
        return None
    return _size(tuple(symbols.elements()), _factor(size) // _factor(divisor))


def _factor(size: Size) -> int:
    return size.factor if isinstance(size, Dim) else size


def _size(symbols: tuple[Symbol, ...], factor: int) -> Size:
    return Dim(tuple(sorted(symbols)), factor) if symbols and factor else factor

"""Tensor shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True, init=False)
class Shape:
    """A tensor's dimensions. An unknown one is None, and so is `dims` when the rank is unknown."""

    dims: tuple[int | None, ...] | None
    """The size of each dimension."""

    def __init__(self, dims: Iterable[int | None] | None = None) -> None:
        if dims is not None:
            dims = tuple(None if size is None or size < 0 else int(size) for size in dims)
        object.__setattr__(self, "dims", dims)

    def __str__(self) -> str:
        if self.dims is None:
            return "[...]"
        return f"[{','.join('?' if size is None else str(size) for size in self.dims)}]"

    @property
    def rank(self) -> int | None:
        """The number of dimensions, if it is known."""
        return None if self.dims is None else len(self.dims)

    @property
    def size(self) -> int | None:
        """The number of elements, if every dimension is known."""
        if self.dims is None or None in self.dims:
            return None
        return math.prod(size or 0 for size in self.dims)


def read_shape(proto: Proto) -> Shape:
    return Shape(None if proto.unknown_rank else [dim.size for dim in proto.dim])


def write_shape(shape: Shape, proto: Proto) -> None:
    proto.Clear()
    proto.unknown_rank = shape.dims is None
    for size in shape.dims or ():
        proto.dim.add(size=-1 if size is None else size)


def are_compatible(ours: Shape, theirs: Shape) -> bool:
    if ours.dims is None or theirs.dims is None:
        return True
    pairs = zip(ours.dims, theirs.dims, strict=False)
    return ours.rank == theirs.rank and all(None in pair or pair[0] == pair[1] for pair in pairs)


def completed(shape: Shape, by: Shape) -> Shape:
    """`shape`, with its gaps filled from another that does not contradict it."""
    if shape.dims is None:
        return by
    if by.dims is None or not are_compatible(shape, by):
        return shape
    return Shape(b if a is None else a for a, b in zip(shape.dims, by.dims, strict=True))

"""A tensor of the program, as a stored tensor with its axes permuted and broadcast.

StableHLO spells out every broadcast, and fixes the order of each result's axes. With views, a
Transpose or a BroadcastTo is added only where a TensorFlow op needs one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import Declined, DType, Value
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.runtime.stablehlo.program import Type

Stored: TypeAlias = "Value | Array"
"""A small tensor may be an array. One of int32 or int64 holds a `Size` for each element."""
Layout: TypeAlias = Sequence[int | None]
"""For each axis of a stored tensor, the axis of the view. None is an unused axis of size 1."""

MAX_ARRAY_SIZE = 64


@dataclass(frozen=True, eq=False)
class View:
    """Along an axis that is not in its layout, all elements are equal."""

    stored: Stored
    layout: tuple[int | None, ...]
    dims: tuple[Size, ...]
    dtype: DType

    @staticmethod
    def of(value: Value, dims: Sequence[Size | None], layout: Layout | None = None) -> View:
        """A size that is None is read from the value."""
        assert value.dtype
        axes = tuple(range(len(dims)) if layout is None else layout)
        known = (
            sizes.size_along(value, axes.index(axis)) if size is None else size
            for axis, size in enumerate(dims)
        )
        return View(value, axes, tuple(known), value.dtype)

    @staticmethod
    def of_array(given: Any, dtype: DType) -> View:
        array = np.array(given, object if dtype in sizes.DTYPES else dtype.numpy)
        return View(array, tuple(range(array.ndim)), array.shape, dtype)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def stored_dims(self) -> list[Size]:
        return self.dims_in(self.layout)

    @property
    def varying(self) -> list[int]:
        """The axes along which its elements may differ, as they are stored."""
        return [axis for axis in self.layout if axis is not None and self.dims[axis] != 1]

    @property
    def order(self) -> list[int]:
        """All its axes, in an order that needs no Transpose."""
        stored = [axis for axis in self.layout if axis is not None]
        following = iter(stored)
        return [next(following) if axis in stored else axis for axis in range(self.rank)]

    @property
    def scalar(self) -> Any:
        """The number or size that all its elements are known to be, or None."""
        is_known = isinstance(self.stored, np.ndarray) and self.stored.size == 1
        return self.stored.item() if is_known else None  # type: ignore[union-attr]

    def dims_in(self, layout: Layout) -> list[Size]:
        """The sizes that it has in a layout, without broadcasting."""
        return [self.dims[a] if a is not None and a in self.layout else 1 for a in layout]

    def static_size(self, axis: int, what: str) -> int:
        if not isinstance(size := self.dims[axis], int):
            raise Declined(f"{what} is not fixed")
        return size

    def broadcast(self, dims: Sequence[Size], axes: Layout) -> View:
        """Its axis `i` becomes the axis `axes[i]` of `dims`. One of size 1 may grow, or go."""

        def moved(axis: int | None) -> int | None:
            if axis is None or (new := axes[axis]) is None:
                return None
            return None if self.dims[axis] == 1 and dims[new] != 1 else new

        return replace(self, layout=tuple(map(moved, self.layout)), dims=tuple(dims))

    def transposed(self, order: Sequence[int]) -> View:
        axes = [list(order).index(axis) for axis in range(self.rank)]
        return self.broadcast([self.dims[axis] for axis in order], axes)

    def expanded(self, axis: int) -> View:
        """With a new axis of size 1."""
        dims = (*self.dims[:axis], 1, *self.dims[axis:])
        return self.broadcast(dims, [old + (old >= axis) for old in range(self.rank)])

    def without(self, dropped: Sequence[int]) -> View:
        """Without some axes along which it does not vary."""
        kept = [axis for axis in range(self.rank) if axis not in dropped]
        axes = [kept.index(axis) if axis in kept else None for axis in range(self.rank)]
        return self.broadcast([self.dims[axis] for axis in kept], axes)

    def resized(self, axis: int, size: Size) -> View:
        return replace(self, dims=(*self.dims[:axis], size, *self.dims[axis + 1 :]))

    def declared(self, dims: Sequence[int | None] | None) -> View:
        """With the sizes that its type fixes."""
        if dims is None:
            return self
        pairs = list(zip(self.dims, dims, strict=False))
        if len(dims) != self.rank or any(
            isinstance(a, int) and b not in (a, None) for a, b in pairs
        ):
            raise Declined("its result has another shape than it declares")
        return replace(self, dims=tuple(ours if size is None else size for ours, size in pairs))


def dtype_of(declared: Type) -> DType:
    if declared.element.upper() not in DType.__members__:
        raise Declined(f"TensorFlow has no kernels for the type {declared.element}")
    return DType[declared.element.upper()]


def numpy_of(dtype: DType) -> np.dtype[Any]:
    assert dtype.numpy
    return dtype.numpy


def is_unsigned(dtype: DType) -> bool:
    return dtype.name.startswith("UINT")


def limits_of(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if dtype.is_integer:
        info = np.iinfo(numpy_of(dtype))
        return info.min, info.max
    return (False, True) if dtype is DType.BOOL else (-np.inf, np.inf)

"""Computes the sizes of tensors that are about to shrink from tensors that stay as they are."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import TypeAlias

from graphrewrite import Builder, Context, Declined, Dim, DType, Node, Value

Size: TypeAlias = int | Dim

_SHAPE_READERS = ("Shape", "ZerosLike", "OnesLike")
_MAX_FACTORS = 3


def dims_of(value: Value, ctx: Context) -> tuple[Size, ...]:
    return ctx.require(ctx.dims(value), f"the rank of '{value.name}' is not known")


def reads_only_shape(node: Node) -> bool:
    """Whether `Sizes.stand_ins` can compute the node's result."""
    return node.op in _SHAPE_READERS and not node.can_be_fed and node.is_well_formed


def broadcast_from(size: Size, ctx: Context) -> list[Size]:
    """The sizes that an op broadcasts to `size`; none if it has another origin."""
    tensors = size.tensors if isinstance(size, Dim) else ()
    dims = ctx.dims(tensors[0]) or () if len(tensors) == 1 else ()
    axes = ctx.axes(tensors[0].node) if size in dims else None
    if axes is None or not axes.broadcasts:
        return []
    operands = axes.backward(dims.index(size)).items()
    return [dims_of(tensors[0].node.inputs[slot], ctx)[axis] for slot, axis in operands]


def is_broadcast_of(size: Size, part: Size, ctx: Context) -> bool:
    """Whether `part` is sure to be `size`, or 1."""

    def origins(of: Size) -> set[Size]:
        return set().union(*map(origins, broadcast_from(of, ctx))) or {of}

    return size == part or origins(part) <= origins(size)


def _factors(size: Dim, ctx: Context) -> Sequence[Size]:
    """The sizes of single axes that `size` is the product of, if those can be found."""
    own = [
        each
        for tensor in size.tensors
        for each in ctx.dims(tensor) or ()
        if isinstance(each, Dim) and each.tensors == (tensor,) and each.factor == 1
    ]
    for count in range(1, _MAX_FACTORS + 1):
        for factors in itertools.combinations_with_replacement(own, count):
            if math.prod(factors) * size.factor == size:
                return [*factors, *[size.factor] * (size.factor != 1)]
    return [size]


def originates_size(node: Node, ctx: Context) -> bool:
    """Whether one of the sizes of a node's results can be known only by running it."""
    return any(
        isinstance(factor, Dim) and value in factor.tensors and not broadcast_from(factor, ctx)
        for value in node.outputs
        if value.use_count
        for size in ctx.dims(value) or ()
        if isinstance(size, Dim) and value in size.tensors
        for factor in _factors(size, ctx)
    )


class Sizes:
    """Builds sizes without reading the results of the nodes in `avoided`."""

    def __init__(self, b: Builder, avoided: Container[Node], ctx: Context) -> None:
        self._b, self._avoided, self._ctx = b, avoided, ctx
        self._built: dict[object, Value] = {}
        self.spare: list[Value] = []
        """Values that were built, and that nothing may read in the end."""

    def size(self, size: Size | Value) -> Value:
        if isinstance(size, Value):
            return size
        tensors = size.tensors if isinstance(size, Dim) else ()
        if (size, tensors) not in self._built:
            self._built[size, tensors] = self._build(size, tensors)
        return self._built[size, tensors]

    def shape(self, dims: Sequence[Size | Value]) -> Value:
        known = [size for size in dims if isinstance(size, int)]
        if len(known) == len(dims):
            return self._b.shape(known)
        packed: Value = self._b.Pack([self.size(size) for size in dims])
        return packed

    def target(self, dims: Sequence[Size | Value]) -> Value:
        """The shape for a Reshape, which is a constant if just one size is unknown."""
        if sum(not isinstance(size, int) for size in dims) == 1 and 0 not in dims:
            self.spare += [size for size in dims if isinstance(size, Value)]
            dims = [size if isinstance(size, int) else -1 for size in dims]
        return self.shape(dims)

    def stand_ins(self, readers: Iterable[Node]) -> dict[Node, Value]:
        """The result of each node that `reads_only_shape`."""
        return {reader: self._stand_in(reader) for reader in readers}

    def _stand_in(self, reader: Node) -> Value:
        b, dtype = self._b, reader.outputs[0].dtype
        result = self.shape(dims_of(reader.inputs[0], self._ctx))
        if reader.op != "Shape":
            result = b.Fill(result, b.constant(int(reader.op == "OnesLike"), dtype))
        elif dtype is not DType.INT32:
            result = b.Cast(result, DstT=dtype)
        return result

    def _build(self, size: Size, tensors: Sequence[Value]) -> Value:
        b, ctx = self._b, self._ctx
        if isinstance(size, int) or not any(tensor.node in self._avoided for tensor in tensors):
            return b.size(size)
        if parts := broadcast_from(size, ctx):
            return functools.reduce(
                lambda x, y: b.SelectV2(b.Equal(x, 1), y, x), map(self.size, parts)
            )
        if len(factors := _factors(size, ctx)) > 1:
            return functools.reduce(b.Mul, map(self.size, factors))
        raise Declined(f"a size of '{tensors[0].name}' is known only once that is computed")

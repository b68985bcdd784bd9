"""Separates the repeated parts of a concatenation from the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, ops
from graphrewrite.passes.motion._regions import Region
from graphrewrite.passes.motion._rows import Rows, is_product
from graphrewrite.passes.motion._sizes import Sizes, dims_of, reads_only_shape

Follow: TypeAlias = Callable[[Node, int, Rows, Context], Rows | None]

JOINS = ("ConcatV2", "Pack")
# With fewer repeated inputs, a dense layer saves less than the sum of its two parts costs.
_MIN_SPLIT_WIDTH = 16


def separate_repeated_parts(region: Region, follow: Follow, ctx: Context) -> bool:
    """Gives nodes of their own to the parts that a region computes. Returns whether it did."""
    has_changed = False
    for join in dict.fromkeys(c for n in region.rows for c in n.consumers if c.op in JOINS):
        if join in region.rows or join.is_removed or not ctx.is_local(join):
            continue
        found = [region.rows.get(part.node) for part in _parts(join)]
        slot, rows = next(((s, r) for s, r in enumerate(found) if r), (0, None))
        is_repeated = [each is not None and each == rows for each in found]
        if not rows or all(is_repeated) or not (joined := follow(join, slot, rows, ctx)):
            continue
        for layer, way in list(_dense_readers([join], joined, follow, ctx)):
            with ctx.attempt(layer):
                has_changed |= _split(layer, way, is_repeated, ctx)
        if not join.is_removed and join.op == "ConcatV2":
            has_changed |= _join_neighbours(join, is_repeated)
    return has_changed


def _parts(join: Node) -> Sequence[Value]:
    return join.inputs if join.op == "Pack" else join.inputs[:-1]


def _joined(b: Builder, like: Node, parts: Sequence[Value]) -> Value:
    result: Value = parts[0]
    if like.op == "Pack":
        result = b.Pack(parts, axis=like.attrs["axis"])
    elif len(parts) > 1:
        result = b.ConcatV2(parts, like.inputs[-1])
    return result


def _join_neighbours(concat: Node, is_repeated: Sequence[bool]) -> bool:
    b, parts = Builder(concat), []
    for flag, run in itertools.groupby(
        zip(is_repeated, _parts(concat), strict=True), lambda p: p[0]
    ):
        values = [value for _, value in run]
        parts += [_joined(b, concat, values)] if flag else values
    concat.inputs = (*parts, concat.inputs[-1])
    return len(parts) < len(is_repeated)


def _dense_readers(
    way: list[Node], rows: Rows, follow: Follow, ctx: Context
) -> Iterator[tuple[Node, list[Node]]]:
    """The products that read the last node of `way`, each with the reshapes that lead to it."""
    for reader, slot in way[-1].outputs[0].uses:
        is_step = not slot and _keeps_order(reader, ctx)
        if (is_step or is_product(reader)) and (result := follow(reader, slot, rows, ctx)):
            if is_step:
                yield from _dense_readers([*way, reader], result, follow, ctx)
            elif ctx.is_local(reader):
                yield reader, way


def _keeps_order(node: Node, ctx: Context) -> bool:
    if node.op == "Transpose":  # As `tf.tensordot` writes one.
        order = ctx.elements(node.inputs[-1])
        return order is not None and order == tuple(range(len(order)))
    return node.op in ops.RESHAPES | ops.IDENTITIES


def _split(layer: Node, way: Sequence[Node], is_repeated: Sequence[bool], ctx: Context) -> bool:
    """Writes `concat(x, y) @ w` as `x @ w1 + y @ w2`."""
    join, x, axes = way[0], way[-1].outputs[0], ctx.axes(layer)
    if len(layer.inputs) != 2 or x.dtype not in (DType.FLOAT32, DType.FLOAT64) or not axes:
        return False
    slot = layer.inputs.index(x)
    inner, labels = axes.inputs[slot][-1], axes.inputs[1 - slot]
    *leading, width = dims_of(x, ctx)
    columns = _repeated_columns(join, is_repeated, width, ctx)
    if inner not in labels or axes.kind(inner) != "reduced" or columns is None:
        return False
    if columns.sum() < _MIN_SPLIT_WIDTH or columns.all():
        return False
    weights = ctx.require(
        layer.inputs[1 - slot].constant, "it reads repeated rows, but its weights are not constant"
    )
    ctx.require(weights.shape[labels.index(inner)] == width, "its weights are broadcast")
    b = Builder(layer)
    sizes = Sizes(b, way, ctx)

    def product(flag: bool) -> Value:
        parts = [p for p, each in zip(_parts(join), is_repeated, strict=True) if each == flag]
        data, own = _joined(b, join, parts), columns == flag
        if len(way) > 1:
            data = b.Reshape(data, sizes.target([*leading, int(own.sum())]))
        kernel = b.constant(weights.numpy().compress(own, labels.index(inner)), name="kernel")
        operands = [kernel, data] if slot else [data, kernel]
        arguments = [operands] if layer.op == "Einsum" else operands
        result: Value = getattr(b, layer.op)(*arguments, **layer.attrs)
        return result

    # Like the concatenation, and unlike AddV2, AddN fails if the numbers of rows differ.
    total = b.AddN([product(False), product(True)])
    stand_ins = sizes.stand_ins(c for node in way for c in node.consumers if reads_only_shape(c))
    layer.graph.forward({layer: total, **stand_ins})
    ctx.count("layers split")
    return True


def _repeated_columns(
    join: Node, is_repeated: Sequence[bool], width: object, ctx: Context
) -> np.ndarray | None:
    """Which of the last `width` elements of a concatenation come from the repeated parts."""
    dims = ctx.shape(join.outputs[0]).dims or ()
    axis = join.attrs["axis"] if join.op == "Pack" else join.inputs[-1].literal
    if not isinstance(axis, int):
        return None
    axis %= len(dims)
    for first in range(axis, -1, -1):
        if (row := [size or 0 for size in dims[first:]]) and math.prod(row) == width != 0:
            counts = [1 if join.op == "Pack" else dims_of(p, ctx)[axis] for p in _parts(join)]
            flags = np.repeat(is_repeated, np.array(counts, int))
            return np.broadcast_to(flags.reshape(-1, *[1] * len(dims[axis + 1 :])), row).ravel()
    return None

"""Follows the rows of a tensor across the nodes that treat each row alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphrewrite import Context, Node, Value, ops
from graphrewrite.passes.motion._sizes import Size, dims_of, is_broadcast_of

PRODUCTS = ops.MATMULS | ops.CONVOLUTIONS | {"Einsum"}


class Rows(NamedTuple):
    """The axes along which the rows of a tensor lie."""

    axis: int
    """The axis of the positions."""
    batch: int | None = None
    """The axis of the examples, if each has positions of its own."""
    flat: tuple[Size, Size] | None = None
    """Where a Reshape has merged the positions into an outer axis: the sizes of the two."""

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,) if self.batch is None else (self.axis, self.batch)

    def sizes(self, dims: Sequence[Size]) -> tuple[Size, Size]:
        """The batch size and the length in a tensor with these sizes."""
        return self.flat or (1 if self.batch is None else dims[self.batch], dims[self.axis])


class Operand(NamedTuple):
    """An input that varies along the rows of a node's result."""

    rows: Rows | None
    """None unless it has each axis of the rows."""
    has_positions: bool = True
    may_broadcast: bool = False
    """Whether one of those axes may turn out to have the size 1, and be repeated."""

    @property
    def exact(self) -> Rows | None:
        """Its rows, if it is sure to have one for each row of the result."""
        return None if self.may_broadcast else self.rows


def operands_of(node: Node, rows: Rows, ctx: Context) -> dict[int, Operand] | None:
    """By slot, the inputs that the rows of a result come from; None if it mixes rows."""
    axes = ctx.axes(node)
    if axes is None:
        return None
    if node.op == "Reshape":
        found = _across_reshape(node, rows, ctx, is_forward=False)
        return found and {0: Operand(found)}
    if any(axes.kind(axes.outputs[0][axis]) != "parallel" for axis in rows.axes):
        return None
    positions, dims = axes.backward(rows.axis), dims_of(node.outputs[0], ctx)
    examples = {} if rows.batch is None else axes.backward(rows.batch)
    operands = {}
    for slot in sorted({*positions, *examples}):
        if slot not in positions or (rows.batch is not None and slot not in examples):
            operands[slot] = Operand(None, slot in positions)
            continue
        own = Rows(positions[slot], examples.get(slot), rows.flat)
        sizes = dims_of(node.inputs[slot], ctx)
        differs = [sizes[axis] for axis in own.axes] != [dims[axis] for axis in rows.axes]
        operands[slot] = Operand(own, may_broadcast=axes.broadcasts and differs)
    return operands


def result_rows(node: Node, slot: int, rows: Rows, ctx: Context) -> Rows | None:
    """Where the positions of an input lie in the result; None if the node mixes them."""
    axes = ctx.axes(node)
    if axes is None:
        return None
    if node.op == "Reshape":
        return None if slot else _across_reshape(node, rows, ctx, is_forward=True)
    axis = axes.forward(slot, rows.axis)
    return None if axis is None else Rows(axis, flat=rows.flat)


def _across_reshape(node: Node, rows: Rows, ctx: Context, *, is_forward: bool) -> Rows | None:
    axes = ctx.axes(node)
    assert axes
    sides = [(axes.inputs[0], node.inputs[0]), (axes.outputs[0], node.outputs[0])]
    (labels, here), (other_labels, there) = sides if is_forward else sides[::-1]
    dims, other_dims = dims_of(here, ctx), dims_of(there, ctx)

    def group(axis: int) -> tuple[list[int], list[int]]:
        """The axes on either side that hold the same elements as one."""
        label = labels[axis]
        return (
            [a for a, size in enumerate(dims) if labels[a] == label and size != 1],
            [a for a, size in enumerate(other_dims) if other_labels[a] == label and size != 1],
        )

    def counterpart(axis: int) -> int | None:
        ours, theirs = group(axis)
        if axis not in ours or len(ours) != len(theirs):
            return None
        # As many elements remain, so sizes that could only have grown by broadcasting have not.
        pairs = [(dims[a], other_dims[b]) for a, b in zip(ours, theirs, strict=True)]
        is_same = len(ours) == 1 or any(
            all(is_broadcast_of(pair[i], pair[1 - i], ctx) for pair in pairs) for i in (0, 1)
        )
        return theirs[ours.index(axis)] if is_same else None

    has_batch = rows.batch is not None
    if (axis := counterpart(rows.axis)) is not None:
        if has_batch and (size := rows.sizes(dims))[0] == 1:  # No label follows an axis of size 1.
            return Rows(axis, 0) if axis and other_dims[0] == 1 else Rows(axis, axis, size)
        batch = None if rows.batch is None else counterpart(rows.batch)
        return Rows(axis, batch, rows.flat) if has_batch == (batch is not None) else None
    match group(rows.axis):
        case [_], [outer, inner] if rows.flat and other_dims[inner] == rows.flat[1]:
            return Rows(inner, outer if has_batch else None)
        case [outer, inner], [merged] if not rows.flat and inner == rows.axis:
            if rows.batch in (None, outer):
                return Rows(merged, merged if has_batch else None, (dims[outer], dims[inner]))
    return None


def is_product(node: Node) -> bool:
    return node.op in PRODUCTS


def data_producers(node: Node) -> list[Node]:
    """The nodes whose elements a node reads."""
    return [] if node.op in ops.SHAPE_ONLY_READERS else [value.node for value in node.inputs]


def data_consumers(node: Node) -> list[Node]:
    return [reader for reader in node.consumers if reader.op not in ops.SHAPE_ONLY_READERS]


def rank_of(value: Value, ctx: Context) -> int:
    return len(dims_of(value, ctx))

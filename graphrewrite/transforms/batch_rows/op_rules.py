"""The role of a node's results, given those of its inputs. Most ops need only their `Axes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import cast

from graphrewrite import ops
from graphrewrite.analysis.shapes.axis_rules import Sizes, axes_of
from graphrewrite.analysis.shapes.rules import Fact
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.transforms.batch_rows.roles import (
    BATCH,
    Role,
    Rows,
    Shared,
    Traced,
    Unproven,
    has_batch,
)

_SHAPE_OPERAND = {
    **dict.fromkeys(("Fill", *ops.TRANSPOSED_CONVOLUTIONS), 0),
    **dict.fromkeys(("BroadcastTo", "Reshape", "Tile"), 1),
    "Slice": 2,
}
"""The input that may hold the batch size, since it only gives the result its shape."""
_MULTIPLIES_SIZES = frozenset({"Mul", "Prod"})
_MOVES_SIZES = ops.SELECTIONS | ops.GATHERS | ops.RESHAPES | {"Cast", "ConcatV2", "Pack"}
_REPEATS_BATCH = frozenset({"ConcatV2", "Split", "Tile"})
"""Along the batch, they join or part whole batches."""
_BATCH_AXES: dict[str, tuple[Mapping[int, int], int]] = {
    **dict.fromkeys(("BlockLSTM", "BlockLSTMV2"), ({1: 1, 2: 0, 3: 0}, 1)),
    **dict.fromkeys(("BatchToSpaceND", "SpaceToBatchND", "Conv", "_FusedConv2D"), ({0: 0}, 0)),
    **dict.fromkeys(("FFT", "IFFT", "IRFFT", "RFFT"), ({0: 0}, 0)),
    "GRUBlockCell": ({0: 0, 1: 0}, 0),
    "LSTMBlockCell": ({0: 0, 1: 0, 2: 0}, 0),
}
"""Ops without `Axes`: where their inputs of rank 2 or more have the batch, and their results."""


def role_of(node: Node, inputs: Sequence[Traced], results: Sequence[Fact], index: int) -> Role:
    """That of one result, where some input has rows or the batch size, and all are proven."""
    fact = results[index]
    if node.op in ops.SHAPE_READERS:
        is_sized = isinstance(inputs[index].role, Rows) and node.op != "Rank"
        return _sizes(node, fact, must_have_batch=True) if is_sized else Shared.STATIC
    sized = [slot for slot, each in enumerate(inputs) if each.role is Shared.SIZES]
    rows = {slot: each.role for slot, each in enumerate(inputs) if isinstance(each.role, Rows)}
    if sized not in ([], [_SHAPE_OPERAND.get(node.op)]):
        return Unproven(node) if rows else _computed_sizes(node, inputs, sized, fact)
    dims = fact.shape.dims
    if dims is None or None in dims:
        return Unproven(node)
    if not rows:
        role = _repeated(node, inputs, dims)
    elif node.op == "Reshape":
        role = _reshaped(node, inputs, dims)
    elif node.op in _BATCH_AXES:
        role = _by_table(node, inputs, rows)
    else:
        role = _by_axes(node, inputs, results, rows, index)
    if isinstance(role, Rows):
        batch_axes = [axis for axis, size in enumerate(dims) if has_batch(size)]
        if batch_axes != [role.axis] or (dims[role.axis] or 0) % (BATCH * role.stride):
            return Unproven(node)
    return role


def _sizes(node: Node, fact: Fact, *, must_have_batch: bool) -> Role:
    if fact.elements is None or None in fact.elements:
        return Unproven(node)
    if any(map(has_batch, fact.elements)):
        return Shared.SIZES
    return Unproven(node) if must_have_batch else Shared.STATIC


def _computed_sizes(node: Node, inputs: Sequence[Traced], sized: list[int], fact: Fact) -> Role:
    """Only what keeps each element a constant or a multiple of the batch size is followed."""
    dtype = node.outputs[0].dtype
    if node.op == "Cast" and dtype and dtype.is_floating:
        return Unproven(node, mixes=fact.shape.size == 1)
    if node.op in ops.COMPARISONS:
        return Shared.COMPARISON
    if node.op in _MULTIPLIES_SIZES:  # A product that has lost the batch has overflowed.
        return _sizes(node, fact, must_have_batch=True)
    are_data = node.op in ("ConcatV2", "Pack") or sized == [int(node.op == "Split")]
    is_moved = node.op in _MOVES_SIZES and are_data
    return _sizes(node, fact, must_have_batch=False) if is_moved else Unproven(node)


def _repeated(node: Node, inputs: Sequence[Traced], dims: Sequence[int | None]) -> Role:
    """A tensor that is filled, tiled or broadcast to the batch size."""
    axis = next((axis for axis, size in enumerate(dims) if has_batch(size)), None)
    if axis is None or node.op not in ("BroadcastTo", "Fill", "Tile"):
        return Unproven(node)
    if node.op == "Tile":
        return Rows(axis, (dims[axis] or 0) // BATCH)
    return Rows(axis) if dims[axis] == BATCH else Unproven(node)


def _reshaped(node: Node, inputs: Sequence[Traced], dims: Sequence[int | None]) -> Role:
    """The distance between two rows in memory stays."""
    old = inputs[0]
    if isinstance(old.role, Rows) and not isinstance(inputs[1].role, Rows):
        distance = old.role.stride * (Shape(old.dims[old.role.axis + 1 :]).size or 0)
        for axis, size in enumerate(dims):
            inner = Shape(dims[axis + 1 :]).size
            if has_batch(size) and distance and inner and not distance % inner:
                return Rows(axis, distance // inner)
    return Unproven(node)


def _by_table(node: Node, inputs: Sequence[Traced], rows: Mapping[int, Rows]) -> Role:
    wanted, axis = _BATCH_AXES[node.op]
    stride = next(iter(rows.values())).stride
    fits = rows == {slot: Rows(own, stride) for slot, own in wanted.items()}
    is_batched = all(len(inputs[slot].dims) > 1 for slot in rows)
    return Rows(axis, stride) if fits and is_batched else Unproven(node)


def _by_axes(
    node: Node,
    inputs: Sequence[Traced],
    results: Sequence[Fact],
    rows: Mapping[int, Rows],
    index: int,
) -> Role:
    facts = dict(zip(node.inputs, (each.fact for each in inputs), strict=True))
    facts |= dict(zip(node.outputs, results, strict=True))
    shapes = SimpleNamespace(of=lambda v: facts[v].shape, elements=lambda v: facts[v].elements)
    sizes = SimpleNamespace(shapes=shapes, of=lambda v: shapes.of(v).dims, elements=shapes.elements)
    axes = axes_of(node, cast(Sizes, sizes))
    # Without a list of axes, a Squeeze also takes the batch of a request that has one row.
    if axes is None or (node.op == "Squeeze" and not node.attrs["squeeze_dims"]):
        return Unproven(node)
    found = {(axes.inputs[slot][own.axis], own.stride) for slot, own in rows.items()}
    label, stride = min(found, key=lambda pair: pair[1])
    if len(found) > 1:
        return Unproven(node, mixes=len({label for label, _ in found}) > 1)
    if label.kind != "parallel" and not (label.kind == "indexed" and node.op in _REPEATS_BATCH):
        return Unproven(node, mixes=True)
    labelled = {slot for slot, labels in enumerate(axes.inputs) if label in labels}
    if labelled != rows.keys() or label not in axes.outputs[index]:
        return Unproven(node)
    return Rows(axes.outputs[index].index(label), stride)


def through_list(node: Node, inputs: Sequence[Traced]) -> Traced:
    """The result of an op on a TensorList, whose items must all be alike."""
    match node.op, inputs:
        case "TensorListReserve", [_, count] if count.is_same_for_any_batch:
            return Traced(Shared.EMPTY_LIST, Fact(Shape(count.fact.elements or [None])))
        case "TensorListFromTensor" | "TensorListStack", [items, _] if _has_items(items):
            return items
        case "TensorListGetItem", [items, at, _] if _has_items(items) and at.is_same_for_any_batch:
            return Traced(_shifted(items.role, -1), Fact(Shape(items.dims[1:])))
        case "TensorListSetItem", [items, at, item] if at.is_same_for_any_batch and items.dims:
            shape = Shape([items.dims[0], *item.dims])
            written = Traced(_shifted(item.role, 1), Fact(shape))
            is_alike = items.role is Shared.EMPTY_LIST or items == written
            is_known = item.fact.shape.size is not None and _has_items(written)
            if is_alike and is_known and not node.attrs.get("resize_if_index_out_of_bounds"):
                return written
    return Traced(Unproven(node))


def _has_items(stacked: Traced) -> bool:
    if isinstance(stacked.role, Rows):
        return stacked.role.axis > 0 and None not in stacked.dims
    return stacked.is_same_for_any_batch and bool(stacked.dims)


def _shifted(role: Role, by: int) -> Role:
    return Rows(role.axis + by, role.stride) if isinstance(role, Rows) else role

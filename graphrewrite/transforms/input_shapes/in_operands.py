"""Old sizes in the operands that give an op a shape or an index."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

from graphrewrite import ops
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.transforms.input_shapes.changed_axes import (
    Axis,
    BakedInSize,
    ChangedAxes,
    has_mask,
    slice_entries,
    with_entry,
)

_WEIGHTS = ops.CONSTANTS | {"ReadVariableOp"}


def sizes_in_operands(node: Node, changed: ChangedAxes) -> Iterator[BakedInSize]:
    if node.op in _FINDERS:
        yield from _FINDERS[node.op](_Operands(node, changed))


class _Operands:
    def __init__(self, node: Node, changed: ChangedAxes) -> None:
        self.node, self.changed = node, changed

    def axes(self, slot: int = 0) -> list[Axis]:
        return self.changed.of(self.node.inputs[slot])

    def rank(self, slot: int = 0) -> int:
        return self.changed.old_shape(self.node.inputs[slot]).rank or 0

    def constants(self, slot: int) -> Sequence[int | None]:
        return self.changed.constants(self.node.inputs[slot])

    def constant(self, slot: int, position: int = 0) -> int:
        """An element of an operand, or 0 if it varies."""
        return next(iter(self.constants(slot)[position:]), None) or 0

    def scaled(
        self, slot: int, position: int, axes: Sequence[Axis], *, is_certain: bool = False
    ) -> BakedInSize:
        """An element that is proportional to the sizes of some axes."""
        number, old = self.constant(slot, position), math.prod(a.old_size for a in axes)
        common = math.gcd(number, old)

        def entry(b: Builder) -> Value:
            size = functools.reduce(b.Mul, [axis.size(b) for axis in axes])
            size = size if number == common else b.Mul(size, number // common)
            return size if old == common else b.FloorDiv(size, old // common)

        return BakedInSize(
            self.node, number, axes[0], self._setter(slot, position, entry), is_certain
        )

    def shifted(
        self, slot: int, position: int, axis: Axis, *, step: int = 1, is_certain: bool = False
    ) -> BakedInSize:
        """An element that grows by `step` for each that the axis grows."""
        number = self.constant(slot, position)

        def entry(b: Builder) -> Value:
            size = axis.size(b) if step == 1 else b.Mul(axis.size(b), step)
            return b.AddV2(size, number - step * axis.old_size)

        return BakedInSize(self.node, number, axis, self._setter(slot, position, entry), is_certain)

    def index(self, slot: int, position: int, axis: Axis) -> Iterator[BakedInSize]:
        """An index from the middle of an axis on may have been counted from its end."""
        number, size = self.constant(slot, position), axis.old_size
        if number == size or (number > 1 and size // 2 <= number < size):
            is_half = number == size // 2 and number < size - 1
            if is_half:
                setter = self._setter(slot, position, lambda b: b.FloorDiv(axis.size(b), 2))
                yield BakedInSize(self.node, number, axis, setter)
            else:
                yield self.shifted(slot, position, axis)

    def upstream_axis(self, size: int, position: int) -> Axis | None:
        """An axis of that old size that the node depends on, if possible at that position."""
        nodes = ancestors([self.node], lambda node: (value.node for value in node.inputs))
        axes = (a for node in nodes for value in node.inputs for a in self.changed.of(value))
        fitting = [axis for axis in axes if axis.old_size == size]
        return min(fitting, key=lambda axis: axis.position != position, default=None)

    def _setter(
        self, slot: int, position: int, entry: Callable[[Builder], Value]
    ) -> Callable[[Builder], None] | None:
        node, count, rank = self.node, len(self.constants(slot)), self.rank(slot)

        def follow(b: Builder) -> None:
            old = node.inputs[slot]
            if rank:
                node.set_input(slot, with_entry(b, old, count, position, entry(b)))
            else:
                node.set_input(slot, b.Cast(entry(b), DstT=old.dtype))

        return follow if rank <= 1 else None


def _reshape(op: _Operands) -> Iterator[BakedInSize]:
    """An axis belongs to the entries of the target whose strides overlap its own."""
    target, axes = op.constants(1), op.axes()
    old, new = (op.changed.old_shape(v).dims or () for v in (op.node.inputs[0], *op.node.outputs))
    if not old or not target or len(new) != len(target):
        return
    before, after = [size or 1 for size in old], [size or 1 for size in new]
    if unknown := [i for i, size in enumerate(new) if size is None]:
        rest = next((i for i in unknown if target[i] == -1), unknown[0])
        after[rest] = -(-math.prod(before) // math.prod(after))
    spans = [(math.prod(after[i + 1 :]), math.prod(after[i:])) for i in range(len(after))]
    restored = dict(_restored_axes(op, [start for start, _ in spans]))
    yield from restored.values()
    entries: dict[int, dict[Axis, bool]] = {}
    for axis in axes:
        low, high = math.prod(before[axis.position + 1 :]), math.prod(before[axis.position :])
        if axis.old_size > 1:
            met = [i for i, (start, end) in enumerate(spans) if start < high and end > low]
        else:  # It has no extent, and may belong to either neighbour, but not to the batch.
            touching = (i for i, (start, end) in enumerate(spans) if start <= low <= end)
            met = [i for i in touching if i or not axis.position or len(spans) == 1][:1]
        if met and all(op.constant(1, i) > 0 and i not in restored for i in met):
            start, end = spans[met[0]]
            is_whole = low % start == 0 and end % high == 0
            is_certain = is_whole and (axis.old_size > 1 or start == end)
            entries.setdefault(met[0], {})[axis] = is_certain
    for position, found in entries.items():
        yield op.scaled(1, position, list(found), is_certain=all(found.values()))


def _restored_axes(op: _Operands, strides: Sequence[int]) -> Iterator[tuple[int, BakedInSize]]:
    """Entries that take an axis back out of the batch, into which an earlier Reshape merged it."""
    dims, own = op.changed.old_shape(op.node.inputs[0]).dims or (), op.axes()
    fixed = itertools.takewhile(bool, reversed(op.changed.now.of(op.node.inputs[0]).dims or dims))
    varying_from = math.prod(size or 1 for size in fixed)
    if dims[0] is not None and not any(axis.position == 0 for axis in own):
        return
    for position, size in enumerate(op.constants(1)):
        is_taken_out = size and size > 1 and strides[position] >= varying_from
        if not size or not is_taken_out or any(axis.old_size == size for axis in own):
            continue
        if axis := op.upstream_axis(size, position):
            was_merged = any(node.op == "Reshape" for node in axis.tensor.consumers)
            is_certain = was_merged and axis.position == position
            yield position, op.scaled(1, position, [axis], is_certain=is_certain)
        elif size in op.changed.input_sizes and op.node.graph.name:  # It may be in a caller.
            yield (
                position,
                BakedInSize(op.node, size, Axis(op.node.inputs[0], position, size), None),
            )


def _strided_slice(op: _Operands) -> Iterator[BakedInSize]:
    positions = slice_entries(op.node, len(op.constants(3)), op.rank())
    for axis in op.axes():
        if (i := positions.get(axis.position)) is None:
            continue
        if has_mask(op.node, "shrink_axis", i):
            # The kernel takes no notice of the end of a single index.
            yield from _single_index(op, 1, i, axis)
            continue
        for slot, mask in ((1, "begin"), (2, "end")):
            if not has_mask(op.node, mask, i):
                yield from op.index(slot, i, axis)


def _single_index(op: _Operands, slot: int, position: int, axis: Axis) -> Iterator[BakedInSize]:
    found = list(op.index(slot, position, axis))
    if op.constant(slot, position) == axis.old_size - 1 > 0:
        found = [op.shifted(slot, position, axis)]
    # An unrolled loop reads each element with a node of its own.
    is_unrolled = sum(node.op == op.node.op for node in axis.tensor.consumers) >= axis.old_size > 2
    yield from (size._replace(follow=None) if is_unrolled else size for size in found)


def _slice(op: _Operands) -> Iterator[BakedInSize]:
    for axis in op.axes():
        begin = list(op.index(1, axis.position, axis))
        yield from begin or op.index(2, axis.position, axis)


def _gather(op: _Operands) -> Iterator[BakedInSize]:
    along = op.constant(2) if op.node.op == "GatherV2" else 0
    indices = op.node.inputs[1]
    for axis in (axis for axis in op.axes() if axis.position == along % op.rank()):
        if len(op.constants(1)) == 1:
            yield from _single_index(op, 1, 0, axis)
        elif (last := axis.old_size - 1) in (
            indices.constant.numpy() if indices.constant else op.constants(1)
        ):
            yield BakedInSize(op.node, last, axis, None)


def _top_k(op: _Operands) -> Iterator[BakedInSize]:
    for axis in op.axes():
        if axis.position == op.rank() - 1 and op.constant(1) == axis.old_size:
            yield op.shifted(1, 0, axis)


def _resize(op: _Operands) -> Iterator[BakedInSize]:
    """The target may be a multiple or a part of the image's size, or that of an earlier image."""
    own = {axis.position: axis for axis in op.axes()}
    for position in (i for i in (0, 1) if op.constant(1, i)):
        size, axis = op.constant(1, position), own.get(position + 1)
        if not axis or (size % axis.old_size and axis.old_size % size):
            axis = op.upstream_axis(size, position + 1)
        if axis:
            target = op.node.inputs[1].node  # Keras 2 writes the old size times the factor.
            factors = op.changed.constants(target.inputs[0]) if target.op == "Mul" else ()
            is_certain = axis in own.values() and axis.old_size in factors[position:][:1]
            yield op.scaled(1, position, [axis], is_certain=is_certain)


def _repeat(op: _Operands) -> Iterator[BakedInSize]:
    """Tile and BroadcastTo, which can bring back an axis that was reduced."""
    sizes = op.constants(1)
    is_broadcast = op.node.op == "BroadcastTo"
    own = {a.position + len(sizes) - op.rank(): a for a in op.axes() if is_broadcast}
    for position, size in enumerate(sizes):
        if position in own and size == own[position].old_size:
            yield op.scaled(1, position, [own[position]], is_certain=True)
        elif size and size in op.changed.input_sizes - {1, 2}:  # Those are common as counts.
            axis = op.upstream_axis(size, position)
            yield from [op.scaled(1, position, [axis])] if axis else []


def _transposed_convolution(op: _Operands) -> Iterator[BakedInSize]:
    strides = op.node.attrs["strides"]
    channels = 1 if op.node.is_channels_first else len(strides) - 1
    positions = list(range(len(strides)))
    if len(op.constants(0)) < len(strides):  # Those are the height and width alone.
        positions = [i for i in positions if i not in (0, channels)]
    for axis in op.axes(2):
        if axis.position != channels and axis.position in positions:
            position = positions.index(axis.position)
            if op.constant(0, position):
                yield op.shifted(0, position, axis, step=strides[axis.position], is_certain=True)


def _dilated_convolution(op: _Operands) -> Iterator[BakedInSize]:
    """SpaceToBatchND pads to a multiple of the rate, and BatchToSpaceND crops as much again."""
    between = ancestors([op.node], lambda n: () if n.op == "BatchToSpaceND" else n.consumers)
    ends = [node for node in between if node.op == "BatchToSpaceND"]
    count = len(op.constants(2))
    for axis in op.axes() if len(ends) == 1 else ():
        entry, crops = 2 * axis.position - 1, op.changed.constants(ends[0].inputs[2])
        if not 0 < entry < count == len(crops) or None in (crops[entry], op.constants(2)[entry]):
            continue
        rate, extra = op.constant(1, axis.position - 1), crops[entry] or 0

        def follow(
            b: Builder, axis: Axis = axis, entry: int = entry, rate: int = rate, extra: int = extra
        ) -> None:
            new = b.FloorMod(b.Sub(axis.old_size + extra, axis.size(b)), rate)
            change = b.Reshape(b.OneHot(entry, count, b.Sub(new, extra), 0), [-1, 2])
            for node in (op.node, ends[0]):
                old = node.inputs[2]
                node.set_input(2, b.AddV2(old, b.Cast(change, DstT=old.dtype)))

        if rate > 1:
            yield BakedInSize(op.node, op.constant(2, entry), axis, follow, is_certain=True)


def _pool(op: _Operands) -> Iterator[BakedInSize]:
    """A window as large as the image may stand for global pooling."""
    result = op.changed.old_shape(op.node.outputs[0]).dims
    for axis in op.axes() if result else ():
        window = op.node.attrs["ksize"][axis.position]
        if result and window == axis.old_size > 2 and result[axis.position] == 1:
            yield BakedInSize(op.node, window, axis, None)


def _split(op: _Operands) -> Iterator[BakedInSize]:
    for axis in op.axes(1):
        count = op.node.attrs["num_split"]
        if axis.position == op.constant(0) % op.rank(1) and count == axis.old_size > 2:
            yield BakedInSize(op.node, count, axis, None)


def _folded_shape(op: _Operands) -> Iterator[BakedInSize]:
    """`tf.shape` of a tensor whose sizes are all known is a constant with the name of the op."""
    node, changed = op.node, op.changed
    if not re.fullmatch(r"(.*/)?Shape(_\d+)?", node.name) or node.control_inputs:
        return
    shape = Shape(changed.constants(node.outputs[0]))
    later = ancestors([node], lambda node: node.users)
    values = dict.fromkeys(v for n in node.graph for v in n.inputs if v.node not in later)
    alike = [v for v in values if changed.old_shape(v) == shape and v.node.op not in _WEIGHTS]
    if axes := next(filter(None, map(changed.of, alike)), None):
        attrs = {"out_type": node.outputs[0].dtype}
        yield BakedInSize(
            node,
            axes[0].old_size,
            axes[0],
            lambda b: node.become("Shape", [axes[0].tensor], attrs=attrs),
            is_certain=len({changed.now.of(value) for value in alike}) == 1,
        )


def _list_from_tensor(op: _Operands) -> Iterator[BakedInSize]:
    """A loop that was built for elements of one shape has that in its state too."""
    for axis in op.axes():
        if axis.position and op.constant(1, axis.position - 1) == axis.old_size:
            yield BakedInSize(op.node, axis.old_size, axis, None)


def _xla_module(op: _Operands) -> Iterator[BakedInSize]:
    returned = {size for shape in op.node.attrs["Sout"] for size in shape.dims or (None,)}
    for slot in range(len(op.node.inputs)) if None not in returned else ():
        yield from (BakedInSize(op.node, axis.old_size, axis, None) for axis in op.axes(slot))


_FINDERS: dict[str, Callable[[_Operands], Iterator[BakedInSize]]] = {
    **dict.fromkeys(ops.GATHERS, _gather),
    **dict.fromkeys(("BroadcastTo", "Tile"), _repeat),
    **dict.fromkeys(ops.POOLS - {"MaxPoolV2"}, _pool),
    **dict.fromkeys(ops.RESIZES, _resize),
    **dict.fromkeys(ops.TRANSPOSED_CONVOLUTIONS, _transposed_convolution),
    "Const": _folded_shape,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToBatchND": _dilated_convolution,
    "Split": _split,
    "StridedSlice": _strided_slice,
    "TensorListFromTensor": _list_from_tensor,
    "TopKV2": _top_k,
    "XlaCallModule": _xla_module,
}

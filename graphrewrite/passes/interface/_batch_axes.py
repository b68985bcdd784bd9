"""Follows the batch through a graph, to prove that no op mixes its rows.

A value is *batched* on an axis if, with more rows, it would be what each row gives on its own,
joined along that axis. A row may fill several entries of the axis, as after a Reshape of [1, 8, 3]
to [8, 3]. Any other value is the same for all rows, and stays what it was. That includes the result
of Shape, which goes on telling the old sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graphrewrite import Builder, Context, Declined, Node, Shape, Value, ops
from graphrewrite.analysis.effects import Effects, may_write
from graphrewrite.transforms.input_shapes.changed_axes import slice_entries, with_entry

Edit: TypeAlias = Callable[[Builder], None]

_MAY_MIX = "it may mix the rows of a batch"


class Batched(NamedTuple):
    """Where a value has its rows, and an input of the model that has as many."""

    axis: int
    source: Value

    def size(self, b: Builder) -> Value:
        """The number of rows, as the model runs."""
        return b.GatherV2(b.Shape(self.source), 0, 0)


class BatchAxes:
    """What becomes of the batch in some nodes, and the edits that let them take any batch size."""

    def __init__(
        self, nodes: Iterable[Node], inputs: Sequence[Value], old_size: int, ctx: Context
    ) -> None:
        """`nodes` come with their producers first. Nothing is edited until `apply`."""
        self.batched = {value: Batched(0, value) for value in inputs}
        self.mixed_by: dict[Node, Node] = {}
        """For each node that is not proven, the first that it depends on."""
        self._edits: list[tuple[Node, Edit]] = []
        effects = Effects.of(ctx.model)
        for node in nodes:
            if any(value in self.batched for value in node.outputs):
                continue
            if causes := [self.mixed_by[each] for each in node.producers if each in self.mixed_by]:
                self.mixed_by[node] = causes[0]
            elif any(value in self.batched for value in node.inputs):
                try:
                    self._visit(_Step(node, self.batched, old_size, ctx))
                except Declined:
                    self.mixed_by[node] = node
            elif may_write(node, effects) and node.op not in ops.DEBUG_OPS:
                self.mixed_by[node] = node  # Rows would share, for one, their random numbers.

    def apply(self) -> None:
        """Rewrites the old batch size wherever a node that is still there holds it."""
        for node, edit in self._edits:
            if not node.is_removed:
                edit(Builder(node))

    def _visit(self, step: _Step) -> None:
        node = step.node
        if node.op in ops.PASS_THROUGH or node.op == "IdentityN":
            pairs = zip(node.outputs, node.inputs, strict=True)
            self.batched |= {new: self.batched[old] for new, old in pairs if old in self.batched}
            return
        axis = _RULES.get(node.op, _Step.follow)(step)
        if axis is not None:
            is_norm = node.op in ops.FUSED_BATCH_NORMS  # The rest is statistics.
            outputs = node.outputs[: 1 if is_norm else None]
            self.batched |= dict.fromkeys(outputs, Batched(axis, step.first.source))
        self._edits += [(node, edit) for edit in step.edits]


class _Step:
    """One node with a batched input. A rule returns the batched axis of its outputs."""

    def __init__(
        self, node: Node, batched: dict[Value, Batched], old_size: int, ctx: Context
    ) -> None:
        self.node, self.old_size, self._ctx = node, old_size, ctx
        self.axes = {i: batched[v].axis for i, v in enumerate(node.inputs) if v in batched}
        self.first = batched[node.inputs[min(self.axes)]]
        self.edits: list[Edit] = []

    def require(self, condition: object) -> None:
        self._ctx.require(bool(condition), _MAY_MIX)

    def dims(self, index: int | None = None) -> tuple[int | None, ...]:
        """The old shape of an input, or else of the first output."""
        value = self.node.outputs[0] if index is None else self.node.inputs[index]
        return self._ctx.require(self._ctx.shape(value, trust_batch_size=True).dims, _MAY_MIX)

    def size(self, index: int | None, axis: int) -> int:
        return self._ctx.require(self.dims(index)[axis] or None, _MAY_MIX)

    def sole_axis(self) -> int:
        """The axis of the first input, which must be the only batched one."""
        self.require(list(self.axes) == [0])
        return self.axes[0]

    def follow(self) -> int:
        """The axis that is parallel to the batch. Other inputs that have it are repeated."""
        axes = self._ctx.require(self._ctx.axes(self.node, trust_batch_size=True), _MAY_MIX)
        places = {(axes.forward(i, axis), self.dims(i)[axis]) for i, axis in self.axes.items()}
        self.require(len(places) == 1)
        found, size = places.pop()
        result = self._ctx.require(found, _MAY_MIX)
        broadcasts = axes.broadcasts and self.node.op != "Einsum"  # Its letters do not.
        for index, axis in axes.backward(result).items():
            own = self.dims(index)[axis]
            if index not in self.axes and not (broadcasts and own == 1):
                self.require(own == size)
                self._repeat(index, axis)
        return result

    def set_entry(self, index: int, position: int, entry: Callable[[Builder], Value | int]) -> None:
        """Changes one size in an input that lists sizes."""
        count = self.size(index, 0)

        def edit(b: Builder) -> None:
            self.node.set_input(
                index, with_entry(b, self.node.inputs[index], count, position, entry(b))
            )

        self.edits.append(edit)

    def set_attr(self, name: str, value: object) -> None:
        self.edits.append(lambda b: self.node.attrs.update({name: value}))

    def new_size(self, axis: int) -> Callable[[Builder], Value]:
        """What the size of the result's batched axis becomes."""
        each = self.size(None, axis) // self.old_size
        return lambda b: self.first.size(b) if each == 1 else b.Mul(self.first.size(b), each)

    def _repeat(self, index: int, axis: int) -> None:
        dims = self.dims(index)
        each = self.size(index, axis) // self.old_size
        self.require(self.old_size == 1 or self._is_repeated(self.node.inputs[index], axis))

        def edit(b: Builder) -> None:
            value = self.node.inputs[index]
            row = value if self.old_size == 1 else b.GatherV2(value, list(range(each)), axis)
            counts = [self.first.size(b) if i == axis else 1 for i in range(len(dims))]
            self.node.set_input(index, b.Tile(row, counts))

        self.edits.append(edit)

    def _is_repeated(self, value: Value, axis: int) -> bool:
        """Whether every row of the old batch has the same part of a value."""
        if value.constant:
            first, *others = np.split(value.constant.numpy(), self.old_size, axis)
            return all(np.array_equal(first, other) for other in others)
        match value.source.node:
            case Node("Tile", [tiled, _]) if dims := self._ctx.shape(
                tiled, trust_batch_size=True
            ).dims:
                return dims[axis] == 1
        return value.source.node.op == "Fill"


def _per_image(step: _Step) -> int:
    """Groups, statistics and a transposed convolution's sizes would tie down any other axis."""
    step.require(step.follow() == 0)
    # Two sizes are the height and width alone.
    if step.node.op in ops.TRANSPOSED_CONVOLUTIONS and step.dims(0) != (2,):
        step.set_entry(0, 0, step.new_size(0))
    return 0


def _reshape(step: _Step) -> int:
    """The rows go to the first axis that has as many elements before it as the old one."""
    node, new = step.node, step.dims()
    before = Shape(step.dims(0)[: step.sole_axis()]).size
    fitting = (axis for axis in range(len(new)) if Shape(new[:axis]).size == (before or -1))
    candidates = [axis for axis in fitting if (new[axis] or 1) % step.old_size == 0]
    step.require(candidates)
    axis = candidates[0]
    others = [*new[:axis], *new[axis + 1 :]]
    if all(others):
        target = [-1 if i == axis else size for i, size in enumerate(new)]
        step.edits.append(lambda b: node.become("Reshape", [node.inputs[0], b.constant(target)]))
    else:
        step.require(node.op == "Reshape")
        step.set_entry(1, axis, step.new_size(axis))
    return axis


def _squeeze(step: _Step) -> int:
    axis, dims = step.sole_axis(), step.dims(0)
    squeezed = {each % len(dims) for each in step.node.attrs["squeeze_dims"]}
    return step.follow() if squeezed and axis not in squeezed else _reshape(step)


def _broadcast_to(step: _Step) -> int:
    axis = step.follow()
    step.set_entry(1, axis, step.new_size(axis))
    return axis


def _slice(step: _Step) -> int:
    axis = step.follow()
    step.set_entry(2, axis, lambda b: -1)
    return axis


def _strided_slice(step: _Step) -> int:
    entries = slice_entries(step.node, step.size(1, 0), len(step.dims(0)))
    if (entry := entries.get(step.sole_axis())) is not None:
        step.set_attr("end_mask", step.node.attrs["end_mask"] | 1 << entry)
    return step.follow()


def _split_by_sizes(step: _Step) -> int:
    if len(step.node.outputs) == 1:  # The size of its one part may be that of the old batch.
        step.set_entry(1, 0, lambda b: -1)
    return step.follow()


def _ensure_shape(step: _Step) -> int:
    axis = step.sole_axis()
    freed = Shape(None if i == axis else size for i, size in enumerate(step.dims()))
    step.set_attr("shape", freed)
    return axis


def _shape(step: _Step) -> None:
    node, axis, dims = step.node, step.sole_axis(), step.dims(0)
    step.require(dims[axis] and (node.op == "Shape" or None not in dims))

    def edit(b: Builder) -> None:
        output = node.outputs[0]
        if None in dims:
            output.redirect(with_entry(b, output, len(dims), axis, dims[axis] or 0))
        else:
            old = dims if node.op == "Shape" else Shape(dims).size
            output.redirect(b.constant(old, output.dtype))

    step.edits.append(edit)


_RULES: dict[str, Callable[[_Step], int | None]] = {
    **dict.fromkeys(ops.CONVOLUTIONS | ops.FUSED_BATCH_NORMS, _per_image),
    **dict.fromkeys(("Shape", "Size"), _shape),
    "BroadcastTo": _broadcast_to,
    "EnsureShape": _ensure_shape,
    "Rank": lambda step: None,
    "Reshape": _reshape,
    "Slice": _slice,
    "SplitV": _split_by_sizes,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
}
"""The ops that may hold the old batch size. Any other only needs `_Step.follow`."""

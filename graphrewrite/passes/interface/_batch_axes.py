"""Follows the batch through a graph, to prove that no op mixes its rows.

A value is *batched* on an axis if, with more rows, it would be what each row gives on its own,
joined along that axis. A row may fill several entries of the axis, as after a Reshape of [1, 8, 3]
to [8, 3]. Any other value is the same for all rows, and stays what it was. That includes the result
of Shape, which goes on telling the old sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from graphrewrite import Builder, Context, Node, Shape, Value, ops
from graphrewrite.analysis.effects import Effects, may_write
from graphrewrite.transforms.input_shapes.changed_axes import with_entry

_PER_IMAGE = frozenset(
    """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
    ExtractImagePatches LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor SpaceToDepth""".split()  # noqa: SIM905
)
_REDUCTIONS = ("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum")

Dims: TypeAlias = tuple[int | None, ...]
Edit: TypeAlias = Callable[[Builder], None]


class Batched(NamedTuple):
    """Where a value has its rows, and an input of the model that has as many."""

    axis: int
    source: Value

    def size(self, b: Builder) -> Value:
        """The number of rows, as the model runs."""
        return b.GatherV2(b.Shape(self.source), 0, 0)


class _MayMix(Exception):
    pass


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
            culprits = [self.mixed_by[each] for each in node.producers if each in self.mixed_by]
            try:
                if culprits:
                    self.mixed_by[node] = culprits[0]
                elif any(value in self.batched for value in node.inputs):
                    self._visit(_Step(node, self.batched, old_size, ctx))
                elif may_write(node, effects) and node.op not in ops.DEBUG_OPS:
                    raise _MayMix  # Rows would share, for one, their random numbers.
            except _MayMix:
                self.mixed_by[node] = node

    def apply(self) -> None:
        """Rewrites the old batch size wherever a node that is still there holds it."""
        for node, edit in self._edits:
            if not node.is_removed:
                edit(Builder(node))

    def _visit(self, step: _Step) -> None:
        node = step.node
        if node.op == "IdentityN":
            pairs = zip(node.outputs, node.inputs, strict=True)
            self.batched |= {new: self.batched[old] for new, old in pairs if old in self.batched}
            return
        axis = _RULES.get(node.op, _Step.refuse)(step)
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

    def refuse(self) -> NoReturn:
        raise _MayMix

    def require(self, condition: object) -> None:
        if not condition:
            self.refuse()

    def dims(self, index: int | None = None) -> Dims:
        """The old shape of an input, or else of the first output."""
        value = self.node.outputs[0] if index is None else self.node.inputs[index]
        dims = self._ctx.shape(value, trust_batch_size=True).dims
        return self.refuse() if dims is None else dims

    def elements(self, index: int) -> Dims:
        elements = self._ctx.elements(self.node.inputs[index], trust_batch_size=True)
        return self.refuse() if elements is None else elements

    def named_axes(self, index: int, rank: int) -> list[int]:
        """The axes that an input lists, counted from the front."""
        return [self.refuse() if axis is None else axis % rank for axis in self.elements(index)]

    def sole_axis(self, index: int = 0) -> int:
        """The axis of an input, which must be the only batched one."""
        self.require(list(self.axes) == [index])
        return self.axes[index]

    def common_axis(self, indices: Sequence[int], *, broadcasts: bool = False) -> int:
        """The axis on which some inputs meet. Those that are not batched are repeated along it."""
        dims = {index: self.dims(index) for index in indices}
        self.require(self.axes.keys() <= dims.keys())
        places = {(axis - len(dims[i]), dims[i][axis]) for i, axis in self.axes.items()}
        self.require(len(places) == 1)
        from_end, size = places.pop()
        for index in [index for index in indices if index not in self.axes and dims[index]]:
            own = dims[index][from_end] if -from_end <= len(dims[index]) else 1
            if not (broadcasts and own == 1):
                self.require(own == size)
                self._repeat(index, len(dims[index]) + from_end)
        return max(map(len, dims.values())) + from_end

    def set_entry(self, index: int, position: int, entry: Callable[[Builder], Value | int]) -> None:
        """Changes one size in an input that lists sizes."""
        count = self.dims(index)[0] or self.refuse()

        def edit(b: Builder) -> None:
            self.node.set_input(
                index, with_entry(b, self.node.inputs[index], count, position, entry(b))
            )

        self.edits.append(edit)

    def set_attr(self, name: str, value: object) -> None:
        self.edits.append(lambda b: self.node.attrs.update({name: value}))

    def new_size(self, old: int | None) -> Callable[[Builder], Value]:
        """What the size of a batched axis becomes."""
        each = (old or self.refuse()) // self.old_size
        return lambda b: self.first.size(b) if each == 1 else b.Mul(self.first.size(b), each)

    def _repeat(self, index: int, axis: int) -> None:
        dims = self.dims(index)
        each = (dims[axis] or self.refuse()) // self.old_size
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


def _elementwise(step: _Step) -> int:
    broadcasts = step.node.op not in ("AddN", "ClipByValue")
    return step.common_axis(range(len(step.node.inputs)), broadcasts=broadcasts)


def _per_image(step: _Step) -> int:
    step.require(step.sole_axis() == 0 and not step.node.attrs.get("is_training"))
    for name in ("ksize", "strides"):
        step.require(step.node.attrs.get(name, [1])[0] == 1)
    return 0


def _transposed_convolution(step: _Step) -> int:
    step.require(step.sole_axis(2) == 0)
    if step.dims(0) != (2,):  # Those are the height and width alone.
        step.set_entry(0, 0, step.new_size(step.dims(2)[0]))
    return 0


def _bias_add(step: _Step) -> int:
    channels = 1 if step.node.attrs.get("data_format") == "NCHW" else len(step.dims(0)) - 1
    step.require(step.sole_axis() != channels)
    return step.sole_axis()


def _along_last_axis(step: _Step) -> int:
    step.require(step.sole_axis() < len(step.dims(0)) - 1)
    return step.sole_axis()


def _along_named_axes(step: _Step, data: int = 0, axes: int = 1) -> int:
    axis = step.sole_axis(data)
    step.require(axis not in step.named_axes(axes, len(step.dims(data))))
    return axis


def _reduction(step: _Step) -> int:
    axis, reduced = _along_named_axes(step), set(step.named_axes(1, len(step.dims(0))))
    return axis if step.node.attrs.get("keep_dims") else axis - sum(a < axis for a in reduced)


def _matmul(step: _Step) -> int:
    attrs = step.node.attrs
    flips = [attrs.get(f"transpose_{a}") or attrs.get(f"adj_{x}") for a, x in ("ax", "by")]
    stacks = [list(range(2 - len(step.dims(index)), 0)) for index in (0, 1, None)]
    left, right = ["row", "inner"], ["inner", "column"]
    return _contraction(
        step,
        [
            [*stacks[0], *(left[::-1] if flips[0] else left)],
            [*stacks[1], *(right[::-1] if flips[1] else right)],
        ],
        [*stacks[2], "row", "column"],
    )


def _einsum(step: _Step) -> int:
    def labels(term: str, index: int | None) -> list[object]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - len(step.dims(index)), 0), *after]

    operands, result = step.node.attrs["equation"].split("->")
    terms = [labels(term, index) for index, term in enumerate(operands.split(","))]
    return _contraction(step, terms, labels(result, None))


def _contraction(step: _Step, terms: Sequence[Sequence[object]], result: Sequence[object]) -> int:
    """Each axis has a label. That of the batch must reach the result, with the batch alone."""
    places = {(terms[i][axis], step.dims(i)[axis]) for i, axis in step.axes.items()}
    label, _ = places.pop()
    step.require(not places and label in result)
    for index, term in enumerate(terms):
        sizes = [size for own, size in zip(term, step.dims(index), strict=True) if own == label]
        # A number labels an axis that broadcasts.
        is_broadcast = isinstance(label, int) and sizes == [1] and step.node.op != "BatchMatMul"
        step.require(len(sizes) == (index in step.axes) or is_broadcast)
    return result.index(label)


def _reshape(step: _Step) -> int:
    """The rows go to the first axis that has as many elements before it as the old one."""
    node, new = step.node, step.dims()
    before = Shape(step.dims(0)[: step.sole_axis()]).size
    fitting = (axis for axis in range(len(new)) if Shape(new[:axis]).size == (before or -1))
    axis = next((a for a in fitting if (new[a] or 1) % step.old_size == 0), None)
    if axis is None:
        step.refuse()
    others = [*new[:axis], *new[axis + 1 :]]
    if all(others):
        target = [-1 if i == axis else size for i, size in enumerate(new)]
        step.edits.append(lambda b: node.become("Reshape", [node.inputs[0], b.constant(target)]))
    else:
        step.require(node.op == "Reshape")
        step.set_entry(1, axis, step.new_size(new[axis]))
    return axis


def _squeeze(step: _Step) -> int:
    axis, dims = step.sole_axis(), step.dims(0)
    squeezed = {each % len(dims) for each in step.node.attrs["squeeze_dims"]}
    if not squeezed or axis in squeezed:
        return _reshape(step)
    return axis - sum(each < axis for each in squeezed)


def _expand_dims(step: _Step) -> int:
    return step.sole_axis() + (step.named_axes(1, len(step.dims()))[0] <= step.sole_axis())


def _transpose(step: _Step) -> int:
    return step.named_axes(1, len(step.dims())).index(step.sole_axis())


def _concat(step: _Step) -> int:
    count = len(step.node.inputs) - 1
    axis = step.common_axis(range(count))
    step.require(axis not in step.named_axes(count, len(step.dims())))
    return axis


def _pack(step: _Step) -> int:
    axis = step.common_axis(range(len(step.node.inputs)))
    return axis + (step.node.attrs["axis"] % len(step.dims()) <= axis)


def _unpack(step: _Step) -> int:
    axis, removed = step.sole_axis(), step.node.attrs["axis"] % len(step.dims(0))
    step.require(axis != removed)
    return axis - (removed < axis)


def _pad(step: _Step) -> int:
    axis = step.sole_axis()
    step.require(step.elements(1)[2 * axis : 2 * axis + 2] == (0, 0))
    return axis


def _tile(step: _Step) -> int:
    step.require(step.elements(1)[step.sole_axis()] == 1)
    return step.sole_axis()


def _broadcast_to(step: _Step) -> int:
    old, new = step.dims(0), step.dims()
    axis = step.sole_axis() + len(new) - len(old)
    step.require(new[axis] == old[step.sole_axis()])
    step.set_entry(1, axis, step.new_size(new[axis]))
    return axis


def _slice(step: _Step) -> int:
    axis = step.sole_axis()
    is_whole = step.elements(2)[axis] in (-1, step.dims(0)[axis] or -1)
    step.require(is_whole and step.elements(1)[axis] == 0)
    step.set_entry(2, axis, lambda b: -1)
    return axis


def _strided_slice(step: _Step) -> int:
    node, axis, dims = step.node, step.sole_axis(), step.dims(0)
    count = step.dims(1)[0] or step.refuse()

    def has(mask: str, position: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"] >> position & 1)

    indexing = [i for i in range(count) if not has("new_axis", i) and not has("ellipsis", i)]
    read = written = 0  # The axes of the input and of the result that are accounted for.
    for i in range(count):
        if has("ellipsis", i):
            skipped = len(dims) - len(indexing)
            if axis < read + skipped:
                break
            read, written = read + skipped, written + skipped
        elif has("new_axis", i):
            written += 1
        elif read < axis:
            read, written = read + 1, written + (not has("shrink_axis", i))
        else:
            step.require(not has("shrink_axis", i) and step.elements(3)[i] == 1)
            step.require(has("begin", i) or step.elements(1)[i] == 0)
            step.require(has("end", i) or (step.elements(2)[i] or 0) >= (dims[axis] or math.inf))
            step.set_attr("end_mask", node.attrs["end_mask"] | 1 << i)
            break
    return written + axis - read


def _gather(step: _Step) -> int:
    node = step.node
    step.require(not node.attrs.get("batch_dims"))
    along = step.named_axes(2, len(step.dims(0)))[0] if node.op == "GatherV2" else 0
    if 1 in step.axes:
        return along + step.sole_axis(1)
    axis = step.sole_axis()
    step.require(axis != along)
    return axis if axis < along else axis + len(step.dims(1)) - 1


def _one_hot(step: _Step) -> int:
    return step.sole_axis() + (step.node.attrs["axis"] % len(step.dims()) <= step.sole_axis())


def _table_lookup(step: _Step) -> int:
    step.require(step.dims(2) == ())
    return step.sole_axis(1)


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
    **dict.fromkeys(ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys(ops.PASS_THROUGH, _Step.sole_axis),
    **dict.fromkeys(_PER_IMAGE | ops.FUSED_BATCH_NORMS, _per_image),
    **dict.fromkeys(ops.TRANSPOSED_CONVOLUTIONS, _transposed_convolution),
    **dict.fromkeys(ops.BIAS_ADDS, _bias_add),
    **dict.fromkeys(ops.MATMULS, _matmul),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopKV2"), _along_last_axis),
    **dict.fromkeys(("Cumprod", "Cumsum", "ReverseV2"), _along_named_axes),
    **dict.fromkeys(("MirrorPad", "Pad", "PadV2"), _pad),
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("Shape", "Size"), _shape),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand_dims,
    "LookupTableFindV2": _table_lookup,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Rank": lambda step: None,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": lambda step: _along_named_axes(step, data=1, axes=0),
    "SplitV": lambda step: _along_named_axes(step, axes=2),
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
}

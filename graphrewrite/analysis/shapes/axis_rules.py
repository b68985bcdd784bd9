"""The `Axes` of each op."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeVar

from graphrewrite import ops
from graphrewrite.analysis.shapes.axes import Axes, Kind, Label
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.analysis.shapes.selections import (
    UNKNOWN_RANGE,
    WHOLE,
    data_input,
    partial_selection,
)
from graphrewrite.ir.core.dims import Size, product
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

_T = TypeVar("_T")
Labels: TypeAlias = list[Label]
# The labels of the inputs that hold data, by slot, and those that all outputs have.
Labelling: TypeAlias = tuple[Mapping[int, Labels], Labels]


class Sizes(Protocol):
    shapes: Shapes

    def of(self, value: Value) -> tuple[Size, ...] | None: ...
    def elements(self, value: Value) -> tuple[Size, ...] | None: ...


class _Unknown(Exception):
    pass


class _Op:
    """A node whose inputs and outputs have known ranks."""

    def __init__(self, node: Node, sizes: Sizes) -> None:
        self.node, self.attrs, self.sizes = node, node.attrs, sizes
        self.dims = [_known(sizes.shapes.of(value).dims) for value in node.inputs]
        self.results = [sizes.shapes.of(value).dims for value in node.outputs]
        self.result = _known(self.results[0])
        self.ranks, self.rank = list(map(len, self.dims)), len(self.result)

    def elements(self, slot: int) -> tuple[int | None, ...]:
        count = product(size or 0 for size in self.dims[slot])
        assert isinstance(count, int)
        return self.sizes.shapes.elements(self.node.inputs[slot]) or (None,) * count

    def axes(self, slot: int, rank: int) -> list[int]:
        """The axes that an input lists, counted from the front."""
        listed = _known(self.sizes.shapes.elements(self.node.inputs[slot]))
        return [_known(axis) % max(rank, 1) for axis in listed]

    @property
    def channels(self) -> int:
        return 1 if self.node.is_channels_first and self.rank > 2 else self.rank - 1

    def aligned(self, slot: int, labels: Labels, end: int | None = None) -> Labels:
        """The last of `labels`, which are the result's first, for the axes of an input to `end`."""
        dims = self.dims[slot][:end]
        return [
            Label("indexed", (slot, axis))
            if dims[axis] == 1 != self.result[: len(labels)][axis]
            else labels[axis]
            for axis in range(-len(dims), 0)
        ]


def axes_of(node: Node, sizes: Sizes) -> Axes | None:
    if node.op not in _RULES or node.can_be_fed or not node.is_well_formed:
        return None
    try:
        op = _Op(node, sizes)
        data, result = _RULES[node.op](op)
    except (_Unknown, IndexError):  # The latter is for a node that TensorFlow would reject.
        return None
    inputs = [data.get(i, _own("reduced", rank, i)) for i, rank in enumerate(op.ranks)]
    outputs = [result] * len(node.outputs)
    if node.op in ops.FUSED_BATCH_NORMS:  # The others are statistics.
        outputs[1:] = [_own("indexed", len(dims or ()), -1) for dims in op.results[1:]]
    if list(map(len, inputs)) != op.ranks or len(result) != op.rank:
        return None
    broadcasts = node.op in _MAY_BROADCAST
    return Axes(tuple(map(tuple, inputs)), tuple(map(tuple, outputs)), broadcasts)


def _known(found: _T | None) -> _T:
    if found is None:
        raise _Unknown
    return found


def _labels(rank: int, kind: Kind = "parallel", along: Container[int] = ()) -> Labels:
    """Parallel labels, but for those of `kind` along some axes."""
    return [Label(kind if axis in along else "parallel", axis) for axis in range(rank)]


def _own(kind: Kind, rank: int, owner: Hashable) -> Labels:
    return [Label(kind, (owner, axis)) for axis in range(rank)]


def _without(labels: Labels, axes: Container[int]) -> Labels:
    return [label for axis, label in enumerate(labels) if axis not in axes]


def _along(op: _Op, kind: Kind, axes: Container[int], slots: Sequence[int] = (0,)) -> Labelling:
    labels = _labels(op.rank, kind, axes)
    return dict.fromkeys(slots, labels), labels


def _elementwise(op: _Op) -> Labelling:
    labels = _labels(op.rank)
    return {slot: op.aligned(slot, labels) for slot in range(len(op.dims))}, labels


def _select(op: _Op) -> Labelling:
    labels = _labels(op.rank)
    return {0: labels[: op.ranks[0]], 1: labels, 2: labels}, labels


def _per_channel(op: _Op) -> Labelling:
    others = [axis for axis in range(op.rank) if axis != op.channels]
    labels = _labels(op.rank, "reduced", others if op.attrs.get("is_training") else ())
    # In training the last two are running statistics, which the result does not depend on.
    vectors = range(1, 3 if op.attrs.get("is_training") else len(op.dims))
    return {0: labels} | {slot: [labels[op.channels]] for slot in vectors}, labels


def _convolution(op: _Op) -> Labelling:
    is_transposed = op.node.op in ops.TRANSPOSED_CONVOLUTIONS
    slot, channels = (2 if is_transposed else 0), op.channels
    *window, given, made = op.dims[1]
    space = [axis for axis in range(1, op.rank) if axis != channels]
    is_padded = is_transposed or op.attrs["padding"] == "EXPLICIT"
    wide = [
        a
        for a, size in zip(space, window, strict=False)
        if is_padded or (size, op.attrs["strides"][a]) != (1, 1)
    ]
    data, result = (_labels(op.rank, "windowed", wide) for _ in range(2))
    if is_transposed:
        given, made = made, given
    if op.node.op == "DepthwiseConv2dNative":
        data[channels] = result[channels] = Label("parallel" if made == 1 else "indexed", channels)
        tail = [data[channels], Label("indexed", channels)]
    elif given and given == op.dims[slot][channels] and made == op.result[channels]:
        data[channels] = Label("reduced", "in")
        tail = [data[channels], result[channels]][:: -1 if is_transposed else 1]
    else:  # It may have groups.
        data[channels], result[channels] = tail = _own("indexed", 2, "groups")
    return {slot: data, 1: [*_own("reduced", len(window), 1), *tail]}, result


def _pool(op: _Op) -> Labelling:
    if op.node.op == "MaxPoolV2":
        window, strides = op.elements(1), op.elements(2)
    else:
        window, strides = op.attrs["ksize"], op.attrs["strides"]
    is_padded = op.attrs["padding"] == "EXPLICIT"
    padded = [a for a in range(1, op.rank) if is_padded and a != op.channels]
    wide = [axis for axis in range(op.rank) if (window[axis], strides[axis]) != (1, 1)]
    return _along(op, "windowed", wide + padded)


def _matmul(op: _Op) -> Labelling:
    result, inner = _labels(op.rank), Label("reduced", "inner")
    flips = [op.attrs.get(f"transpose_{a}") or op.attrs.get(f"adj_{x}") for a, x in ("ax", "by")]
    matrices = [[result[-2], inner], [inner, result[-1]]]
    return {
        slot: op.aligned(slot, result[:-2], -2) + matrices[slot][:: -1 if flips[slot] else 1]
        for slot in (0, 1)
    }, result


def _einsum(op: _Op) -> Labelling:
    operands, _, result = op.attrs["equation"].partition("->")

    def labels(term: str, dims: Sequence[int | None], slot: int) -> Labels:
        before, _, after = term.partition("...")
        if len(set(before + after)) < len(before + after):
            raise _Unknown  # A diagonal.
        found = [Label("parallel" if c in result else "reduced", c) for c in before + after]
        end = op.rank - len(result.partition("...")[2])
        found[len(before) : len(before)] = [
            Label("indexed", (slot, axis))
            if dims[axis - len(after)] == 1 != op.result[end + axis]
            else Label("parallel", axis)
            for axis in range(len(found) - len(dims), 0)
        ]
        return found

    terms = dict(zip(range(len(op.dims)), operands.split(","), strict=False))
    inputs = {slot: labels(term, op.dims[slot], slot) for slot, term in terms.items()}
    return inputs, labels(result, op.result, -1)


def _reduction(op: _Op) -> Labelling:
    reduced = op.axes(1, op.ranks[0])
    data = _labels(op.ranks[0], "reduced", reduced)
    kept = _labels(op.ranks[0], "indexed", reduced)
    return {0: data}, kept if op.attrs.get("keep_dims") else _without(kept, reduced)


def _top_k(op: _Op) -> Labelling:
    last = [op.rank - 1]
    return {0: _labels(op.rank, "reduced", last)}, _labels(op.rank, "indexed", last)


def _reverse_sequence(op: _Op) -> Labelling:
    labels = _labels(op.rank, "reduced", [op.attrs["seq_dim"] % op.rank])
    return {0: labels, 1: [labels[op.attrs["batch_dim"]]]}, labels


def _pad(op: _Op) -> Labelling:
    pads = op.elements(1)
    return _along(op, "windowed", [a for a in range(op.rank) if pads[2 * a : 2 * a + 2] != (0, 0)])


def _tile(op: _Op) -> Labelling:
    return _along(op, "indexed", [a for a in range(op.rank) if op.elements(1)[a] != 1])


def _broadcast_to(op: _Op) -> Labelling:
    old, new = (_known(op.sizes.of(v)) for v in (op.node.inputs[0], op.node.outputs[0]))
    kept = [a % op.rank for a in range(-len(old), 0) if old[a] == new[a]]
    labels = _labels(op.rank, "indexed", set(range(op.rank)).difference(kept))
    return {0: labels[op.rank - len(old) :]}, labels


def _concat(op: _Op) -> Labelling:
    return _along(op, "indexed", op.axes(-1, op.rank), range(len(op.dims) - 1))


def _inserted(op: _Op, axis: int, slots: Sequence[int] = (0,)) -> Labelling:
    result = _labels(op.rank, "indexed", [axis % op.rank])
    return dict.fromkeys(slots, _without(result, [axis % op.rank])), result


def _squeeze(op: _Op) -> Labelling:
    squeezed = [axis % op.ranks[0] for axis in op.attrs["squeeze_dims"]]
    squeezed = squeezed or [axis for axis, size in enumerate(op.dims[0]) if size == 1]
    data = _labels(op.ranks[0], "indexed", squeezed)
    return {0: data}, _without(data, squeezed)


def _reshape(op: _Op) -> Labelling:
    old, new = (_known(op.sizes.of(v)) for v in (op.node.inputs[0], op.node.outputs[0]))
    data: Labels = []
    result: Labels = []
    while len(data) < len(old) or len(result) < len(new):
        ours, theirs = old[len(data) :], new[len(result) :]
        taken, made = (len(ours), len(theirs)) if 0 in old else _first_group(ours, theirs)
        is_same = taken == made == 1 and ours[0] == theirs[0]
        label = Label("parallel" if is_same else "indexed", (len(data), len(result)))
        data += [label] * taken
        result += [label] * made
    return {0: data}, result


def _first_group(old: Sequence[Size], new: Sequence[Size]) -> tuple[int, int]:
    """The fewest axes on either side that hold the same elements."""
    if old[:1] != new[:1] and (1,) in (old[:1], new[:1]):
        return (1, 0) if old[:1] == (1,) else (0, 1)
    for i in range(1, len(old) + 1):
        for j in range(1, len(new) + 1):
            if product(old[:i]) == product(new[:j]) or product(old[i:]) == product(new[j:]):
                return i, j
    return len(old), len(new)


def _transpose(op: _Op) -> Labelling:
    data = _labels(op.rank)
    return {0: data}, [data[axis] for axis in op.axes(1, op.rank)]


def _selection(op: _Op) -> Labelling:
    node = op.node
    slot = node.inputs.index(data_input(node))
    index = _known(partial_selection(node.outputs[0], op.dims[slot], op.sizes.shapes.elements))
    if node.op == "Slice" and UNKNOWN_RANGE in index:
        dims, sizes = _known(op.sizes.of(node.inputs[0])), op.sizes.elements(node.inputs[2]) or ()
        index = tuple(
            WHOLE if sizes[a : a + 1] == dims[a : a + 1] else e for a, e in enumerate(index)
        )
    # One part of a Split may be whole, but the labels are for all.
    is_split = node.op in ("Split", "SplitV") and len(node.outputs) > 1
    split = op.axes(0 if slot else 2, op.rank) if is_split else []
    pairs = [
        (entry, Label("parallel" if entry is WHOLE and at not in split else "indexed", at))
        for at, entry in enumerate(index)
    ]
    data = [label for entry, label in pairs if entry is not None]
    return {slot: data}, [label for e, label in pairs if e is None or isinstance(e, slice)]


def _gather(op: _Op) -> Labelling:
    batch = op.attrs.get("batch_dims", 0)
    batch += op.ranks[1] if batch < 0 else 0
    axis = op.axes(2, op.ranks[0])[0] if op.node.op == "GatherV2" else batch
    result, end = _labels(op.rank), axis + op.ranks[1] - batch
    ids = result[:batch] + result[axis:end]
    if op.node.op == "ResourceGather":
        if batch:
            raise _Unknown
        return {1: ids}, ids + _own("indexed", op.rank - end, 0)
    return {0: [*result[:axis], Label("indexed", "rows"), *result[end:]], 1: ids}, result


def _gather_nd(op: _Op) -> Labelling:
    result, rows = _labels(op.rank), op.ranks[1] - 1
    table = _own("indexed", _known(op.dims[1][-1]), 0) + result[rows:]
    return {0: table, 1: [*result[:rows], Label("reduced", "coordinates")]}, result


def _table_lookup(op: _Op) -> Labelling:
    if op.ranks[2]:  # The default may be one for each key.
        raise _Unknown
    return _along(op, "parallel", (), [1])


_PER_IMAGE = ("DepthToSpace", "Dilation2D", "ExtractImagePatches", "LRN", "SpaceToDepth")
_MAY_BROADCAST = (ops.ELEMENTWISE - {"AddN", "ClipByValue"}) | {
    "BatchMatMulV2",
    "BatchMatMulV3",
    "Einsum",
}

_RULES: dict[str, Callable[[_Op], Labelling]] = {
    **dict.fromkeys(ops.ELEMENTWISE | ops.PASS_THROUGH | {"EnsureShape"}, _elementwise),
    **dict.fromkeys(ops.BIAS_ADDS | ops.FUSED_BATCH_NORMS, _per_channel),
    **dict.fromkeys(ops.CONVOLUTION_RANKS, _convolution),
    **dict.fromkeys(ops.POOLS, _pool),
    **dict.fromkeys(ops.RESIZES, lambda op: _along(op, "windowed", (1, 2))),
    **dict.fromkeys(_PER_IMAGE, lambda op: _along(op, "windowed", range(1, op.rank))),
    **dict.fromkeys(ops.MATMULS, _matmul),
    **dict.fromkeys(ops.REDUCTIONS | {"ArgMax", "ArgMin"}, _reduction),
    **dict.fromkeys(("LogSoftmax", "Softmax"), lambda op: _along(op, "reduced", [op.rank - 1])),
    **dict.fromkeys(
        ("Cumprod", "Cumsum", "ReverseV2"), lambda op: _along(op, "reduced", op.axes(1, op.rank))
    ),
    **dict.fromkeys(("MirrorPad", "Pad", "PadV2"), _pad),
    **dict.fromkeys(ops.GATHERS | {"ResourceGather"}, _gather),
    **dict.fromkeys(ops.SELECTIONS, _selection),
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "ExpandDims": lambda op: _inserted(op, op.axes(1, op.rank)[0]),
    "GatherNd": _gather_nd,
    "LookupTableFindV2": _table_lookup,
    "MatrixBandPart": lambda op: _along(op, "reduced", [op.rank - 2, op.rank - 1]),
    "OneHot": lambda op: _inserted(op, op.attrs["axis"]),
    "Pack": lambda op: _inserted(op, op.attrs["axis"], range(len(op.dims))),
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Select": _select,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopKV2": _top_k,
    "Transpose": _transpose,
}

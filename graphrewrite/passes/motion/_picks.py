"""Recognizes the nodes that read a few positions of a tensor."""

from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Builder, Context, DType, Node, Value, ops
from graphrewrite.passes.motion._regions import sliced
from graphrewrite.passes.motion._rows import Rows
from graphrewrite.passes.motion._sizes import Size, Sizes

PICKING_OPS: tuple[str, ...] = ("StridedSlice", "Slice", "Gather", "GatherV2", "GatherNd")
_WHOLE = slice(None)


@dataclass(frozen=True, eq=False)
class Pick:
    """The positions that a node reads of its first input, along `rows`."""

    rows: Rows
    positions: int | slice | Value
    """One, a range, or a tensor with `count` of them, for each example if there is a batch."""
    count: int
    is_clipped: bool = False
    """Whether the range is shorter than `count` if the axis is."""
    wraps: bool = False
    """Whether a negative position in the tensor counts from the end."""
    rest: tuple[int | slice | None, ...] | None = None
    """For a slice, the index that gives its result from a tensor of the picked positions."""

    def cut(self, b: Builder, x: Value, axis: int) -> Value:
        """The constant positions of `x` along an axis, which stays."""
        assert not isinstance(self.positions, Value)
        part = sliced(b, x, [*[_WHOLE] * axis, self.positions])
        # TFLite takes no slice that adds an axis beside unknown sizes.
        return b.ExpandDims(part, axis) if isinstance(self.positions, int) else part

    def indices(self, b: Builder, length: Size | Value, sizes: Sizes) -> Value:
        """The positions, of shape [count] or [batch, count]."""
        if not isinstance(self.positions, Value):
            return self.cut(b, b.Range(0, sizes.size(length), 1), 0)
        shape = [self.count] if self.rows.batch is None else [-1, self.count]
        found: Value = b.Reshape(self.positions, shape)
        if self.wraps:
            size = b.Cast(sizes.size(length), DstT=found.dtype)
            found = b.SelectV2(b.Less(found, 0), b.AddV2(found, size), found)
        return found


def pick_of(node: Node, ctx: Context) -> Pick | None:
    """What a node reads, if that is sure or likely to be at most half of an axis."""
    if node.op not in PICKING_OPS or node.can_be_fed or not node.is_well_formed:
        return None
    dims = ctx.dims(node.inputs[0]) or ()
    if node.op in ops.SELECTIONS:
        picks = _ranges(node, dims, ctx) or _computed_index(node, ctx) or _computed_start(node, ctx)
    else:
        picks = _gathered(node, dims, ctx) if dims else []
    for pick in picks:
        length = dims[pick.rows.axis]
        if 2 * pick.count <= length if isinstance(length, int) else pick.count == 1:
            return pick
    return None


def _ranges(node: Node, dims: tuple[Size, ...], ctx: Context) -> list[Pick]:
    _, index = ctx.selection(node.outputs[0]) or (None, ())
    entries = [(at, entry) for at, entry in enumerate(index) if entry is not None]
    picks = []
    for axis, ((at, entry), length) in enumerate(zip(entries, dims, strict=False)):
        if isinstance(entry, int):
            count = 1
        elif isinstance(length, int):
            count = len(range(length)[entry])
        elif (entry.start or 0, entry.stop) in ((0, 1), (-1, None)) and entry.step in (None, 1):
            count = 1
        else:
            continue
        last: int | slice = 0 if isinstance(entry, int) else _WHOLE
        is_clipped = not isinstance(length, int) and isinstance(entry, slice)
        if count:
            rest = (*index[:at], last, *index[at + 1 :])
            picks.append(Pick(Rows(axis), entry, count, is_clipped, rest=rest))
    return picks


def _computed_index(node: Node, ctx: Context) -> list[Pick]:
    """`x[:, i]`, where `i` is a tensor."""
    match node:
        case Node(
            "StridedSlice",
            [_, Value(Node("Pack", begin) as pack), _, strides],
            attrs={"ellipsis_mask": 0, "new_axis_mask": 0, "shrink_axis_mask": shrunk},
        ) if shrunk.bit_count() == 1 and not pack.can_be_fed:
            axis, whole = shrunk.bit_length() - 1, node.attrs["begin_mask"] & node.attrs["end_mask"]
        case _:
            return []
    is_plain = whole | shrunk == 2 ** len(begin) - 1 and strides.literal == (1,) * len(begin)
    if not is_plain or (ctx.shape(node.inputs[0]).rank or 0) <= axis:
        return []
    return [Pick(Rows(axis), begin[axis], 1, wraps=True, rest=(*[_WHOLE] * axis, 0))]


def _computed_start(node: Node, ctx: Context) -> list[Pick]:
    """`tf.slice(x, [0, i, 0], [-1, 1, -1])`, where `i` is a tensor."""
    match node:
        case Node("Slice", [x, Value(Node("Pack", begin) as pack), size]) if not pack.can_be_fed:
            dims, sizes = ctx.dims(x) or (), ctx.sizes(size) or ()
        case _:
            return []
    parts = [
        axis
        for axis, (start, count, whole) in enumerate(zip(begin, sizes, dims, strict=False))
        if start.literal != 0 or count not in (-1, whole)
    ]
    is_one = len(sizes) == len(dims) and [sizes[axis] for axis in parts] == [1]
    return [Pick(Rows(parts[0]), begin[parts[0]], 1)] if is_one else []


def _gathered(node: Node, dims: tuple[Size, ...], ctx: Context) -> list[Pick]:
    positions, batch_dims, axis = node.inputs[1], node.attrs.get("batch_dims", 0), 0
    if node.op == "GatherV2":
        axis = node.inputs[2].literal
    elif node.op == "GatherNd":
        match positions.source.node:
            case Node("Pack", [examples, positions], attrs={"axis": 1 | -1}) as pack if (
                not pack.can_be_fed and _counts_to(examples, dims[0], ctx)
            ):
                axis = batch_dims = 1
            case _:
                return []
    shape = ctx.shape(positions)
    if batch_dims not in (0, 1) or not isinstance(axis, int) or shape.dims is None:
        return []
    each = shape.dims[batch_dims:]
    is_valid = -len(dims) <= axis < len(dims) and axis % len(dims) >= batch_dims
    if not is_valid or len(each) > 1 or not all(each) or len(shape.dims) < batch_dims:
        return []
    if positions.dtype not in (DType.INT32, DType.INT64):
        return []
    rows = Rows(axis % len(dims), 0 if batch_dims else None)
    return [Pick(rows, positions, (*each, 1)[0] or 1)]


def _counts_to(value: Value, size: Size, ctx: Context) -> bool:
    """Whether a value is `range(size)`."""
    node = value.source.node
    if node.op == "Cast" and not node.can_be_fed:
        node = node.inputs[0].source.node
    if node.op == "Range" and not node.can_be_fed:
        return [ctx.sizes(x) for x in node.inputs] == [(0,), (size,), (1,)]
    return isinstance(size, int) and value.literal == tuple(range(size))

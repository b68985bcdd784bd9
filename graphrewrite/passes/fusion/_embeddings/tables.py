"""The ways in which `embedding_lookup` reads rows: from shards, clipped, and through Unique."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Rules, Tensor, Value, rule
from graphrewrite.passes.fusion._embeddings.matching import readers, require_local, view


def ids_behind(rows: Value, ctx: Context) -> Value | None:
    """The ids of which each alone decides one of `rows`, if there are such."""
    if clipped := _clipped(rows, ctx):
        rows = clipped.rows
    if sharded := _sharded(rows, ctx):
        return sharded.ids
    return gathered[1] if (gathered := _gathered(rows)) else None


def table_rules(max_table_bytes: int, ctx: Context) -> Rules:
    """Rules that leave a plain gather from one constant, for the use in one graph."""
    derived: dict[Hashable, Value] = {}  # So that all readers of a table share the new one too.

    def gather_instead(
        node: Node, ids: Value, tables: Sequence[Value], compute: Callable[..., Any], option: Any
    ) -> None:
        tensors = [ctx.require(table.constant, "its table is not a constant") for table in tables]
        fits = sum(tensor.nbytes for tensor in tensors) <= max_table_bytes
        ctx.require(fits, "its table is larger than max_table_bytes")
        require_local([node, *(table.node for table in tables)], ctx)
        key = (*tables, compute, option)
        if key not in derived:
            shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
            load = functools.partial(compute, tensors, option)
            tensor = Tensor.lazy(tensors[0].dtype, shape, load)
            derived[key] = Builder(tables[0].node).constant(tensor, name="table")
        node.colocated_with = []
        node.forward(Builder(node).GatherV2(derived[key], ids, 0))

    @rule("ParallelDynamicStitch", "DynamicStitch", guarantee="inference")
    def join_shards(node: Node, ctx: Context) -> None:
        if found := _sharded(node.outputs[0], ctx):
            ctx.require(_is_even(found, ctx), "its shards' sizes do not fit the partition strategy")
            gather_instead(node, found.ids, found.shards, _join, found.div_rows is None)
            ctx.count("sharded lookups joined")

    @rule("RealDiv", guarantee="inference")
    def clip_table(node: Node, ctx: Context) -> None:
        found = _clipped(node.outputs[0], ctx)
        if found and (gathered := _gathered(found.rows)):
            table, ids = gathered
            is_plain = table.dtype in (DType.FLOAT32, DType.FLOAT64) and ctx.shape(table).rank == 2
            ctx.require(is_plain, "its table is not a constant matrix of float32 or float64")
            gather_instead(node, ids, [table], _clip, found.max_norm)
            ctx.count("clipped lookups folded")

    return Rules([join_shards, clip_table])


@rule("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN", guarantee="inference")
def reduce_table_directly(node: Node, ctx: Context) -> None:
    """Unique saves work in training and across tasks. Here, the reduction can read the table."""
    rows, positions, segments = node.inputs
    match view(rows), view(positions):
        case ("Gather", [table, unique]), ("Unique:1", [ids]) if (
            unique is positions.source.node.outputs[0]
            and table.constant
            and all(map(ctx.is_local, (node, table.node)))
            and len(readers(unique)) == 1
        ):
            node.forward(getattr(Builder(node), node.op)(table, ids, segments))
            ctx.count("sparse lookups fused")


def _gathered(rows: Value) -> tuple[Value, Value] | None:
    match view(rows):
        case "Gather", [table, ids]:
            return table, ids
        case "ResourceGather", [table, ids] if not rows.source.node.attrs["batch_dims"]:
            return table, ids
    return None


class _Sharded(NamedTuple):
    ids: Value
    shards: list[Value]
    div_rows: int | None  # The rows that the "div" strategy counts on; None for "mod".


def _sharded(rows: Value, ctx: Context) -> _Sharded | None:
    """Matches a vector of ids that is dealt out to shards, whose rows are stitched together."""
    if view(rows)[0] not in ("ParallelDynamicStitch", "DynamicStitch"):
        return None
    inputs = [x.source for x in rows.source.node.inputs]
    count = len(inputs) // 2
    gathers = list(filter(None, map(_gathered, inputs[count:])))
    if len(gathers) < count or tuple(inputs[:count]) != inputs[0].node.outputs:
        return None
    shards, dealt = zip(*gathers, strict=True)
    match view(inputs[0]), view(dealt[0]):
        case ("DynamicPartition", [positions, shard]), ("DynamicPartition", [offset, same]) if (
            shard is same and dealt == dealt[0].node.outputs
        ):
            shard = view(shard)[1][0] if view(shard)[0] == "Cast" else shard
        case _:
            return None
    match view(positions):
        case "Range", [start, size, step] if (start.literal, step.literal) == (0, 1):
            op, operands = view(size)
        case _:
            return None
    if op != "Size" or ctx.shape(ids := operands[0]).rank != 1:
        return None
    if _is_split(shard, "FloorMod", ids, count) and _is_split(offset, "FloorDiv", ids, count):
        return _Sharded(ids, list(shards), None)
    div_rows = _div_rows(shard, offset, ids, count)
    return None if div_rows is None else _Sharded(ids, list(shards), div_rows)


def _div_rows(shard: Value, offset: Value, ids: Value, count: int) -> int | None:
    """The "div" strategy gives each shard `size` rows, and the first `extras` shards one more."""
    match view(shard), view(offset):
        case ("Maximum", [if_long, if_short]), ("Select", [is_long, in_long, in_short]):
            (comparison, compared), (_, divided) = view(is_long), view(if_short)
        case _:
            return None
    if comparison != "Less" or compared[0] is not shard or len(divided) != 2:
        return None
    extras, size = compared[1].literal, divided[1].literal
    if not (isinstance(extras, int) and isinstance(size, int) and 0 <= extras < count):
        return None
    is_div = (
        _is_split(if_long, "FloorDiv", ids, size + 1)
        and _is_split(in_long, "FloorMod", ids, size + 1)
        and _is_split(if_short, "FloorDiv", ids, size, less=extras)
        and _is_split(in_short, "FloorMod", ids, size, less=extras)
    )
    return size * count + extras if is_div else None


def _is_split(value: Value, op: str, ids: Value, divisor: int, *, less: int = 0) -> bool:
    """Whether `value` is `op(ids - less, divisor)`."""
    found, operands = view(value)
    if found != op or operands[1].literal != divisor:
        return False
    match view(operands[0]):
        case "Sub", [minuend, subtrahend] if minuend is ids:
            return bool(subtrahend.literal == less)
    return operands[0] is ids and less == 0


def _is_even(found: _Sharded, ctx: Context) -> bool:
    shapes = [ctx.require(s.constant, "its table is not a constant").shape for s in found.shards]
    if not all(shapes):
        return False
    size, extras = divmod(found.div_rows or sum(shape[0] for shape in shapes), len(shapes))
    even = [(size + (number < extras), *shapes[0][1:]) for number in range(len(shapes))]
    return shapes == even


def _join(shards: Sequence[Tensor], is_interleaved: bool) -> Any:
    arrays = [shard.numpy() for shard in shards]
    table = np.concatenate(arrays)
    for number, array in enumerate(arrays if is_interleaved else ()):
        table[number :: len(arrays)] = array
    return table


class _Clipped(NamedTuple):
    rows: Value
    max_norm: float


def _clipped(value: Value, ctx: Context) -> _Clipped | None:
    """Matches `rows * max_norm / maximum(norm(rows), max_norm)`, with the norm on the last axis."""
    match view(value):
        case "RealDiv", [scaled, divisor] if view(divisor)[0] == "Maximum":
            norm, limit = view(divisor)[1]
        case _:
            return None
    max_norm, rows = limit.literal, _normed(norm, ctx)
    if rows is None or not isinstance(max_norm, float):
        return None
    match view(scaled):
        case "Mul", [x, factor] if x is rows and factor.literal == max_norm:
            return _Clipped(rows, max_norm)
    return _Clipped(rows, max_norm) if scaled is rows and max_norm == 1 else None


def _normed(norm: Value, ctx: Context) -> Value | None:
    """The tensor of whose last axis `norm` is the Euclidean norm."""
    match view(norm):
        case "Sqrt", [total]:
            pass
        # The root's gradient is kept away from zero: where(s > 0, sqrt(where(s > 0, s, 1)), s).
        case "Select", [is_positive, root, total] if view(root)[0] == "Sqrt":
            match view(is_positive), view(view(root)[1][0]):
                case ("Greater", [compared, zero]), ("Select", [same, kept, _]) if (
                    same is is_positive and compared is kept is total and zero.literal == 0
                ):
                    pass
                case _:
                    return None
        case _:
            return None
    match view(total):
        case "Sum", [squares, axis] if total.node.attrs["keep_dims"]:
            op, factors = view(squares)
            last = (ctx.shape(squares).rank or 0) - 1
            is_square = op in ("Mul", "Square") and factors[0] is factors[-1]
            return (
                factors[0] if is_square and last > 0 and axis.literal in (last, (last,)) else None
            )
    return None


def _clip(tables: Sequence[Tensor], max_norm: float) -> Any:
    table = tables[0].numpy()
    limit = table.dtype.type(max_norm)
    with np.errstate(all="ignore"):
        return table * limit / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), limit)

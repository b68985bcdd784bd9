"""The pass that computes only the positions that a slice reads."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ancestors,
    ops,
    rule,
)
from graphrewrite.passes.motion._open_sizes import name_open_length
from graphrewrite.passes.motion._picks import PICKING_OPS, Pick, pick_of
from graphrewrite.passes.motion._regions import (
    Region,
    Use,
    can_shrink,
    may_fail,
    sliced,
    with_all_rows,
)
from graphrewrite.passes.motion._rows import (
    Operand,
    Rows,
    data_consumers,
    data_producers,
    is_product,
    operands_of,
)
from graphrewrite.passes.motion._sizes import Size, Sizes, dims_of, reads_only_shape


@dataclass(frozen=True, kw_only=True)
class HoistSlices(GraphPass):
    """Moves a slice up, so that only the positions that it reads are computed.

    A classifier reads the first position of a sequence, and a language model the last. The slice
    moves across every op that treats the positions alike and whose result nothing else reads:
    through the head, and into the last attention, which keeps the keys and values of all positions.
    It may be a StridedSlice, a Slice, or a Gather or GatherNd with a position for each example.

    It moves only if it passes a matrix product or a convolution, and reads one position or at most
    half of them. It stops at a lookup, which still fails on an invalid id at any position. A graph
    with TF1 control flow stays as it is.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if graph.has_v1_control_flow:
            return
        if any(map(_may_pass_product, graph.find(*PICKING_OPS))):
            Rules([name_open_length, _unstack_weights]).run(graph, ctx)
            Rules([_hoist]).run(graph, ctx)


def _may_pass_product(node: Node) -> bool:
    """Rejects most slices without asking for a shape."""
    inside = {node}

    def only_for_it(reader: Node) -> list[Node]:
        producers = data_producers(reader)[: 1 if reader is node else None]
        found = [p for p in producers if inside.issuperset(data_consumers(p))]
        inside.update(found)
        return found

    return any(map(is_product, ancestors([node], only_for_it)))


@rule("BatchMatMulV2")
def _unstack_weights(node: Node, ctx: Context) -> None:
    """TensorFlow would read a stack of one matrix again for the position of each example."""
    match node.inputs:
        case [x, Value(Node("Pack", [w], attrs={"axis": 0}), is_exclusive=True)]:
            if ctx.shape(w).rank == 2 and (ctx.shape(x).rank or 0) > 2:
                node.graph.replace(node, Builder(node).BatchMatMulV2(x, w, **node.attrs))


@rule(*PICKING_OPS, guarantee="inference")
def _hoist(node: Node, ctx: Context) -> None:
    if not _may_pass_product(node) or not (pick := pick_of(node, ctx)) or not ctx.is_local(node):
        return
    region = _region_before(node, pick.rows, ctx)
    if not any(map(is_product, region.rows)):
        return
    b = Builder(node)
    sizes = Sizes(b, region.rows, ctx)
    whole, dims = node.inputs[0], dims_of(node.inputs[0], ctx)
    length = dims[pick.rows.axis]
    indices = functools.cache(lambda: pick.indices(b, length, sizes))

    @functools.cache
    def count() -> int | Value:
        return b.Minimum(sizes.size(length), pick.count) if pick.is_clipped else pick.count

    def new_sizes(_: Node, rows: Rows) -> dict[int, Size | Value]:
        if not rows.flat:
            return {rows.axis: count()}
        if pick.is_clipped:
            return {rows.axis: b.Mul(sizes.size(rows.flat[0]), count())}
        return {rows.axis: rows.flat[0] * pick.count}

    def take(x: Value, rows: Rows) -> Value:
        if not isinstance(pick.positions, Value):
            return pick.cut(b, x, rows.axis)
        ctx.require(not rows.batch, "the examples do not lie along the first axis")
        taken: Value = b.GatherV2(x, indices(), rows.axis, batch_dims=int(rows.batch == 0))
        return taken

    def picked(use: Use) -> Value:
        x, rows, own = with_all_rows(b, use, region, sizes, ctx)
        if not rows.flat:
            return take(x, rows)
        before, after = own[: rows.axis], own[rows.axis + 1 :]
        x = b.Reshape(x, sizes.target([*before, *rows.flat, *after]))
        x = take(x, Rows(rows.axis + 1, rows.batch))
        target = [*before, new_sizes(node, rows)[rows.axis], *after]
        flattened: Value = b.Reshape(x, sizes.target(target))
        return flattened

    entries = {use: picked(use) for use in region.entries}
    result = _from_picked(b, node, pick, whole, ctx)
    region.shrink(entries, new_sizes, sizes, ctx, forwarded={node: result})
    ctx.count("slices hoisted")


def _region_before(node: Node, rows: Rows, ctx: Context) -> Region:
    """The row-wise nodes of which nothing but the picked rows is read."""
    region = Region(operands={(node, 0): Operand(rows)})
    pending = [node.inputs[0].node]
    while pending:
        producer = pending.pop()
        uses = [u for v in producer.outputs for u in v.uses if not reads_only_shape(u[0])]
        wanted = {region.operands[use].exact if use in region.operands else None for use in uses}
        if producer in region.rows or len(wanted) != 1 or (found := wanted.pop()) is None:
            continue
        operands = operands_of(producer, found, ctx)
        if operands is None or may_fail(producer) or not can_shrink(producer, found, ctx):
            continue
        operands = {slot: each for slot, each in operands.items() if each.has_positions}
        is_aligned = all(each.rows and not each.rows.batch for each in operands.values())
        if is_aligned or (producer.op in ops.ELEMENTWISE and not found.batch):
            region.add(producer, found, operands)
            pending += [producer.inputs[slot].node for slot in operands]
    return region


def _from_picked(b: Builder, node: Node, pick: Pick, picked: Value, ctx: Context) -> Value:
    """The node's result, from a tensor that has only the picked positions."""
    if pick.rest is not None:
        is_whole = all(entry == slice(None) for entry in pick.rest)
        return picked if is_whole else sliced(b, picked, pick.rest)
    if ctx.shape(node.outputs[0]).rank == ctx.shape(picked).rank:
        return picked
    squeezed: Value = b.Squeeze(picked, squeeze_dims=[pick.rows.axis])
    return squeezed

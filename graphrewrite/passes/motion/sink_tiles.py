"""The pass that computes repeated rows once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from graphrewrite import (
    Builder,
    Context,
    Dim,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Value,
    ops,
)
from graphrewrite.passes.motion._concats import JOINS, separate_repeated_parts
from graphrewrite.passes.motion._regions import Region, Use, can_shrink, is_private, sliced
from graphrewrite.passes.motion._rows import (
    Operand,
    Rows,
    operands_of,
    rank_of,
    result_rows,
)
from graphrewrite.passes.motion._sizes import (
    Size,
    Sizes,
    dims_of,
    originates_size,
    reads_only_shape,
)

_ONLY_REARRANGE = ops.RESHAPES | ops.PASS_THROUGH | {"Tile", "BroadcastTo", "EnsureShape"}


@dataclass(frozen=True, kw_only=True)
class SinkTiles(GraphPass):
    """Moves a Tile down, so that rows which are all the same are computed once.

    A ranker repeats the features of one user for every candidate, by Tile, BroadcastTo or
    `tf.repeat` with one count. The lookups and layers that read only such rows run before the Tile.
    A dense layer on a concatenation of repeated and other features is split in two, if at least 16
    are repeated and its weights are constant.

    Run it before `fuse_embeddings`, which would merge the lookups of both sides. A graph with TF1
    control flow stays as it is.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if graph.has_v1_control_flow:
            return
        for repetition, tiles in _tiles_by_repetition(graph, ctx).items():
            # An earlier region may have taken them in, or changed their sizes.
            tiles = {t: rows for t, rows in tiles.items() if _as_tile(t, ctx) == (repetition, rows)}
            region = _region_after(tiles, repetition, ctx)
            while separate_repeated_parts(region, repetition.follow, ctx):
                region = _region_after(tiles, repetition, ctx)
            if any(map(_is_worth_saving, region.rows)):
                with ctx.attempt(next(iter(tiles))):
                    _sink(region, tiles, repetition, ctx)


def _is_worth_saving(node: Node) -> bool:
    """Arithmetic on indices is cheap, and `fuse_embeddings` finds sparse features by it."""
    return node.op not in _ONLY_REARRANGE and node.outputs[0].dtype is not DType.INT32


class _Repetition(NamedTuple):
    """How rows are repeated. The results of equal repetitions can be combined before them."""

    times: Size
    """How often; for a broadcast from an unknown size, the number of rows afterwards."""
    source: Hashable = None
    """For such a broadcast, what stands for the number of rows before."""
    origin: Hashable = None
    """The tensors that the count is read from, which another signature may not compute."""

    def follow(self, node: Node, slot: int, rows: Rows, ctx: Context) -> Rows | None:
        """Where the repeated rows of an input lie in a node's result."""
        result = result_rows(node, slot, rows, ctx)
        # A merged axis can be repeated again only if it holds copies of single rows.
        is_lost = result and result.flat and (self.source or result.flat[1] != self.times)
        return None if is_lost else result


def _tiles_by_repetition(graph: Graph, ctx: Context) -> dict[_Repetition, dict[Node, Rows]]:
    found: dict[_Repetition, dict[Node, Rows]] = {}
    for node in graph.find("Tile", "BroadcastTo"):
        if tile := _as_tile(node, ctx):
            found.setdefault(tile[0], {})[node] = tile[1]
    return found


def _as_tile(node: Node, ctx: Context) -> tuple[_Repetition, Rows] | None:
    """How and where a node repeats its input, if it does so along one axis."""
    if node.is_removed or node.op not in ("Tile", "BroadcastTo") or not node.is_well_formed:
        return None
    old, new = ctx.dims(node.inputs[0]), ctx.dims(node.outputs[0])
    if old is None or not new or not is_private(node, ctx) or originates_size(node, ctx):
        return None
    if node.op == "Tile":
        counts = dict(enumerate(ctx.sizes(node.inputs[1]) or ()))
    else:
        old = (*[1] * (len(new) - len(old)), *old)
        counts = {axis: size for axis, size in enumerate(new) if size != old[axis]}
    repeated = [(axis, count) for axis, count in counts.items() if count != 1]
    if len(repeated) != 1 or repeated[0][1] == 0 or node.inputs[0].is_ref:
        return None
    ((axis, count),) = repeated
    origin = count.tensors if isinstance(count, Dim) else ()
    if node.op == "Tile" or old[axis] == 1:
        return _Repetition(count, None, origin), Rows(axis)
    # TF Serving batches requests, but gives the same size to all inputs that declare 1.
    declared = ctx.dims(node.inputs[0], trust_batch_size=True) or ()
    is_one = axis == 0 and declared[axis - len(new) :][:1] == (1,)
    return _Repetition(count, "declared" if is_one else old[axis], origin), Rows(axis)


def _region_after(tiles: Mapping[Node, Rows], repetition: _Repetition, ctx: Context) -> Region:
    """The tiles, and the row-wise nodes all of whose rows come from them."""
    region = Region(dict(tiles))
    pending = [use for tile in tiles for use in tile.outputs[0].uses]
    while pending:
        node, slot = pending.pop()
        if node in region.rows or reads_only_shape(node):
            continue
        inputs = node.inputs
        if node.op in JOINS and not all(v.node in region.rows for v in inputs[:-1]):
            continue  # This spares asking for the axes once for each of many inputs.
        rows = repetition.follow(node, slot, region.rows[inputs[slot].node], ctx)
        if rows is None or not can_shrink(node, rows, ctx):
            continue
        operands = operands_of(node, rows, ctx) or {}
        given = {each: region.rows.get(inputs[each].node) for each in operands}
        if operands and all(_are_alike(given[s], each.rows) for s, each in operands.items()):
            region.add(node, rows, {each: Operand(given[each]) for each in operands})
            pending += [use for value in node.outputs for use in value.uses]
    return region


def _are_alike(ours: Rows | None, theirs: Rows | None) -> bool:
    if ours is None or theirs is None:
        return False
    return ours.axis == theirs.axis and bool(ours.flat) == bool(theirs.flat)


def _sink(
    region: Region, tiles: Mapping[Node, Rows], repetition: _Repetition, ctx: Context
) -> None:
    sizes = Sizes(Builder(next(iter(tiles))), region.rows, ctx)

    def repeated(value: Value) -> Value:
        b, rows, dims = Builder(value.node), region.rows[value.node], dims_of(value, ctx)
        result: Value
        if repetition.source:
            result = b.BroadcastTo(value, sizes.shape(dims))
        elif rows.flat:
            counts = [*[1] * (rows.axis + 1), repetition.times, *[1] * len(dims[rows.axis + 1 :])]
            copies = b.Tile(b.ExpandDims(value, rows.axis + 1), sizes.shape(counts))
            result = b.Reshape(copies, sizes.target(dims))
        else:
            counts = [repetition.times if axis == rows.axis else 1 for axis in range(len(dims))]
            result = b.Tile(value, sizes.shape(counts))
        return result

    def new_sizes(node: Node, rows: Rows) -> dict[int, Size | Value]:
        before = region.operands[node, 0].rows
        assert before
        if bool(rows.flat) != bool(before.flat):
            return {rows.axis: rows.flat[0] if rows.flat else 1}
        b = Builder(node)
        return {rows.axis: sliced(b, b.Shape(node.inputs[0]), [before.axis])}

    exits: dict[Use, Value] = {}
    for value, uses in region.exits.items():
        exits.update(dict.fromkeys(uses, repeated(value)))
    sources = {}
    for tile in tiles:
        sources[tile] = exits.get((tile, 0), tile.inputs[0])
        for _ in range(rank_of(tile.outputs[0], ctx) - rank_of(tile.inputs[0], ctx)):
            sources[tile] = Builder(tile).ExpandDims(sources[tile], 0)
    region.shrink(exits, new_sizes, sizes, ctx, forwarded=sources)
    ctx.count("tiles sunk", len(tiles))

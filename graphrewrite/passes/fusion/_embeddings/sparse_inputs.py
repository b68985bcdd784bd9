"""What is known of a sparse tensor from where it comes, and rules that expose that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, rule
from graphrewrite.passes.fusion._embeddings.ids import Terms, first_sizes
from graphrewrite.passes.fusion._embeddings.matching import readers, view

_PARSERS = {"ParseExample": "Nsparse", "ParseExampleV2": "num_sparse"}
"""With the attribute that counts their sparse features."""
_ORDERED_SOURCES = {
    *("SparseCross", "SparseCrossV2", "SparseCrossHashed", "RaggedTensorToSparse"),
    *("StringSplit", "StringSplitV2"),
}
"""Their outputs are the indices, values and shape of one sparse tensor in row-major order."""


class SparseRows(NamedTuple):
    """The rows of a sparse matrix whose indices are in range, and sorted by row."""

    indices: Value
    shape: Value | None = None
    """A shape that starts with the number of rows."""
    dense: Value | None = None
    """In place of `shape`: a matrix with that number of rows."""


def row_numbers(b: Builder, matrices: Sequence[SparseRows]) -> Value:
    """The row of each entry in its own matrix."""
    indices = [matrix.indices for matrix in matrices]
    joined = b.ConcatV2(indices, 0) if len(indices) > 1 else indices[0]
    masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
    numbers: Value = b.StridedSlice(joined, [0, 0], [0, 1], [1, 1], **masks)
    return numbers


def row_counts(b: Builder, matrices: Sequence[SparseRows]) -> Value:
    """The number of rows of each matrix, as an int64 vector."""
    dense = [matrix.dense for matrix in matrices if matrix.dense]
    shapes = iter(b.ShapeN(dense, out_type=DType.INT64) if dense else ())
    return first_sizes(b, [matrix.shape or next(shapes) for matrix in matrices], 2)


def ordered_rows(indices: Value, shape: Value, terms: Terms, ctx: Context) -> SparseRows | None:
    """The rows of a sparse matrix, if its source guarantees their order and range."""
    inner, inner_shape = indices, shape
    while True:  # These steps keep both.
        match view(inner):
            case "Gather", [inner, positions] if mask_behind(positions, ctx):
                pass
            case "SparseReshape", [before, old, _] if inner_shape is inner.node.outputs[1]:
                inner, inner_shape = before, old
            case "Gather", _:
                return None
            case _:
                break
    is_reshaped = inner_shape is not shape
    if (parts := _parts(inner)) and parts[1] is inner_shape:
        # All features of a parser have as many rows, so their lookups can share the number.
        first = _parts(inner.node.outputs[0])
        return SparseRows(indices, first[1] if first and not is_reshaped else shape)
    if view(inner)[0] != "Where":
        return None
    [mask] = view(inner)[1]
    origin, sizes = terms.of(mask).origin, ctx.sizes(inner_shape)

    def is_shape_of(tensor: Value) -> bool:
        return ctx.dims(tensor) == sizes if sizes else view(inner_shape) == ("Shape", [tensor])

    if not any(terms.of(x).origin is origin and is_shape_of(x) for x in view(mask)[1][:1]):
        return None
    return SparseRows(indices, shape) if is_reshaped else SparseRows(indices, dense=mask)


def has_one_value_per_index(indices: Value, values: Value, terms: Terms) -> bool:
    """Whether the two are sure to be equally long. Merged lookups would otherwise be misaligned."""
    while view(indices)[0] == "SparseReshape":
        indices = view(indices)[1][0]
    origin = terms.of(values).origin or values
    match view(indices), view(origin):
        case ("Where", _), ("GatherNd", [_, positions]):
            return positions is indices
        case ("Gather", [_, positions]), ("Gather", [_, same]):
            return positions is same
    return bool((parts := _parts(indices)) and parts[0] is origin)


def mask_behind(positions: Value, ctx: Context) -> Value | None:
    """The vector `mask`, if `positions` is `Reshape(Where(mask), [-1])`."""
    match view(positions):
        case "Reshape", [found, shape] if view(found)[0] == "Where" and shape.literal == (-1,):
            [mask] = view(found)[1]
            return mask if ctx.shape(mask).rank == 1 else None
    return None


def _parts(indices: Value) -> tuple[Value, Value] | None:
    """The values and the shape that come with indices which an op emits in row-major order."""
    node = indices.node
    count = node.attrs[_PARSERS[node.op]] if node.op in _PARSERS else node.op in _ORDERED_SOURCES
    if node.can_be_fed or indices.index >= count:
        return None
    return node.outputs[indices.index + count], node.outputs[indices.index + 2 * count]


@rule("SparseReshape", guarantee="inference")
def drop_idle_reshape(node: Node, ctx: Context) -> None:
    """Lookups reshape their ids to a matrix, which most are already."""
    indices, shape, target = node.inputs
    # `tf.shape` of a sparse tensor casts its shape to int32.
    casts = [n.outputs[0] for n in readers(shape.source) if n.op == "Cast" and not n.can_be_fed]
    for old in map(ctx.sizes, [shape, *casts]):
        if old and len(old) == 2 and ctx.sizes(target) in (old, (old[0], -1)):
            ctx.keep_effects(node, [target], [indices, shape])
            node.graph.replace(node, [indices, shape], ignoring=[target])
            return


@rule("Cast", guarantee="inference")
def index_buckets_like_dense_ids(node: Node, ctx: Context) -> None:
    """A bucketized column spells out its indices. Where does that in one kernel of known order."""
    match view(node.inputs[0]):
        case "Transpose", [pair, order] if order.literal == (1, 0) and view(pair)[0] == "Pack":
            coordinates = view(pair)[1]
        case _:
            return
    if len(coordinates) != 2 or pair.node.attrs["axis"] or node.attrs["DstT"] is not DType.INT64:
        return
    rows, columns = coordinates
    for scaled in (reader for reader in readers(columns) if reader.op == "Mul"):
        for ids in readers(scaled.outputs[0]):
            if (found := _numbered_buckets(ids, rows, columns, ctx)) is not None:
                buckets, offsets = found
                b = Builder(node)
                indices = b.Where(b.GreaterEqual(buckets, 0))
                numbered = b.AddV2(buckets, offsets) if offsets.any() else buckets
                node.graph.forward({node: indices, ids: b.GatherNd(numbered, indices)})
                return


def _numbered_buckets(
    ids: Node, rows: Value, columns: Value, ctx: Context
) -> tuple[Value, np.ndarray[tuple[int], np.dtype[np.int32]]] | None:
    """Matches `flatten(buckets) + step * columns`. Returns the buckets and each column's offset."""
    match view(ids.outputs[0]) if ids.op in ("Add", "AddV2") else None:
        case "AddV2", [flat, product] if view(flat)[0] == "Reshape" and view(product)[0] == "Mul":
            (buckets, target), (step, same) = view(flat)[1], view(product)[1]
        case _:
            return None
    dims = ctx.dims(buckets) or ()
    if view(buckets)[0] != "Bucketize" or len(dims) != 2 or target.literal != (-1,):
        return None
    batch, width = dims
    match view(columns):
        case "Tile", [row, repeats] if ctx.sizes(repeats) == (batch,) and isinstance(width, int):
            is_grid = same is columns and row.literal == tuple(range(width))
        case _:
            return None
    match view(_repeated_vector(rows, width, ctx) or columns):
        case "Range", bounds if is_grid and isinstance(step.literal, int):
            if list(map(ctx.sizes, bounds)) == [(0,), (batch,), (1,)]:
                return buckets, np.arange(width, dtype=np.int32) * np.int32(step.literal)
    return None


def _repeated_vector(value: Value, count: int, ctx: Context) -> Value | None:
    """The vector of which `value` has each element `count` times in a row."""
    if ctx.shape(value).rank != 1:
        return None
    value = _before_reshapes(value)
    match view(value):
        case "Tile", [column, repeats] if repeats.literal == (1, count):
            is_column = (ctx.shape(column).dims or ())[1:] == (1,)
            return _before_reshapes(column) if is_column else None
    return value if count == 1 else None


def _before_reshapes(value: Value) -> Value:
    while view(value)[0] in ("Reshape", "ExpandDims"):
        value = view(value)[1][0]
    return value.source

"""Gathers and scatters. Both become the op of that name along one axis, with flat positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from graphrewrite import Declined, DType
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._elementwise import index_type
from graphrewrite.passes.stablehlo._layout import Span, clamped, padded, positions, sliced
from graphrewrite.passes.stablehlo._scalar_functions import combiner
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator
from graphrewrite.passes.stablehlo._views import View
from graphrewrite.runtime.stablehlo.program import Operation

_SCATTERS = {
    "second": "TensorScatterUpdate",
    "add": "TensorScatterAdd",
    "subtract": "TensorScatterSub",
    "maximum": "TensorScatterMax",
    "minimum": "TensorScatterMin",
    "multiply": "UnsortedSegmentProd",
}
_FOR_BOOLS = {"second": "second", "or": "maximum", "and": "minimum"}


def _starts(
    t: Translator, indices: View, vector_axis: int, axes: Sequence[int], batching: Mapping[int, int]
) -> tuple[tuple[Size, ...], dict[int, View]]:
    """The shape of the windows' grid, and for some axes of the operand where each window starts."""
    if vector_axis == indices.rank:
        indices = indices.expanded(vector_axis)
    grid = indices.dims[:vector_axis] + indices.dims[vector_axis + 1 :]
    starts = {
        axis: sliced(t, indices, {vector_axis: Span(at, 1)}).without([vector_axis])
        for at, axis in enumerate(axes)
    }
    for axis, theirs in batching.items():
        starts[axis] = positions(t, grid, theirs - (theirs > vector_axis))
    return grid, starts


def _flat_positions(
    t: Translator,
    x: View,
    grid: Sequence[Size],
    starts: Mapping[int, View],
    lengths: Sequence[Size],
) -> tuple[View, list[int]]:
    """Where each element of each window is, with the axes in `starts` counted as one.

    Its axes are the grid's, and then those of `x` that are returned with it.
    """
    windowed = [axis for axis in starts if lengths[axis] != 1]
    dims = [*grid, *(lengths[axis] for axis in windowed)]
    flat = None
    for axis, start in starts.items():
        index = start.broadcast(dims, range(len(grid)))
        if axis in windowed:
            index = t.map("AddV2", index, positions(t, dims, len(grid) + windowed.index(axis)))
        flat = t.map("AddV2", t.map("Mul", flat, x.dims[axis]), index) if flat else index
    return flat or t.integer(0).broadcast(dims, ()), windowed


def gather(t: Translator, op: Operation, x: View, indices: View, shape: View | None = None) -> View:
    attrs = op.attrs
    lengths = t.elements(shape) if shape else attrs["slice_sizes"]
    batching = dict(
        zip(attrs["operand_batching_dims"], attrs["start_indices_batching_dims"], strict=True)
    )
    grid, starts = _starts(
        t, indices, attrs["index_vector_dim"], attrs["start_index_map"], batching
    )
    # The axis of the result for each of the grid, and for each of `x` that is kept.
    offsets = list(attrs["offset_dims"])
    places = [axis for axis in range(len(grid) + len(offsets)) if axis not in offsets]
    dropped = [*attrs["collapsed_slice_dims"], *batching]
    kept = dict(zip((axis for axis in range(x.rank) if axis not in dropped), offsets, strict=True))
    found = dict(zip(places, grid, strict=True)) | {kept[axis]: lengths[axis] for axis in kept}
    dims = [found[axis] for axis in range(len(found))]
    if 0 in dims:
        return View.of_array(0, x.dtype).broadcast(dims, ())

    spans, varying = {}, {}
    for axis in x.order:
        start = starts.get(axis, t.integer(0))
        if axis not in batching:
            start = clamped(t, start, x.dims[axis] - lengths[axis])
        if start.varying and axis in x.varying:
            varying[axis] = start
        else:
            first = 0 if start.varying else t.elements(start.without(range(start.rank)))[0]
            spans[axis] = Span(first, lengths[axis])
    x = sliced(t, x, spans)
    if not varying:
        return x.broadcast(dims, [kept.get(axis) for axis in range(x.rank)])
    flat, windowed = _flat_positions(t, x, grid, varying, lengths)
    places += [kept[axis] for axis in windowed]
    stored = [axis for axis in x.layout if axis is not None]
    at = min(map(stored.index, varying))
    before, after = stored[:at], [axis for axis in stored[at:] if axis not in varying]
    table = t.grouped(x, [*([a] for a in before), list(varying), *([a] for a in after)])
    value = t.emit("GatherV2", table, t.operand(flat, flat.layout), at)
    middle = [None if axis is None else places[axis] for axis in flat.layout]
    return View.of(value, dims, [*map(kept.get, before), *middle, *map(kept.get, after)])


def scatter(t: Translator, op: Operation, *operands: View) -> View:
    attrs, (region,) = op.attrs, op.regions
    kind = combiner(region) if len(operands) == 3 else None
    kind = _FOR_BOOLS.get(kind or "") if operands[0].dtype is DType.BOOL else kind
    if kind not in _SCATTERS or (
        kind == "subtract" and region.operations[-1].operands != region.arguments
    ):
        raise Declined("it combines its updates in another way than by one arithmetic op")
    x, indices, updates = operands
    if 0 in x.dims or 0 in updates.dims:
        return x
    batching = dict(
        zip(attrs["input_batching_dims"], attrs["scatter_indices_batching_dims"], strict=True)
    )
    axes = attrs["scattered_dims_to_operand_dims"]
    grid, starts = _starts(t, index_type(t, indices), attrs["index_vector_dim"], axes, batching)
    dropped, window_axes = [*attrs["inserted_window_dims"], *batching], attrs["update_window_dims"]
    kept = dict(zip((a for a in range(x.rank) if a not in dropped), window_axes, strict=True))
    lengths = [updates.dims[kept[axis]] if axis in kept else 1 for axis in range(x.rank)]

    fits = [View.of_array(True, DType.BOOL)]
    for axis in axes:
        inside = clamped(t, starts[axis], x.dims[axis] - lengths[axis])
        fits.append(t.map("Equal", starts[axis], t.cast(inside, starts[axis].dtype)))
        starts[axis] = inside
    for axis in (a for a in range(x.rank) if a not in starts and lengths[a] != x.dims[a]):
        starts[axis] = t.integer(0).broadcast(grid, ())
    starts = dict(sorted(starts.items()))
    flat, windowed = _flat_positions(t, x, grid, starts, lengths)
    # XLA skips a window that is not wholly inside. Here it goes to an extra row.
    rows = sizes.product(x.dims[axis] for axis in starts)
    is_inside = functools.reduce(functools.partial(t.map, "LogicalAnd"), fits[1:] or fits)
    flat = t.where(is_inside.broadcast(flat.dims, range(is_inside.rank)), flat, rows)

    rest = [axis for axis in range(x.rank) if axis not in starts]
    leading = [a for a in range(updates.rank) if a not in window_axes] + [kept[a] for a in windowed]
    width, name = sizes.product(x.dims[axis] for axis in rest), _SCATTERS[kind]

    def build(dtype: DType) -> View:
        table = t.wrap(t.grouped(t.cast(x, dtype), [list(starts), rest]), [rows, width])
        table = padded(t, table, View.of_array(0, dtype), [(0, 1), (0, 0)])
        new = t.grouped(t.cast(updates, dtype), [leading, [kept[a] for a in rest if a in kept]])
        if kind == "multiply":
            factors = t.emit(name, new, t.grouped(flat, [range(flat.rank)]), t.size(rows + 1))
            return t.map("Mul", table, View.of(factors, table.dims))
        value = t.emit(name, t.dense(table), t.grouped(flat, [range(flat.rank), []]), new)
        return View.of(value, table.dims)

    y = sliced(t, t.compute(name, x.dtype, build), {0: Span(0, rows)})
    order = [*starts, *rest]
    return View.of(t.flattened(y, [0, 1], [x.dims[axis] for axis in order]), x.dims, order)

"""Constants, and the ops that move elements: broadcasts, reshapes, slices, pads and joins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphrewrite import Declined, DType
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._elementwise import index_type
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator
from graphrewrite.passes.stablehlo._views import MAX_ARRAY_SIZE, View, dtype_of
from graphrewrite.runtime.stablehlo.program import Operation

_MAX_INDEX_LENGTH = 8


class Span(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: Size
    length: Size
    step: int = 1


def constant(t: Translator, op: Operation) -> View:
    if (array := op.attrs.get("value")) is None:
        raise Declined("jaxlib cannot read a constant of its type")
    x = t.constant(array, dtype_of(op.types[0]))
    return x if x.rank else x.broadcast(_result_dims(t, op), ())


def iota(t: Translator, op: Operation, shape: View | None = None) -> View:
    dims = _result_dims(t, op, shape)
    return t.cast(positions(t, dims, op.attrs["iota_dimension"]), dtype_of(op.types[0]))


def positions(t: Translator, dims: Sequence[Size], axis: int) -> View:
    """Each element is its position along an axis, as int32."""
    if isinstance(size := dims[axis], int) and size <= MAX_ARRAY_SIZE:
        return t.constant(np.arange(size), DType.INT32).broadcast(dims, [axis])
    return View.of(t.emit("Range", 0, t.size(size), 1), dims, [axis])


def dimension_size(t: Translator, op: Operation, x: View) -> View:
    return t.integer(x.dims[op.attrs["dimension"]])


def broadcast(t: Translator, op: Operation, x: View, shape: View | None = None) -> View:
    dims, axes = _result_dims(t, op, shape), op.attrs["broadcast_dimensions"]
    may_grow = [
        axis
        for axis in x.varying
        if not isinstance(x.dims[axis], int) and x.dims[axis] != dims[axes[axis]]
    ]
    if may_grow and not t.module.program.has_jax_dimensions:
        grown = [dims[new] if old in may_grow else x.dims[old] for old, new in enumerate(axes)]
        x = View.of(t.emit("BroadcastTo", t.dense(x), t.vector(grown)), grown)
    return x.broadcast(dims, axes)


def transpose(t: Translator, op: Operation, x: View) -> View:
    return x.transposed(op.attrs["permutation"])


def reshape(t: Translator, op: Operation, x: View, shape: View | None = None) -> View:
    return with_dims(t, x, _result_dims(t, op, shape))


def with_dims(t: Translator, x: View, dims: Sequence[Size]) -> View:
    old, new = ([a for a, size in enumerate(each) if size != 1] for each in (x.dims, dims))
    if [x.dims[axis] for axis in old] == [dims[axis] for axis in new]:
        moved = dict(zip(old, new, strict=True))
        return x.broadcast(dims, [moved.get(axis) for axis in range(x.rank)])
    if not x.varying:
        return x.broadcast(dims, [None] * x.rank)
    if (array := _as_array(t, x)) is not None and all(isinstance(size, int) for size in dims):
        return View.of_array(array.reshape(dims), x.dtype)
    return t.wrap(t.flattened(x, range(x.rank), dims), dims)


def _result_dims(t: Translator, op: Operation, shape: View | None = None) -> list[Size]:
    declared = op.types[0].dims or ()
    computed = t.elements(shape) if shape and None in declared else declared
    dims = [b if a is None else a for a, b in zip(declared, computed, strict=True)]
    if None in dims:
        raise Declined("the shape of its result is not known")
    return dims  # type: ignore[return-value]


def _as_array(t: Translator, x: View) -> Any:
    """All elements, if they are known and few."""
    size = sizes.product(x.dims)
    if isinstance(x.stored, np.ndarray) and isinstance(size, int) and 0 < size <= MAX_ARRAY_SIZE:
        return np.broadcast_to(t.arranged(x, range(x.rank)), x.dims)  # type: ignore[arg-type]
    return None


def reverse(t: Translator, op: Operation, x: View) -> View:
    return flipped(t, x, op.attrs["dimensions"])


def flipped(t: Translator, x: View, axes: Sequence[int]) -> View:
    stored = [x.layout.index(axis) for axis in x.varying if axis in axes]

    def build(dtype: DType) -> View:
        operand = t.operand(t.cast(x, dtype), x.layout)
        return View.of(t.emit("ReverseV2", operand, stored), x.dims, x.layout)

    return t.compute("ReverseV2", x.dtype, build) if stored else x


def concatenate(t: Translator, op: Operation, *parts: View) -> View:
    return joined(t, parts, op.attrs["dimension"])


def joined(t: Translator, parts: Sequence[View], axis: int) -> View:
    parts = [x for x in parts if x.dims[axis] != 0] or parts[:1]
    first = max(parts, key=lambda x: len(x.varying))
    if len(parts) == 1:
        return first
    length = sum(x.dims[axis] for x in parts)
    is_short = isinstance(length, int) and length <= _MAX_INDEX_LENGTH and first.rank == 1
    if is_short and first.dtype in sizes.DTYPES and all(map(_has_known_elements, parts)):
        return View.of_array([size for x in parts for size in t.elements(x)], first.dtype)
    arrays = [_as_array(t, x) for x in parts]
    if all(a is not None for a in arrays) and sum(map(np.size, arrays)) <= MAX_ARRAY_SIZE:
        return View.of_array(np.concatenate(arrays, axis), first.dtype)
    order = first.order
    value = t.emit("ConcatV2", [t.dense(x, order) for x in parts], order.index(axis))
    return View.of(value, first.resized(axis, length).dims, order)


def _has_known_elements(x: View) -> bool:
    """Whether those of a vector can be followed without taking a tensor apart."""
    return isinstance(x.dims[0], int) and (not x.varying or isinstance(x.stored, np.ndarray))


# Slices


def static_slice(t: Translator, op: Operation, x: View) -> View:
    bounds = (op.attrs[name] for name in ("start_indices", "limit_indices", "strides"))
    return _between(t, x, *bounds)


def real_dynamic_slice(t: Translator, op: Operation, x: View, *bounds: View) -> View:
    starts, limits, steps = map(t.elements, bounds)
    return _between(t, x, starts, limits, fixed(steps, "its strides"))


def _between(
    t: Translator, x: View, starts: Sequence[Size], limits: Sequence[Size], steps: Sequence[int]
) -> View:
    spans = (
        Span(start, sizes.floor_divide(limit - start + step - 1, step), step)
        for start, limit, step in zip(starts, limits, steps, strict=True)
    )
    return sliced(t, x, dict(enumerate(spans)))


def fixed(given: Sequence[Size], what: str) -> list[int]:
    numbers = [size for size in given if isinstance(size, int)]
    if len(numbers) != len(given):
        raise Declined(f"{what} are not constant")
    return numbers


def dynamic_slice(t: Translator, op: Operation, x: View, *starts: View) -> View:
    lengths = op.attrs["slice_sizes"]
    spans = map(Span, clamped_starts(t, x, starts, lengths), lengths)
    return sliced(t, x, dict(enumerate(spans)))


def clamped_starts(
    t: Translator, x: View, starts: Sequence[View], lengths: Sequence[Size]
) -> list[Size]:
    """XLA moves a window that is out of range until it fits."""
    return [
        t.elements(clamped(t, start, size - length))[0]
        for start, size, length in zip(starts, x.dims, lengths, strict=True)
    ]


def clamped(t: Translator, index: View, last: Size) -> View:
    """Indices between 0 and `last`, as int32."""
    if last == 0:
        return t.integer(0).broadcast(index.dims, ())
    index = index_type(t, index)
    if not index.varying:
        index = View.of_array(
            t.elements(index.without(range(index.rank)))[0], index.dtype
        ).broadcast(index.dims, ())
    return t.cast(t.map("Minimum", t.map("Maximum", index, 0), last), DType.INT32)


def sliced(t: Translator, x: View, spans: Mapping[int, Span]) -> View:
    """The spans lie inside `x`."""
    dims = tuple(spans[axis].length if axis in spans else n for axis, n in enumerate(x.dims))
    cuts = {
        x.layout.index(axis): span
        for axis, span in spans.items()
        if axis in x.layout and span.length != x.dims[axis]
    }
    result = replace(x, dims=dims)
    if not cuts:
        return result
    starts, lengths, steps = zip(
        *(cuts.get(at, Span(0, size)) for at, size in enumerate(x.stored_dims)), strict=True
    )
    limits = [
        a + n * step - step + 1 if n != 0 else a
        for a, n, step in zip(starts, lengths, steps, strict=True)
    ]
    is_static = all(isinstance(n, int) for span in cuts.values() for n in span)
    if is_static and isinstance(x.stored, np.ndarray):
        return replace(result, stored=x.stored[tuple(map(slice, starts, limits, steps))])
    operand, (at, span), *others = t.operand(x, x.layout), *cuts.items()
    if not is_static and not others and span.length == 1:
        value = t.emit("GatherV2", operand, t.size(span.start), at)
        return View.of(value, dims, x.layout[:at] + x.layout[at + 1 :])
    if not is_static and set(steps) == {1}:
        wanted = [n if at in cuts else -1 for at, n in enumerate(lengths)]
        value = t.emit("Slice", operand, t.vector(starts), t.vector(wanted))
    else:
        whole = sum(1 << at for at in range(len(starts)) if at not in cuts)
        ends = [limit if at in cuts else 0 for at, limit in enumerate(limits)]
        bounds = map(t.vector, (starts, ends, steps))
        value = t.emit("StridedSlice", operand, *bounds, begin_mask=whole, end_mask=whole)
    is_inferred = is_static or all(
        isinstance(span.length, int) and set(steps) == {1} for span in cuts.values()
    )
    return replace(result, stored=value if is_inferred else t.reshaped(value, None, lengths))


def dynamic_update_slice(t: Translator, op: Operation, x: View, new: View, *starts: View) -> View:
    return _updated(t, x, new, clamped_starts(t, x, starts, new.dims))


def _updated(t: Translator, x: View, new: View, starts: Sequence[Size]) -> View:
    partial = [axis for axis in range(x.rank) if new.dims[axis] != x.dims[axis]]
    if not partial or 0 in new.dims:
        return x if partial else new
    axis, *others = partial
    start, length = starts[axis], new.dims[axis]
    if others:
        new = _updated(t, sliced(t, x, {axis: Span(start, length)}), new, starts)
    if axis == 0 and length == 1 and not isinstance(start, int):  # As a scan writes its results.

        def build(dtype: DType) -> View:
            whole, row = t.dense(t.cast(x, dtype)), t.dense(t.cast(new, dtype))
            index = t.emit("Reshape", t.size(start), [1, 1])
            return View.of(t.emit("TensorScatterUpdate", whole, index, row), x.dims)

        return t.compute("TensorScatterUpdate", x.dtype, build)
    end = start + length
    before, after = (
        sliced(t, x, {axis: s}) for s in (Span(0, start), Span(end, x.dims[axis] - end))
    )
    result = joined(t, [before, new, after], axis)
    return result if isinstance(start, int) else _with_stated_shape(t, result)


def _with_stated_shape(t: Translator, x: View) -> View:
    """TensorFlow infers no sizes from computed amounts."""
    return replace(x, stored=t.reshaped(x.stored, None, x.stored_dims))


# Pads


def pad(t: Translator, op: Operation, x: View, filler: View, *amounts: View) -> View:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    lows, highs, gaps = map(t.elements, amounts) if amounts else (op.attrs[n] for n in names)
    return padded(t, spread(t, x, filler, gaps), filler, list(zip(lows, highs, strict=True)))


def spread(t: Translator, x: View, filler: View, gaps: Sequence[Size]) -> View:
    """With that many fillers between neighbours, along each axis."""
    for axis, gap in enumerate(gaps):
        if gap != 0 and x.dims[axis] not in (0, 1):
            wide = x.resized(axis, x.dims[axis] * (gap + 1))
            pairs: list[tuple[Size, Size]] = [
                (0, gap * (at == axis + 1)) for at in range(x.rank + 1)
            ]
            rows = with_dims(t, padded(t, x.expanded(axis + 1), filler, pairs), wide.dims)
            x = sliced(t, rows, {axis: Span(0, sizes.maximum(wide.dims[axis] - gap, 0))})
    return x


def padded(t: Translator, x: View, filler: View, pairs: Sequence[tuple[Size, Size]]) -> View:
    """A negative amount removes elements."""
    added = [[sizes.maximum(amount, 0) for amount in pair] for pair in pairs]
    spans = {
        axis: Span(more[0] - low, x.dims[axis] + low + high)
        for axis, ((low, high), more) in enumerate(zip(pairs, added, strict=True))
    }
    dims, order = [size + sum(more) for size, more in zip(x.dims, added, strict=True)], x.order
    is_zero = filler.scalar is not None and repr(filler.scalar) in ("0", "0.0")  # Not -0.0.
    name = "Pad" if is_zero else "PadV2"

    def build(dtype: DType) -> View:
        operands = [t.dense(t.cast(x, dtype), order), t.vector([added[axis] for axis in order])]
        operands += [] if is_zero else [t.operand(t.cast(filler, dtype), [])]
        result = View.of(t.emit(name, *operands), dims, order)
        is_static = all(isinstance(amount, int) for pair in added for amount in pair)
        return result if is_static else _with_stated_shape(t, result)

    grows = any(pair != [0, 0] for pair in added)
    return sliced(t, t.compute(name, x.dtype, build) if grows else x, spans)

"""Reductions, cumulative reductions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from graphrewrite import Declined, DType, Node, Value
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._contractions import window_count, with_padding
from graphrewrite.passes.stablehlo._elementwise import widened
from graphrewrite.passes.stablehlo._layout import (
    Span,
    fixed,
    flipped,
    joined,
    padded,
    sliced,
    spread,
)
from graphrewrite.passes.stablehlo._scalar_functions import arg_extremum, combiner
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator, integers
from graphrewrite.passes.stablehlo._views import View, limits_of
from graphrewrite.runtime.stablehlo.program import Operation, Region

_REDUCTIONS = {
    "add": "Sum",
    "multiply": "Prod",
    "maximum": "Max",
    "minimum": "Min",
    "and": "All",
    "or": "Any",
}
_MAX_UNROLLED = 64  # Elements of a window, each of which takes a slice.


def _reduction(region: Region, x: View) -> str | None:
    name = _REDUCTIONS.get(combiner(region) or "")
    return name if (name in ("All", "Any")) == (x.dtype is DType.BOOL) else None


def _is_neutral(initial: View, name: str | None) -> bool:
    least, greatest = limits_of(initial.dtype)
    neutral = {"Sum": 0, "Prod": 1, "Max": least, "Min": greatest, "All": True, "Any": False}
    return name is not None and bool(initial.scalar == neutral[name])


def _with_initial(
    t: Translator, region: Region, initial: Sequence[View], results: Sequence[View]
) -> Sequence[View]:
    if _is_neutral(initial[0], _reduction(region, results[0])):
        return results
    return t.apply(region, *(x.broadcast(results[0].dims, ()) for x in initial), *results)


def reduce(t: Translator, op: Operation, *operands: View) -> Sequence[View]:
    count, axes, (region,) = len(operands) // 2, op.attrs["dimensions"], op.regions
    xs, initial = _promoted(t, op, operands[:count]), _promoted(t, op, operands[count:])
    kept = [axis for axis in range(xs[0].rank) if axis not in axes]
    dims = [xs[0].dims[axis] for axis in kept]
    if any(xs[0].dims[axis] == 0 for axis in axes):
        return [x.broadcast(dims, ()) for x in initial]
    if name := _reduction(region, xs[0]):
        results = [reduced(t, name, xs[0], axes)]
    elif name := arg_extremum(region):
        x, index = xs
        best = reduced(t, name, x, axes)
        is_best = t.map("Equal", x, best.broadcast(x.dims, kept))
        if x.dtype.is_floating:
            is_best = t.map("LogicalOr", is_best, t.map("NotEqual", x, x))
        candidates = t.where(is_best, index, limits_of(index.dtype)[1])
        results = [best, reduced(t, "Min", candidates, axes)]
    else:
        results = list(xs)
        for axis in axes:
            last = {axis: Span(xs[0].dims[axis] - 1, 1)}
            results = [sliced(t, x, last) for x in _prefixes(t, region, results, axis)]
        results = [x.without(axes) for x in results]
    return _with_initial(t, region, initial, results)


def _promoted(t: Translator, op: Operation, xs: Sequence[View]) -> list[View]:
    """A reduction may compute in a wider type than its operands have."""
    pairs = zip(xs, op.types, strict=True)
    return [t.cast(x, DType[declared.element.upper()]) for x, declared in pairs]


def reduced(t: Translator, name: str, x: View, axes: Sequence[int]) -> View:
    if all(x.dims[axis] == 1 for axis in axes):
        return x.without(axes)
    is_stored = all(axis in x.layout or x.dims[axis] == 1 for axis in axes)
    layout = x.layout if is_stored else x.order
    kept = [axis for axis in range(x.rank) if axis not in axes]
    dims = [x.dims[axis] for axis in kept]
    left = [None if axis is None else kept.index(axis) for axis in layout if axis not in axes]

    def build(dtype: DType) -> View:
        operand = (t.operand if is_stored else t.dense)(t.cast(x, dtype), layout)
        places = [at for at, axis in enumerate(layout) if axis in axes]
        return View.of(t.emit(name, operand, places), dims, left)

    wide = DType.FLOAT32 if x.dtype in (DType.FLOAT16, DType.BFLOAT16) else x.dtype
    return t.cast(t.compute(name, wide, build), x.dtype)


def _prefixes(t: Translator, region: Region, xs: Sequence[View], axis: int) -> Sequence[View]:
    """The cumulative reduction by any associative function, in rounds that double their reach."""
    length = xs[0].dims[axis]

    def combined(t: Translator, xs: Sequence[View], reach: Size) -> list[View]:
        done, earlier, later = (
            [sliced(t, x, {axis: span}) for x in xs]
            for span in (Span(0, reach), Span(0, length - reach), Span(reach, length - reach))
        )
        pairs = zip(done, t.apply(region, *earlier, *later), strict=True)
        return [joined(t, pair, axis) for pair in pairs]

    if isinstance(length, int):
        for step in range(max(length - 1, 0).bit_length()):
            xs = combined(t, xs, 2**step)
        return xs
    return t.loop(
        lambda t, state: t.map("Less", state[0], length),
        lambda t, state: [
            t.map("Mul", state[0], 2),
            *combined(t, state[1:], *t.elements(state[0])),
        ],
        [t.integer(1), *xs],
    )[1:]


class _Window(NamedTuple):
    """How a window moves along one axis."""

    size: Size = 1
    stride: int = 1
    spacing: int = 1  # Of the input's elements.
    dilation: int = 1  # Of the window's.
    low: Size = 0
    high: Size = 0


def _windows(op: Operation, rank: int) -> list[_Window]:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    amounts = integers(op, "padding", 2 * rank, 0)
    return list(map(_Window, *(integers(op, n, rank) for n in names), amounts[::2], amounts[1::2]))


def reduce_window(t: Translator, op: Operation, *operands: View) -> Sequence[View]:
    return _reduce_window(t, op, op.regions[0], operands, _windows(op, operands[0].rank))


def dynamic_reduce_window(t: Translator, op: Operation, *operands: View) -> Sequence[View]:
    count = 2 * len(op.types)
    lengths, *rates, amounts = map(t.elements, operands[count : count + 5])
    steps = (fixed(each, "its strides and dilations") for each in rates)
    windows = list(map(_Window, lengths, *steps, amounts[::2], amounts[1::2]))
    region = (
        op.regions[0]
        if op.regions
        else t.module.program.functions[op.attrs["called_computations"][0]]
    )
    return _reduce_window(t, op, region, operands[:count], windows)


def _reduce_window(
    t: Translator, op: Operation, region: Region, operands: Sequence[View], windows: list[_Window]
) -> Sequence[View]:
    count = len(operands) // 2
    xs, initial = _promoted(t, op, operands[:count]), _promoted(t, op, operands[count:])
    moving = [axis for axis, window in enumerate(windows) if window != _Window()]

    def sliding(t: Translator) -> Sequence[View]:
        return _sliding(t, region, xs, initial, windows)

    if len(moving) == 1 and (window := windows[axis := moving[0]]).size != 1:
        is_reversed = window == _Window(window.size, high=window.size - 1)
        if is_reversed or window == _Window(window.size, low=window.size - 1):
            return t.branch(
                t.map("GreaterEqual", t.integer(window.size), xs[0].dims[axis]),
                lambda t: _with_initial(
                    t, region, initial, _cumulative(t, region, xs, axis, is_reversed)
                ),
                sliding,
            )
    return sliding(t)


def _sliding(
    t: Translator,
    region: Region,
    xs: Sequence[View],
    initial: Sequence[View],
    windows: list[_Window],
) -> Sequence[View]:
    gaps, name = [window.spacing - 1 for window in windows], _reduction(region, xs[0])
    xs = [spread(t, x, filler, gaps) for x, filler in zip(xs, initial, strict=True)]
    windows = [window._replace(spacing=1) for window in windows]
    is_pool = xs[0].dtype.is_floating and _is_neutral(initial[0], name)
    if is_pool and name in ("Sum", "Max", "Min") and (pooled := _pool(t, name, xs[0], windows)):
        return [pooled]
    amounts = [(window.low, window.high) for window in windows]
    xs = [padded(t, x, filler, amounts) for x, filler in zip(xs, initial, strict=True)]
    for axis, window in enumerate(windows):
        xs = _slide(t, region, xs, axis, window)
    return _with_initial(t, region, initial, xs)


def _slide(
    t: Translator, region: Region, xs: Sequence[View], axis: int, window: _Window
) -> Sequence[View]:
    """Along one axis of padded tensors, by combining a slice for each element of the window."""

    def parts(t: Translator, offset: Size) -> list[View]:
        return [sliced(t, x, {axis: _span(xs[0].dims[axis], window, offset)}) for x in xs]

    def step(t: Translator, state: list[View]) -> list[View]:
        combined = t.apply(region, *state[1:], *parts(t, *t.elements(state[0])))
        return [t.map("AddV2", state[0], 1), *combined]

    state = [t.integer(1), *parts(t, 0)]
    if not isinstance(window.size, int) or window.size > _MAX_UNROLLED:
        return t.loop(lambda t, state: t.map("Less", state[0], window.size), step, state)[1:]
    for _ in range(window.size - 1):
        state = step(t, state)
    return state[1:]


def _span(size: Size, window: _Window, offset: Size) -> Span:
    """Where one element of the window lies, for all the window's positions."""
    count = window_count(size, (window.size - 1) * window.dilation + 1, window.stride)
    return Span(offset * window.dilation if count != 0 else 0, count, window.stride)


def _cumulative(
    t: Translator, region: Region, xs: Sequence[View], axis: int, is_reversed: bool
) -> Sequence[View]:
    name = {"Sum": "Cumsum", "Prod": "Cumprod"}.get(_reduction(region, xs[0]) or "")
    if name is None:
        axes = [axis] * is_reversed
        results = _prefixes(t, region, [flipped(t, x, axes) for x in xs], axis)
        return [flipped(t, x, axes) for x in results]
    x = widened(t, xs[0])

    def build(dtype: DType) -> View:
        operand = t.dense(t.cast(x, dtype), x.order)
        value = t.emit(name, operand, x.order.index(axis), reverse=is_reversed)
        return View.of(value, x.dims, x.order)

    return [t.cast(t.compute(name, x.dtype, build), xs[0].dtype)]


def _pool(t: Translator, name: str, x: View, windows: list[_Window]) -> View | None:
    """The axes before the window's become the batch, and those after it the channels."""
    moving = [axis for axis, window in enumerate(windows) if window != _Window()]
    if not moving or not all(isinstance(w.size, int) and w.dilation == 1 for w in windows):
        return None
    order = x.order
    first, last = (pick(map(order.index, moving)) for pick in (min, max))
    if x.rank in (4, 5) and first > 0 and last < x.rank - 1:
        first, last = 1, x.rank - 2
    spatial = order[first : last + 1]
    if len(spatial) > 3 or (len(spatial) == 3 and x.dtype is DType.FLOAT64):
        return None
    groups = [order[:first], *[[]] * (2 - len(spatial)), *([a] for a in spatial), order[last + 1 :]]
    moves = [windows[group[0]] if group else _Window() for group in groups[1:-1]]
    lengths, strides = fixed([w.size for w in moves], "its sizes"), [w.stride for w in moves]
    image = t.wrap(t.grouped(x, groups), [sizes.product(x.dims[a] for a in g) for g in groups])
    image, amounts = widened(t, image), [(w.low, w.high) for w in moves]
    # MaxPool starts from the least finite number. Doubled, that is the -inf of XLA.
    factor = {"Sum": 1, "Max": 1 if _is_bounded_below(x) else 0.5, "Min": -0.5}[name]
    image = image if factor == 1 else t.map("Mul", image, factor)
    filler = View.of_array(0 if name == "Sum" else -math.inf, image.dtype)
    image, padding, counts = with_padding(
        t, image, filler, amounts, lengths, strides, allow_same=name != "Sum"
    )
    pool = ("AvgPool" if name == "Sum" else "MaxPool") + "3D" * (len(spatial) == 3)
    value = t.emit(
        pool, t.dense(image), ksize=[1, *lengths, 1], strides=[1, *strides, 1], padding=padding
    )
    y = View.of(value, [image.dims[0], *counts, image.dims[-1]])
    scale = math.prod(lengths) if name == "Sum" else 1 / factor
    y = t.cast(y if scale == 1 else t.map("Mul", y, scale), x.dtype)
    new = dict(zip(spatial, counts[-len(spatial) :], strict=True))
    dims = [new.get(axis, size) for axis, size in enumerate(x.dims)]
    return View.of(t.flattened(y, range(y.rank), [dims[axis] for axis in order]), dims, order)


def _is_bounded_below(x: View) -> bool:
    """Whether it comes from a ReLU or the like, so that no element is -inf."""
    value = x.stored
    while isinstance(value, Value):
        match value.node:
            case Node("Maximum" | "Minimum" as op, operands):
                bounds = [v.literal for v in operands if isinstance(v.literal, float)]
                if len(bounds) != 1 or not math.isfinite(bounds[0]):
                    return False
                if op == "Maximum":
                    return True
                value = next(v for v in operands if v.literal is None)
            case _:
                return False
    return False


def select_and_scatter(t: Translator, op: Operation, x: View, source: View, initial: View) -> View:
    """The gradient of a pool: each window adds its element of `source` where it selects."""
    select, scatter = op.regions
    windows = _windows(op, x.rank)
    lengths = fixed([window.size for window in windows], "the sizes of its window")
    if combiner(scatter) != "add" or math.prod(lengths) > _MAX_UNROLLED:
        raise Declined("it does not add, or its window is too large")
    amounts = [(window.low, window.high) for window in windows]
    zero, inside = View.of_array(0, source.dtype), View.of_array(True, DType.BOOL)
    wide = padded(t, x, View.of_array(0, x.dtype), amounts)
    is_real = padded(t, inside.broadcast(x.dims, ()), View.of_array(False, DType.BOOL), amounts)
    offsets = [
        dict(enumerate(map(_span, wide.dims, windows, offset)))
        for offset in itertools.product(*map(range, lengths))
    ]
    best, chosen = sliced(t, wide, offsets[0]), t.integer(-1)
    for number, spans in enumerate(offsets):
        part = sliced(t, wide, spans)
        stays = t.map("LogicalAnd", t.map("GreaterEqual", chosen, 0), *t.apply(select, best, part))
        moves = t.map("LogicalAnd", sliced(t, is_real, spans), t.map("LogicalNot", stays))
        best, chosen = t.where(moves, part, best), t.where(moves, number, chosen)
    total = initial.broadcast(x.dims, ())
    for number, spans in enumerate(offsets):
        share = t.where(t.map("Equal", chosen, number), source, zero)
        share = spread(t, share, zero, [window.stride - 1 for window in windows])
        starts = [spans[axis].start - window.low for axis, window in enumerate(windows)]
        around = [(a, n - a - m) for a, n, m in zip(starts, x.dims, share.dims, strict=True)]
        total = t.map("AddV2", total, padded(t, share, zero, around))
    return total

"""Decides whether two series of arrays agree."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from graphrewrite.runtime.worker.messages import Array

# Room for the rounding that builds up when the arithmetic of a deep network is reordered.
_RELATIVE_TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 5e-3,
    "bfloat16": 4e-2,
}
# An output with fewer distinct values than this may be small by mere cancellation, so it takes
# the scale of the other calls, up to this multiple of its own.
_FEW_VALUES = 16
_MAX_SCALE_RATIO = 100
_LARGEST_DENORMAL = float(np.finfo(np.float32).tiny)
_NOISE_MARGIN = 8
_MAX_WIDENING = 200
_COLUMN_MARGIN = 8
# Functions such as tanh and erf err by this many units in the last place of 1, however small their
# result, and their implementations differ.
_FUNCTION_ULPS = 4
# An output that varies little around a large value may err by this share of its range, or else by
# so many units in the last place. A range takes some samples to show.
_RANGE_SHARE, _OFFSET_ULPS, _MIN_SAMPLES = 0.01, 16, 8


@dataclass(frozen=True)
class Tolerance:
    """Floats agree when `|a - b| <= atol + rtol * |a|`. None leaves the choice to the output."""

    rtol: float | None = None
    atol: float | None = None
    # Whether the defaults are tighter for a column that is small, or that varies little.
    by_column: bool = True


@dataclass(frozen=True)
class Agreement:
    """The result of comparing one output over a series of calls."""

    max_absolute_error: float | None
    max_relative_error: float | None
    mismatch: str | None  # The first disagreement, in words.
    call: int  # Where that one is in the series.
    wrong_elements: int


def compare(
    expected: Sequence[Array],
    actual: Sequence[Array],
    tolerance: Tolerance,
    nudged: Sequence[Array] = (),
    variants: Sequence[Sequence[Array]] = (),
    shifted: Sequence[Array] = (),
    *,
    other: str = "B gives",
) -> Agreement:
    """Compares the values that one output took in a series of calls.

    `nudged` is what was expected with inputs that were off in their last bits. Each of `variants`
    is a series that is as right as the expected one, so an element may agree with any of them.
    `shifted` is what was expected with a less exact sigmoid, tanh and erf.
    `other` introduces an actual value in the message.
    """
    magnitudes = [_magnitudes(array) for array in expected]
    overall_scale = _median(np.sort([_median(each) for each in magnitudes if each.size]))
    absolute, relative, mismatches = [], [], []
    wrong_elements = 0
    ranges = _ranges(expected) if tolerance == Tolerance() else None
    for call, (a, b, own) in enumerate(zip(expected, actual, magnitudes, strict=True)):
        scale = _median(own)
        if own.size < _FEW_VALUES:
            scale = min(max(scale, overall_scale), scale * _MAX_SCALE_RATIO)
        noisy = [series[call] for series in (nudged, *variants) if series]
        wrong = _wrong(a, b, scale, tolerance, noisy, nudged[call] if nudged else None, ranges)
        for variant in variants:
            wrong &= _wrong(variant[call], b, scale, tolerance, ranges=ranges)
        if shifted and is_inexact(a) and is_alike(a, b) and is_alike(a, shifted[call]):
            wrong &= ~_is_within_shift(a, b, shifted[call], overall_scale)
        if not is_alike(a, b):
            if wrong.any() or not any(is_alike(variant[call], b) for variant in variants):
                mismatches.append((f"A gives {summary(a)}, {other} {summary(b)}", call))
                wrong_elements += 1
            continue
        if a.dtype != object:
            size, error = _size_and_error(a, b)
            absolute.append(float(error.max(initial=0)))
            with np.errstate(all="ignore"):
                relative.append(float((error[size > 0] / size[size > 0]).max(initial=0)))
        if wrong.any():
            mismatches.append((_first_of(wrong, a, b, other), call))
            wrong_elements += int(wrong.sum())
    mismatch, call = mismatches[0] if mismatches else (None, 0)
    errors = max(absolute, default=None), max(relative, default=None)
    return Agreement(*errors, mismatch, call, wrong_elements)


def emptiness(series: Sequence[Array]) -> str | None:
    """Why agreeing with these values would prove nothing, if so."""
    filled = [array for array in series if array.size]
    if not filled:
        return "empty"
    if all(is_inexact(array) and not np.isfinite(widen(array)).any() for array in filled):
        return "all NaN" if all(np.isnan(widen(a)).all() for a in filled) else "never finite"
    return None


def is_uniform(series: Sequence[Array]) -> bool:
    """Whether all calls gave the same, or the same for each example of their batches."""
    filled = [array for array in series if array.size]
    if all(np.array_equal(array, filled[0]) for array in filled):
        return True
    rows = [np.atleast_1d(array) for array in filled]
    first = rows[0][0]
    return all(each.shape[1:] == np.shape(first) and (each == rows[0][:1]).all() for each in rows)


def nudge(array: Array) -> Array:
    """Moves floats by about their last bit. Whole numbers stay, since they may count or select."""
    if array.dtype.kind != "f":
        return array
    directions = np.random.default_rng(0).choice([-np.inf, np.inf], array.shape)
    moved = np.nextafter(array, directions.astype(array.dtype))
    return np.where(array == np.round(array), array, moved)


def summary(array: Array) -> str:
    """The value of a scalar, or else the dtype and shape."""
    dtype = "string" if array.dtype == object else array.dtype.name
    return f"{dtype} {_element(array[()])}" if array.ndim == 0 else f"{dtype}{list(array.shape)}"


def is_alike(a: Array, b: Array) -> bool:
    """Whether two arrays have the same dtype and shape."""
    return a.dtype == b.dtype and a.shape == b.shape


def _wrong(
    a: Array,
    b: Array,
    scale: float,
    tolerance: Tolerance,
    noisy: Sequence[Array] = (),
    nudged: Array | None = None,
    ranges: Array | None = None,
) -> Array:
    """Which elements of `b` disagree with `a`. `noisy` are other roundings of `a`."""
    if not is_alike(a, b):
        return np.ones(b.shape, bool)
    if not is_inexact(a):
        return np.asarray(a != b)
    size, error = _size_and_error(a, b)
    allowed = _allowed(a, size, scale, tolerance)
    widening = 1.0 if nudged is None else _sensitivity(a, nudged, allowed)
    if tolerance.by_column and tolerance.atol is None and a.size > 1:
        narrow = _allowed(a, size, _column_scales(a, size, scale), tolerance)
        # A column may be small by cancellation, and then has the rounding noise of large values.
        for each in (each for each in noisy if is_alike(a, each)):
            noise = _least_column_maximum(_size_and_error(a, each)[1])
            narrow = np.maximum(narrow, _NOISE_MARGIN * noise)
        allowed = np.minimum(allowed, narrow)
    if ranges is not None and a.size and ranges.shape in ((), a.shape[-1:]):
        noises = [_size_and_error(a, each)[1].max() for each in noisy if is_alike(a, each)]
        rounding = _OFFSET_ULPS * float(ml_dtypes.finfo(a.dtype).eps) * np.maximum(size, scale)
        rounding = np.maximum(rounding, _NOISE_MARGIN * max(noises, default=0.0))
        # What varies by no more than its rounding is a constant, and is judged by its size.
        narrow = np.where(ranges > rounding, np.maximum(_RANGE_SHARE * ranges, rounding), np.inf)
        allowed = np.minimum(allowed, narrow)
    return np.asarray(error > allowed * widening)


def _is_within_shift(a: Array, b: Array, shifted: Array, overall_scale: float) -> Array:
    """It excuses no error that is large for the output, as a logarithm of a sigmoid may have."""
    most = _RELATIVE_TOLERANCES.get(a.dtype.name, 0.0) * overall_scale
    noise = _size_and_error(a, shifted)[1]
    return np.asarray(_size_and_error(a, b)[1] <= np.minimum(_NOISE_MARGIN * noise, most))


def _ranges(series: Sequence[Array]) -> Array | None:
    """How much floats vary over all calls: each column if they have columns, or else all."""
    filled = [array for array in series if array.size]
    if not filled or any(array.dtype.kind != "f" for array in filled):
        return None
    widths = {array.shape[-1] if array.ndim > 1 else 1 for array in filled}
    for width in (*widths, 1) if len(widths) == 1 else (1,):
        tables = [array.reshape(-1, width) for array in filled]
        if sum(map(len, tables)) >= _MIN_SAMPLES:
            highs = [each.max(0, where=np.isfinite(each), initial=-np.inf) for each in tables]
            lows = [each.min(0, where=np.isfinite(each), initial=np.inf) for each in tables]
            return np.squeeze(widen(np.max(highs, 0)) - widen(np.min(lows, 0)))
    return None


def _column_scales(array: Array, size: Array, scale: float) -> Array:
    """For each element, a scale by the smallest of the columns and rows that it lies in."""
    scales = np.full(size.shape, np.inf)
    for largest in _column_maxima(size):
        # Of so many columns with so few values each, one is this much smaller by chance alone.
        chance = largest.size ** (largest.size / size.size)
        scales = np.minimum(scales, _COLUMN_MARGIN * chance * largest)
    unit = min(scale, 1.0)
    usual = _RELATIVE_TOLERANCES.get(array.dtype.name, 1.0)
    least = unit * _FUNCTION_ULPS * float(ml_dtypes.finfo(array.real.dtype).eps) / usual
    return np.where(scales > 0, np.maximum(scales, least), unit)  # Zeros have no scale.


def _column_maxima(array: Array) -> Iterator[Array]:
    """For each axis, the maximum at each of its indices, in a shape that broadcasts."""
    for axis in range(array.ndim):
        yield array.max(tuple(other for other in range(array.ndim) if other != axis), keepdims=True)


def _least_column_maximum(array: Array) -> Array:
    return functools.reduce(np.minimum, _column_maxima(array))


def _allowed(array: Array, size: Array, scale: float | Array, tolerance: Tolerance) -> Array:
    usual = _RELATIVE_TOLERANCES.get(array.dtype.name, 0.0)
    rtol = usual if tolerance.rtol is None else tolerance.rtol
    # Kernels differ in whether they flush denormal numbers to zero.
    denormal = _LARGEST_DENORMAL if rtol and array.dtype == np.float32 else 0.0
    atol = np.maximum(rtol * scale, denormal) if tolerance.atol is None else tolerance.atol
    return atol + rtol * size


def _sensitivity(a: Array, nudged: Array, allowed: Array) -> float:
    """By what factor the tolerance falls short of the noise in A's own arithmetic."""
    if nudged.shape != a.shape:
        return 1.0
    noise = _size_and_error(a, nudged)[1][allowed > 0] / allowed[allowed > 0]
    factor = _NOISE_MARGIN * float(noise.max(initial=0))
    # A larger change is not noise but a discontinuity, such as another branch being taken.
    return factor if 1 < factor <= _MAX_WIDENING else 1.0


def _size_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    """NaN and infinity have no size. Matching them is no error, missing them an infinite one."""
    x, y = widen(a), widen(b)
    with np.errstate(all="ignore"):
        error = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.abs(x - y))
    return np.where(np.isfinite(x), np.abs(x), 0.0), np.where(np.isnan(error), np.inf, error)


def _magnitudes(array: Array) -> Array:
    """Sorted, and each counted once, so that a mask's -1e9 or a ReLU's zeros set no scale."""
    if not is_inexact(array):
        return np.empty(0)
    sizes = np.abs(widen(array)).ravel()
    return np.unique(sizes[np.isfinite(sizes) & (sizes > 0)])


def _median(ascending: Array) -> float:
    return float(ascending[(ascending.size - 1) // 2]) if ascending.size else 0.0


def is_inexact(array: Array) -> bool:
    """Whether the elements are floats of any width, or complex numbers."""
    return "float" in array.dtype.name or array.dtype.kind == "c"


def is_finite(array: Array) -> bool:
    """Whether it holds neither NaN nor infinity."""
    return array.dtype == object or bool(np.isfinite(array).all())


def widen(array: Array) -> Array:
    """The numbers in double precision."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _first_of(wrong: Array, a: Array, b: Array, other: str) -> str:
    index = np.unravel_index(np.argmax(wrong), a.shape)
    values = f"A gives {_element(a[index])}, {other} {_element(b[index])}"
    if a.size == 1:
        return values
    return f"{wrong.sum()} of {a.size} elements differ; at {[int(i) for i in index]} {values}"


def _element(value: object) -> str:
    text = repr(value) if isinstance(value, bytes) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."

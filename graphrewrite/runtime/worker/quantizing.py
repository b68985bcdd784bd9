"""What the quantizers of ONNX and TFLite files have in common. This code runs in the worker."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrewrite.runtime.worker.converters import ConverterInput
from graphrewrite.runtime.worker.messages import Array
from graphrewrite.runtime.worker.sessions import Host

MIN_WEIGHTS = 1024  # Elements. A smaller layer gains nothing alone.
_INT8_MAX = 127
_UINT8_MAX = 255
_GRID_TOLERANCE = 1e-3  # Of a step.
_FLOAT16_TOLERANCE = 2e-6  # Of the largest element. It admits small values of bfloat16.
_SAMPLE = 32


class Method(str, enum.Enum):
    """Where the ranges of int8 activations come from: each call, the feeds, or training."""

    DYNAMIC = "dynamic int8"
    CALIBRATED = "calibrated int8"
    TRAINED = "trained int8"
    FLOAT16 = "float16"

    def __str__(self) -> str:
        return self.value


class Job(NamedTuple):
    """A float file, and how to quantize it."""

    path: str
    method: Method
    folder: Path  # For what `prepare` leaves to `write`.
    calls: Path | None  # A file of pickled calls, to calibrate by.
    source: ConverterInput | None  # What the file was converted from.

    def read_calls(self) -> Iterator[Mapping[str, Array]]:
        assert self.calls
        with self.calls.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


class Layers(NamedTuple):
    """The layers that a method lowers, and the reason for each that it cannot."""

    names: list[str]
    left: dict[str, str]
    only_stored: int = 0  # How many of them get small weights, but compute as before.


class Quantizer(NamedTuple):
    """The functions for one format, which a worker calls."""

    int8_methods: Callable[[Host, str], list[Method]]
    """Those that suit a float file, the best first."""
    prepare: Callable[[Host, Job], Layers]
    write: Callable[[Host, Job, Collection[str], str], None]
    """Writes the file in which these layers stay in float."""
    store_small: Callable[[Host, str, str], None]
    """Copies a file, with each weight in 8 or 16 bits that loses nothing by it."""


class SmallWeights(NamedTuple):
    """The weights `(values - zero) * scales`, with one scale for each index of `axis`, or one."""

    values: Array
    scales: Array | None = None
    axis: int = 0
    zero: int = 0


def rounded_to_int8(weights: Array, axis: int) -> SmallWeights:
    peaks = np.abs(_rows(weights, axis)).max(axis=1)
    return _in_steps(weights, axis, np.where(peaks, peaks, 1) / _INT8_MAX)


def without_loss(weights: Array) -> SmallWeights | None:
    """The form that a weight had before a converter expanded it, or another as exact."""
    if weights.size < MIN_WEIGHTS or not np.isfinite(weights).all():
        return None
    axes = (axis for axis, size in enumerate(weights.shape) if size * 4 < weights.size)
    if found := next(filter(None, (on_grid(weights, axis) for axis in axes)), None):
        return found
    with np.errstate(over="ignore"):
        half = weights.astype(np.float16)
    is_exact = np.abs(half - weights).max() <= _FLOAT16_TOLERANCE * np.abs(weights).max()
    return SmallWeights(half) if is_exact else None


def on_grid(weights: Array, axis: int) -> SmallWeights | None:
    """As int8, if each slice along the axis holds whole multiples of a step of its own."""
    steps = _steps(_rows(weights, axis), _INT8_MAX)
    return None if steps is None else _in_steps(weights, axis, steps)


def on_shifted_grid(weights: Array) -> SmallWeights | None:
    """As int8 with one step for all, and a zero that need not lie in the middle."""
    if (steps := _steps(weights.reshape(1, -1), _UINT8_MAX)) is None:
        return None
    whole = np.rint(weights / steps[0])
    low, high = min(whole.min(), 0), max(whole.max(), 0)
    if high - low > _UINT8_MAX:
        return None
    zero = int(np.clip(0, -_INT8_MAX - 1 - low, _INT8_MAX - high))
    return SmallWeights((whole + zero).astype(np.int8), steps.astype(np.float32), zero=zero)


def owners(nodes: Sequence[tuple[str, bool]]) -> list[str]:
    """For each node's name and whether it is a layer: the last layer so far, or else the first."""
    current = next((name for name, is_layer in nodes if is_layer), "")
    return [current := name if is_layer else current for name, is_layer in nodes]


def _rows(weights: Array, axis: int) -> Array:
    return np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def _in_steps(weights: Array, axis: int, steps: Array) -> SmallWeights:
    axis %= weights.ndim
    steps = steps.astype(np.float32)
    whole = np.rint(weights / steps.reshape(-1, *[1] * (weights.ndim - axis - 1)))
    return SmallWeights(whole.astype(np.int8), steps, axis)


def _steps(rows: Array, most: int) -> Array | None:
    """For each row a step that divides all its elements, of which the largest has up to `most`."""
    if len(rows) > _SAMPLE and _steps(rows[:_SAMPLE], most) is None:  # Most fail at once.
        return None
    peaks = np.abs(rows).max(axis=1).astype(np.float64)
    steps, open_rows = np.ones(len(rows)), np.flatnonzero(peaks)
    for count in range(most, 0, -1):
        fitting = open_rows
        for part in (rows[:, :_SAMPLE], rows):
            scaled = part[fitting] * (count / peaks[fitting, None]).astype(np.float32)
            fitting = fitting[(np.abs(scaled - np.rint(scaled)) < _GRID_TOLERANCE).all(axis=1)]
        steps[fitting] = peaks[fitting] / count
        if not (open_rows := np.setdiff1d(open_rows, fitting, assume_unique=True)).size:
            return steps
    return None

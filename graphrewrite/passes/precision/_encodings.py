"""Encodes a float tensor in fewer bits, a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite import Declined, DType, Tensor
from graphrewrite.ir.storage.weights import Scratch
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.precision._channels import ChannelAxis
from graphrewrite.passes.precision._weights import blocks, normal_range
from graphrewrite.transforms.rounding_error import RoundingError
from graphrewrite.transforms.weight_readers import Need

INT8_MAX = 127
_FLOAT16_TOP = 2**14  # Leaves the most room below it.
_HEADROOM = 2**10  # Elements that are this much smaller than the largest must keep their digits.
_EXACT_INTEGERS = 2**24
_GRID_LEVELS = 256
_GRID_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoded:
    """A tensor as `concat(pieces)` times all `scales`, each of which has at most one long axis."""

    pieces: list[Tensor]
    scales: list[Array]
    error: float  # The largest, relative to the largest element.

    @property
    def nbytes(self) -> int:
        return sum(p.nbytes for p in self.pieces) + sum(s.nbytes for s in self.scales)


def encode(
    tensor: Tensor,
    to: DType,
    channels: ChannelAxis,
    needs: Need,
    scratch: Scratch,
    piece_bytes: float,
) -> Encoded:
    """Encodes a tensor, or raises an EditError that says why `to` cannot hold it."""
    peaks = slice_peaks(tensor, channels.axis)
    peak = float(peaks.max())
    if not np.isfinite(peak):
        raise Declined("it holds infinities or NaNs")
    grid = _levels(tensor) if to is DType.INT8 else None

    def attempt(scales: list[Array]) -> tuple[Encoded, RoundingError]:
        error = RoundingError(needs)
        small = _encoded_blocks(tensor, to, channels, scales, error)
        pieces = [scratch.hold(piece) for piece in _joined(small, piece_bytes)]
        return Encoded(pieces=pieces, scales=scales, error=error.largest), error

    encoded, error = attempt(_scales(peaks, to))
    if grid is not None and encoded.error > _GRID_TOLERANCE:
        steps = min(round(peak / np.diff(np.union1d(grid, 0)).min()), INT8_MAX)
        encoded, error = attempt([np.asarray(peak / steps, peaks.dtype)])
        if encoded.error > _GRID_TOLERANCE:
            raise Declined("it is on a grid of its own already, which int8 would not keep")
    elif error.damaged_axes and to is not DType.BFLOAT16 and Need.EXACT not in needs:
        # An outlier damages only its own channel, and is tamed by a scale across the channels.
        longest = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.shape[axis])
        other = next((a for a in (*error.damaged_axes, *longest) if a != channels.axis), None)
        for share in (1, 0.5):  # An outlier that is alone in its row too is split between the two.
            second, its_error = attempt(
                _scales_for_two_axes(tensor, to, channels.axis, other, share)
            )
            if second.nbytes < tensor.nbytes and not its_error.objection():
                encoded, error = second, its_error
                break
    if 0 < encoded.error < np.inf and peak < _EXACT_INTEGERS and _is_whole(tensor):
        raise Declined(f"it holds whole numbers, which may be ids, and {to} would change them")
    if objection := error.objection():
        raise Declined(f"in {to}, {objection}")
    return encoded


def slice_peaks(tensor: Tensor, axis: int, divisors: Sequence[Array] = ()) -> Array:
    """The largest magnitude in each slice along `axis`, once it is divided."""
    parts = (functools.reduce(np.divide, d, np.abs(b)) for b, d in _blocks_with(tensor, divisors))
    return _along(axis, np.maximum, parts)


def _encoded_blocks(
    tensor: Tensor, to: DType, channels: ChannelAxis, scales: list[Array], error: RoundingError
) -> Iterator[Array]:
    for block, factors in _blocks_with(tensor, scales):
        with np.errstate(all="ignore"):
            scaled = functools.reduce(np.divide, reversed(factors), block)
            if to is DType.INT8:
                scaled = round_to_integers(scaled, channels).clip(-INT8_MAX, INT8_MAX)
            small = scaled.astype(to.numpy)
            restored = functools.reduce(np.multiply, factors, small.astype(block.dtype))
            error.add(block, restored.astype(tensor.dtype.numpy))
        yield small


def _blocks_with(tensor: Tensor, scales: Sequence[Array]) -> Iterator[tuple[Array, list[Array]]]:
    """Each block of rows, with the part of each scale that belongs to it."""
    whole, start = [np.broadcast_to(scale, tensor.shape) for scale in scales], 0
    for block in blocks(tensor):
        yield block, [scale[start : start + len(block)] for scale in whole]
        start += len(block)


def _along(axis: int, reduction: np.ufunc, parts: Iterable[Array]) -> Array:
    """Reduces each slice along `axis` of a tensor that comes in blocks of rows."""
    reduced = (
        reduction.reduce(part, tuple(set(range(part.ndim)) - {axis}), keepdims=True)
        for part in parts
    )
    return np.concatenate(list(reduced)) if axis == 0 else functools.reduce(reduction, reduced)


def _levels(tensor: Tensor) -> Array | None:
    """The values of a tensor that was quantized or clustered in training, or of a mask."""
    levels = np.empty(0)
    for block in blocks(tensor):
        for part in (block.ravel()[: 2 * _GRID_LEVELS], block):  # Most tensors fail at once.
            if len(levels := np.union1d(levels, part)) > _GRID_LEVELS:
                return None
    return levels if tensor.size >= 4 * len(levels) else None


def _is_whole(tensor: Tensor) -> bool:
    return all(np.array_equal(block, np.rint(block)) for block in blocks(tensor))


def _scales(peaks: Array, to: DType) -> list[Array]:
    if to is DType.INT8:
        return [_normal(peaks / INT8_MAX)]
    peak = float(peaks.max())
    lowest, highest = normal_range(to)
    if not peak or lowest * _HEADROOM <= peak <= highest:
        return []
    # A power of two, which adds no rounding of its own, that brings the peak just below 2**15.
    return [_normal(np.asarray(2.0 ** (np.frexp(peak)[1] - 15), peaks.dtype))]


def _scales_for_two_axes(
    tensor: Tensor, to: DType, axis: int, other: int | None, share: float
) -> list[Array]:
    """Scales along `axis`, and along `other` for that share of its slices' orders of magnitude."""
    second = []
    with np.errstate(all="ignore"):
        if other is not None:
            # A geometric mean, unlike a peak, is not set by the few largest slices of `other`.
            logs = (np.log(np.abs(np.where(b, b, 1))) for b in blocks(tensor))
            counts = _along(axis, np.add, (block != 0 for block in blocks(tensor)))
            typical = np.exp(_along(axis, np.add, logs) / np.maximum(counts, 1).astype(np.float32))
            second = [_normal(slice_peaks(tensor, other, [_normal(typical)]) ** share)]
        top = INT8_MAX if to is DType.INT8 else _FLOAT16_TOP
        return [_normal(slice_peaks(tensor, axis, second) / top), *second]


def _normal(scale: Array) -> Array:
    """TensorFlow flushes subnormal numbers to zero."""
    return np.asarray(np.maximum(scale, np.finfo(scale.dtype).tiny))


def round_to_integers(scaled: Array, channels: ChannelAxis) -> Array:
    """Rounds to integers. In a channel that is summed, the errors are made to cancel.

    Activations mostly share a sign, so the errors of a channel would shift its output by their sum.
    The few elements that lie nearest to halfway are therefore rounded the other way.
    """
    if not channels.are_summed:
        return np.rint(scaled)
    moved = np.moveaxis(scaled, channels.axis, 0)
    exact = np.ascontiguousarray(moved).reshape(len(moved), -1)
    rounded = np.rint(exact)
    errors = exact - rounded
    excess = np.rint(errors.sum(axis=1, keepdims=True))
    if most := int(np.abs(excess).max()):
        costs = errors * -np.sign(excess)
        cheap = np.argpartition(costs, most - 1, axis=1)[:, :most]
        rows = np.arange(len(exact))[:, None]
        cheap = cheap[rows, np.argsort(costs[rows, cheap], axis=1)]
        rounded[rows, cheap] += np.sign(excess) * (np.arange(most) < np.abs(excess))
    return np.moveaxis(rounded.reshape(moved.shape), 0, channels.axis)


def _joined(parts: Iterator[Array], most_bytes: float) -> Iterator[Array]:
    """The parts concatenated, in pieces that each end with the part that passes `most_bytes`."""
    pending: list[Array] = []
    for part in parts:
        pending.append(part)
        if sum(each.nbytes for each in pending) >= most_bytes:
            yield np.concatenate(pending)
            pending = []
    if pending:
        yield np.concatenate(pending)

"""Encodes a float tensor in fewer bits, a block of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.storage.weights import Scratch
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array, Tensor
from graphrewrite.passes.precision._channels import ChannelAxis
from graphrewrite.passes.precision._weights import blocks, normal_range

_INT8_MAX = 127
_HEADROOM = 2**10  # Elements that are this much smaller than the largest must keep their digits.
_EXACT_INTEGERS = 2**24
# A tensor is declined if more than this share of its elements above that magnitude become zero.
_MAX_LOST_SHARE, _NEGLIGIBLE = 0.25, 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoded:
    """A tensor as `concat(pieces) * scale`."""

    pieces: list[Tensor]
    scale: Array | None
    error: float  # The largest, relative to the largest element.

    @property
    def scales_rows(self) -> bool:
        """Whether all elements of a row have one scale."""
        return self.scale is None or set(self.scale.shape[1:]) <= {1}

    @property
    def nbytes(self) -> int:
        scales = 0 if self.scale is None else self.scale.nbytes
        return scales + sum(piece.nbytes for piece in self.pieces)


def encode(
    tensor: Tensor, to: DType, channels: ChannelAxis, scratch: Scratch, piece_bytes: float
) -> Encoded:
    """Encodes a tensor, or raises an EditError that says why `to` cannot hold it."""
    peaks = _channel_peaks(tensor, channels.axis)
    peak = float(peaks.max())
    if not np.isfinite(peak):
        raise EditError("it holds infinities or NaNs")
    scale, damage = _scale(peaks, to), _Damage()
    divisors = np.broadcast_to(np.ones((), peaks.dtype) if scale is None else scale, tensor.shape)

    def encoded_blocks() -> Iterator[Array]:
        start = 0
        for block in blocks(tensor):
            divisor, start = divisors[start : start + len(block)], start + len(block)
            with np.errstate(over="ignore"):
                scaled = block / divisor
                small = (_round(scaled, channels) if to is DType.INT8 else scaled).astype(to.numpy)
                restored = (small.astype(block.dtype) * divisor).astype(tensor.dtype.numpy)
                damage.add(block, restored.astype(block.dtype))
            yield small

    pieces = [scratch.hold(piece) for piece in _joined(encoded_blocks(), piece_bytes)]
    if not np.isfinite(damage.error):
        raise EditError(f"its largest elements would become infinite in {to}")
    if damage.error and damage.is_whole and peak < _EXACT_INTEGERS:
        raise EditError(f"it holds whole numbers, which may be ids, and {to} would change them")
    if damage.lost > _MAX_LOST_SHARE * damage.significant:
        raise EditError(f"its elements differ so much in size that many would be zero in {to}")
    return Encoded(pieces=pieces, scale=scale, error=damage.error / (peak or 1))


def _channel_peaks(tensor: Tensor, axis: int) -> Array:
    others = tuple(index for index in range(len(tensor.shape)) if index != axis)
    peaks = (np.abs(block).max(axis=others, keepdims=True) for block in blocks(tensor))
    return np.concatenate(list(peaks)) if axis == 0 else functools.reduce(np.maximum, peaks)


def _scale(peaks: Array, to: DType) -> Array | None:
    tiny = np.finfo(peaks.dtype).tiny  # TensorFlow flushes smaller numbers to zero.
    if to is DType.INT8:
        return np.maximum(peaks / _INT8_MAX, tiny).astype(peaks.dtype)
    peak = float(peaks.max())
    lowest, highest = normal_range(to)
    if not peak or lowest * _HEADROOM <= peak <= highest:
        return None
    # A power of two, which adds no rounding of its own, that brings the peak just below 2**15.
    return np.asarray(max(2.0 ** (np.frexp(peak)[1] - 15), tiny), peaks.dtype)


def _round(scaled: Array, channels: ChannelAxis) -> Array:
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


@dataclass
class _Damage:
    """What an encoding has done to the blocks so far."""

    error: float = 0.0
    significant: int = 0
    lost: int = 0
    is_whole: bool = True

    def add(self, block: Array, restored: Array) -> None:
        significant = np.abs(block) >= _NEGLIGIBLE
        self.error = max(self.error, float(np.abs(restored - block).max()))
        self.significant += int(np.count_nonzero(significant))
        self.lost += int(np.count_nonzero(significant & (restored == 0)))
        self.is_whole = self.is_whole and np.array_equal(block, np.rint(block))

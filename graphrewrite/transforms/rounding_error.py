"""Judges the rounding of a weight by what its readers see, and not by its largest element.

A slice along one axis is all that one input feature, output channel or id has of a weight. Small
weights may belong to a large feature, so each slice is judged against itself.
"""

from __future__ import annotations

import math

import numpy as np

from graphrewrite.ir.types.tensors import Array
from graphrewrite.transforms.weight_readers import Need

_MAX_SLICE_ERROR = 0.1  # Eight bits leave about 0.01 of a normal distribution.
_MAX_ABSOLUTE_ERROR = 2**-4
_MAX_RELATIVE_ERROR = 2**-5
# An element is lost if its error is as large as itself.
_MIN_KEPT_SHARE, _MIN_KEPT_SHARE_OF_SLICE = 0.75, 0.5
_MIN_SAMPLE = 32  # Fewer elements tell nothing of a share or a spread.
_NOISE = 1e-10  # A variance under this share of the mean square is that of a constant.
_CHUNK_SIZE = 2**17  # Bounds the memory of the copies in float64.


class RoundingError:
    """Is given a tensor and its rounded form, in blocks of rows. `slack` widens every limit."""

    def __init__(self, needs: Need, *, slack: float = 1) -> None:
        self._needs, self._slack = needs, slack
        self._largest = self._peak = 0.0
        self._has_inexact_factor = False
        self._total = np.zeros(6)
        self._by_axis: dict[int, Array] = {}  # The sums of each slice, for all axes but the first.
        self._has_damaged_row = False

    def add(self, exact: Array, rounded: Array) -> None:
        exact, rounded = np.atleast_1d(exact), np.atleast_1d(rounded)
        rows = max(1, _CHUNK_SIZE * len(exact) // max(exact.size, 1))
        for start in range(0, len(exact), rows):
            self._add(exact[start : start + rows], rounded[start : start + rows])

    def _add(self, exact: Array, rounded: Array) -> None:
        finite = np.isfinite(exact)
        if not finite.all():
            exact, rounded = np.where(finite, exact, 0), np.where(finite, rounded, 0)
        with np.errstate(all="ignore"):
            exact = exact.astype(np.float64)  # Squares would overflow.
            size, error = np.abs(exact), np.abs(rounded.astype(np.float64) - exact)
            self._largest = max(self._largest, float(error.max(initial=0)))
            self._peak = max(self._peak, float(size.max(initial=0)))
            if Need.RELATIVE in self._needs:
                limit = _MAX_RELATIVE_ERROR * self._slack
                self._has_inexact_factor |= bool((error > limit * size).any())
            nonzero = size > 0
            terms = (finite, nonzero, nonzero & (error >= size), exact, size**2, error**2)
            rows, *others = map(np.stack, zip(*map(_sums_of_slices, terms), strict=True))
        self._total += rows.sum(axis=1)
        self._has_damaged_row |= bool(others) and self._is_damaged(rows)
        for axis, sums in enumerate(others, start=1):
            self._by_axis[axis] = self._by_axis.get(axis, 0) + sums

    @property
    def largest(self) -> float:
        """The largest error, relative to the largest element."""
        return self._largest / (self._peak or 1)

    @property
    def damaged_axes(self) -> list[int]:
        """Those along which some slice is no longer itself."""
        inner = [axis for axis, sums in self._by_axis.items() if self._is_damaged(sums)]
        return [0] * self._has_damaged_row + inner

    def objection(self) -> str | None:
        """Why the rounded form must not take the tensor's place, if it must not."""
        _, nonzero, lost, *_ = self._total
        if not np.isfinite(self._largest):
            return "its largest elements would become infinite"
        if Need.EXACT in self._needs and self._largest:
            return "it is compared, or put on a grid, so any change could move a whole step"
        if nonzero - lost < _MIN_KEPT_SHARE / self._slack * nonzero:
            return "its elements differ so much in size that many would be zero"
        if Need.ABSOLUTE in self._needs and self._largest > _MAX_ABSOLUTE_ERROR * self._slack:
            return "its elements are used one by one, as a mask's are, and would move too far"
        if self._has_inexact_factor:
            return "its elements are used one by one, and the small ones would change too much"
        if self.damaged_axes or self._is_damaged(self._total[:, None]):
            return "the weights of some feature, channel or row would change too much"
        return None

    def _is_damaged(self, sums: Array) -> bool:
        count, nonzero, lost, total, squares, errors = sums
        with np.errstate(all="ignore"):
            # What the elements of a slice have in common may cancel in the reader.
            spread = squares - total**2 / count
            has_spread = (count >= _MIN_SAMPLE) & (spread > _NOISE * squares)
            signal = np.where(has_spread, spread, squares)
            is_noisy = errors > (_MAX_SLICE_ERROR * self._slack) ** 2 * signal
        is_lost = nonzero - lost < _MIN_KEPT_SHARE_OF_SLICE / self._slack * nonzero
        return bool(((is_noisy & (nonzero > 0)) | (is_lost & (nonzero >= _MIN_SAMPLE))).any())


def _sums_of_slices(array: Array) -> list[Array]:
    """For each axis, the sum over all others. It reads the array twice, whatever its rank."""
    table = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    rest, axes = table.sum(1).reshape(array.shape[:-1]), set(range(array.ndim - 1))
    return [*(rest.sum(tuple(axes - {axis})) for axis in range(rest.ndim)), table.sum(0)]

"""How near a model's answers are to the original's, summed up call by call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphrewrite.execution.similarity import Similarity, Thresholds, measure
from graphrewrite.execution.tolerance import Tolerance, compare, is_alike, is_inexact, widen
from graphrewrite.runtime.worker.messages import Array

_BUFFER_SIZE = 2**16  # Elements. Short answers are measured together, as `verify` joins them.
# Without a floor, an output counts as broken beyond this squared error, or share of other labels.
_MAX_ERROR = 0.1


@dataclass(frozen=True, kw_only=True)
class OutputAccuracy:
    """`error` is the squared error relative to the squared values, or the share of other labels.

    It is infinite if a shape differs, or if only one side is finite. `expected_top1` estimates the
    agreement on further rows, from those that come near to changing their class.
    """

    similarity: Similarity
    expected_top1: float | None
    error: float
    max_absolute_error: float | None
    is_within_tolerance: bool

    def shortfall(self, floor: Thresholds) -> str | None:
        """Why the output is not good enough, if it is not."""
        if floor.apply_to(self.similarity):
            return floor.shortfall(self.similarity)
        if self.is_within_tolerance:
            return None
        if math.isinf(self.error):
            return "it has another shape, or is not finite in the same places"
        if floor:
            other = "--min_top1" if floor.min_top1 is None else "--min_cosine"
            return f"it changes, and only {other} would apply to it"
        if self.error <= _MAX_ERROR:
            return None
        if self.similarity.cosine is None and self.similarity.top1 is not None:
            return f"{self.error:.0%} of its labels change"
        return f"it is off by {math.sqrt(self.error):.0%}"

    def has_margin(self, floor: Thresholds, share: float) -> bool:
        """Whether it uses up at most that share of the loss that the floor allows."""
        pairs = ((self.similarity.cosine, floor.min_cosine), (self.expected_top1, floor.min_top1))
        return not self.shortfall(floor) and all(
            1 - value <= share * (1 - least)
            for value, least in pairs
            if value is not None and least is not None
        )


@dataclass(frozen=True)
class Accuracy:
    """The figures of each output, by its key."""

    outputs: Mapping[str, OutputAccuracy]
    calls: int

    @property
    def cosine(self) -> float | None:
        """That of the worst row of any output."""
        values = (each.similarity.cosine for each in self.outputs.values())
        return min((value for value in values if value is not None), default=None)

    @property
    def top1(self) -> float | None:
        values = (each.similarity.top1 for each in self.outputs.values())
        return min((value for value in values if value is not None), default=None)

    @property
    def error(self) -> float:
        return sum(each.error for each in self.outputs.values())

    def shortfalls(self, floor: Thresholds) -> Iterator[str]:
        for key, output in self.outputs.items():
            if reason := output.shortfall(floor):
                yield f"{key}: {reason}"

    def meets(self, floor: Thresholds) -> bool:
        return not any(self.shortfalls(floor))

    def has_margin(self, floor: Thresholds, share: float) -> bool:
        return all(each.has_margin(floor, share) for each in self.outputs.values())


class Tally:
    """Compares the values of one output, and holds only a few of them at a time."""

    def __init__(self, *, is_ranking: bool) -> None:
        self._is_ranking = is_ranking
        self._pending: list[tuple[Array, Array]] = []
        self._cosines: list[float] = []
        self._labels = self._kept = self._at_risk = 0.0
        self._errors = self._squares = 0.0
        self._largest: float | None = None
        self._is_within_tolerance, self._is_comparable = True, True

    def add(self, expected: Array, actual: Array) -> None:
        if sum(a.size for a, _ in self._pending) >= _BUFFER_SIZE:
            self._flush()
        self._pending.append((expected, actual))

    def result(self) -> OutputAccuracy:
        self._flush()
        top1 = expected_top1 = None
        if self._labels:
            top1 = self._kept / self._labels
            expected_top1 = 1 - self._at_risk / self._labels if self._squares else top1
        similarity = Similarity(min(self._cosines, default=None), top1)
        error = self._errors / (self._squares or 1) if self._squares or top1 is None else 1 - top1
        return OutputAccuracy(
            similarity=similarity if self._is_comparable else Similarity(),
            expected_top1=expected_top1,
            error=error if self._is_comparable else math.inf,
            max_absolute_error=self._largest,
            is_within_tolerance=self._is_within_tolerance,
        )

    def _flush(self) -> None:
        pairs, self._pending = self._pending, []
        expected, actual = [a for a, _ in pairs], [b for _, b in pairs]
        agreement = compare(expected, actual, Tolerance())
        self._is_within_tolerance &= not agreement.mismatch
        if (largest := agreement.max_absolute_error) is not None:
            self._largest = max(largest, self._largest or 0)
        if largest == math.inf or not all(map(is_alike, expected, actual)):
            self._is_comparable = False
            return
        similarity = measure(expected, actual, is_ranking=self._is_ranking)
        self._cosines += [similarity.cosine] if similarity.cosine is not None else []
        floats = [(_finite(a), _finite(b)) for a, b in pairs if is_inexact(a) and a.size]
        self._errors += sum(float((np.abs(b - a) ** 2).sum()) for a, b in floats)
        self._squares += sum(float((np.abs(a) ** 2).sum()) for a, _ in floats)
        if similarity.top1 is not None:
            count = sum(a.size // a.shape[-1] for a, _ in floats) or sum(a.size for a in expected)
            self._labels += count
            self._kept += round(similarity.top1 * count)
            self._at_risk += sum(_classes_at_risk(a, b) for a, b in floats)


def _finite(array: Array) -> Array:
    wide = widen(array)
    return np.where(np.isfinite(wide), wide, 0)


def _classes_at_risk(a: Array, b: Array) -> float:
    """Changes of class are too rare to count well. Twice the error, either way, gives four each."""
    moved = ((a + factor * (b - a)).argmax(-1) for factor in (2, -2))
    return sum(int((each != a.argmax(-1)).sum()) for each in moved) / 4

"""Cosine similarity and top-1 agreement, which judge a change that was meant to move values."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite.execution.tolerance import is_alike, is_inexact, widen
from graphrewrite.runtime.worker.messages import Array

# The angle between shorter vectors says little: for a single value it is only the sign.
_MIN_VECTOR_SIZE = 16


@dataclass(frozen=True)
class Similarity:
    """How near two series of arrays are. A measure that does not apply to them is None."""

    cosine: float | None = None  # Of the worst example.
    top1: float | None = None


@dataclass(frozen=True)
class Thresholds:
    """The least similarity that counts as equal. None leaves a measure out."""

    min_cosine: float | None = None
    min_top1: float | None = None

    def __bool__(self) -> bool:
        return self != Thresholds()

    def apply_to(self, similarity: Similarity) -> bool:
        """Whether there is a threshold for any of the measures that an output has."""
        return any(self._checks(similarity))

    def shortfall(self, similarity: Similarity) -> str | None:
        """The first threshold that is missed, in words."""
        for name, value, least in self._checks(similarity):
            if value < least:
                return f"its {name} is {value:.9g}, below {least}"
        return None

    def _checks(self, similarity: Similarity) -> Iterator[tuple[str, float, float]]:
        if similarity.cosine is not None and self.min_cosine is not None:
            yield "cosine similarity", similarity.cosine, self.min_cosine
        if similarity.top1 is not None and self.min_top1 is not None:
            yield "top-1 agreement", similarity.top1, self.min_top1


def measure(
    expected: Sequence[Array], actual: Sequence[Array], *, is_ranking: bool = False
) -> Similarity:
    """Measures the values that one output took in a series of calls.

    Neither measure applies if a shape differs, or if only one side has a NaN or an infinity. With
    `is_ranking`, the ids along the last axis count as a set.
    """
    pairs = list(zip(expected, actual, strict=True))
    if not all(is_alike(a, b) for a, b in pairs):
        return Similarity()
    pairs = [(a, b) for a, b in pairs if a.size]
    if not all(is_inexact(a) for a, _ in pairs):  # These are labels already.
        same = _also_ranked if is_ranking else np.equal
        return Similarity(top1=_share([np.asarray(same(a, b)) for a, b in pairs]))
    pairs = [(widen(a), widen(b)) for a, b in pairs]
    if not all(np.array_equal(_non_finite(a), _non_finite(b), equal_nan=True) for a, b in pairs):
        return Similarity()
    has_classes = all(a.ndim and a.shape[-1] > 1 and a.dtype.kind == "f" for a, _ in pairs)
    return Similarity(
        cosine=_least_cosine(pairs),
        top1=_share([_same_class(a, b) for a, b in pairs]) if has_classes else None,
    )


def _non_finite(array: Array) -> Array:
    return np.where(np.isfinite(array), 0, array)


def _share(matches: Sequence[Array]) -> float | None:
    total = sum(each.size for each in matches)
    return sum(int(each.sum()) for each in matches) / total if total else None


def _also_ranked(a: Array, b: Array) -> Array:
    """For each id of `a`, whether `b` has it in the same row. A repeated id needs its own match."""
    rows = (np.atleast_2d(x).reshape(-1, np.atleast_1d(x).shape[-1]).tolist() for x in (a, b))
    found = sum((Counter(x) & Counter(y)).total() for x, y in zip(*rows, strict=True))
    return np.arange(a.size) < found


def _same_class(a: Array, b: Array) -> Array:
    """Along the last axis, whether the class that `b` picks has the best score in `a`."""
    picked = np.take_along_axis(a, b.argmax(-1)[..., None], -1)[..., 0]
    return np.asarray((picked == a.max(-1)) | np.isnan(picked))


def _least_cosine(pairs: Sequence[tuple[Array, Array]]) -> float | None:
    """Short examples are joined with their neighbours, and short calls with each other."""
    pairs = [(np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0)) for a, b in pairs]
    short = [(a, b) for a, b in pairs if a.size < _MIN_VECTOR_SIZE]
    pairs = [(a, b) for a, b in pairs if a.size >= _MIN_VECTOR_SIZE]
    if short:
        a, b = (
            np.concatenate([each.ravel() for each in side]) for side in zip(*short, strict=True)
        )
        if a.size > 1 or pairs:
            pairs.append((a[None], b[None]))
    return min((float(_cosines(a, b).min()) for a, b in pairs), default=None)


def _cosines(a: Array, b: Array) -> Array:
    """The cosine similarity of each group of examples in one call."""
    # Scaled, since the squares could overflow.
    x, y = (each.reshape(len(each), -1) / (np.abs(each).max() or 1) for each in (a, b))
    group = math.ceil(_MIN_VECTOR_SIZE / x.shape[1])
    starts = np.arange(max(len(x) // group, 1)) * group
    xy, xx, yy = (
        np.add.reduceat((p.conj() * q).real.sum(1), starts) for p, q in ((x, y), (x, x), (y, y))
    )
    norms = np.sqrt(xx * yy)
    # Zeros are similar to zeros, and to nothing else.
    return np.clip(np.divide(xy, norms, out=1.0 * (xx == yy), where=norms > 0), -1, 1)

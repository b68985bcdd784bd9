"""Matches the tensors of two models, by value and by name.

A right rewrite renames tensors, and changes or drops those inside a layer that it fuses. So values
come first: the suspects are the tensors from which the wrong output is computed without passing
through one that both models have. Names only tell what to compare a suspect with.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from graphrewrite.analysis.addresses import Address
from graphrewrite.execution.tolerance import Tolerance, compare, is_alike, is_inexact, widen
from graphrewrite.execution.walks import reachable
from graphrewrite.runtime.worker.messages import Array
from graphrewrite.verification.locating.trace import Trace, magnitude_of

# What to ignore in a name, from least to most. Inlining adds the names of calls, and Keras numbers
# the layers of a second model on from those of the first.
_CALLS = r"(Stateful)?PartitionedCall(_\d+)?/"
_IGNORED = tuple(map(re.compile, ("^", _CALLS, rf"{_CALLS}|(_\d+)+(?=/)")))
_SAMPLE_SIZE = 1024
_MAGNITUDE_RTOL = 0.02  # Only tensors this close in magnitude are worth sorting.
_MAX_DISTANCE = 0.5  # Unrelated tensors are at about 1.4.


class Suspects:
    """The tensors of one model that lead to its wrong output, and that the other model lacks."""

    def __init__(self, ours: Trace, theirs: Trace, tolerance: Tolerance) -> None:
        self.trace, self._theirs, self._tolerance = ours, theirs, tolerance
        self._namesakes = _namesakes(ours, theirs)
        self.is_equal = functools.cache(self._is_equal)
        found = self.before(ours.output)
        self.in_order = [each for each in ours.values if each in found and not self.is_equal(each)]
        self._first = {e for e in self.in_order if all(map(self.is_equal, ours.operands(e)))}

    def before(self, address: Address) -> Collection[Address]:
        """A tensor and those that it is computed from, back to the nearest equal ones."""
        return reachable([address], lambda a: () if self.is_equal(a) else self.trace.operands(a))

    def counterpart(self, address: Address, others: "Suspects") -> Address | None:
        """The other model's suspect that stands for one of these, if any does."""
        if address == self.trace.output:
            return self._theirs.output
        namesake = self._namesakes.get(address)
        if namesake and others.is_equal(namesake):
            namesake = None
        # A name such as `mul_3` may have moved on to another node, so it is not trusted alone.
        if namesake in others._first:
            return namesake
        series, values = self.trace.values[address], self._theirs.values
        alike = (each for each in others.in_order if _are_alike(series, values[each]))
        distances = {each: _distance(series[-1], values[each][-1]) for each in alike}
        for other in sorted(distances, key=lambda each: (distances[each], each != namesake)):
            are_first = address in self._first and other in others._first
            if distances[other] < _MAX_DISTANCE or (
                are_first and _have_the_same_role(address, other)
            ):
                return other
        return namesake

    def _is_equal(self, address: Address) -> bool:
        ours, theirs, tolerance = self.trace, self._theirs, self._tolerance
        if address == ours.output:
            return False
        series, namesake = ours.values[address], self._namesakes.get(address)
        if namesake is None:
            return _has_elements_of(theirs, series, tolerance)
        named = theirs.values[namesake]
        if first_wrong_step(series, named, tolerance) is None:
            return True
        # Behind a bias of zeros, a tensor also equals the one before it in the other model.
        if _are_alike(series, named) and not _has_elements_of(ours, named, tolerance):
            return False
        elements = _flat(series)
        if not is_inexact(elements) or (elements == elements[:1]).all():
            return False  # Masks, labels and zeros are equal to other tensors by chance.
        others = map(theirs.values.__getitem__, theirs.by_size[elements.size])
        return any(first_wrong_step(series, other, tolerance) is None for other in others)


def _has_elements_of(trace: Trace, series: Sequence[Array], tolerance: Tolerance) -> bool:
    """A rewrite may have reshaped or transposed a tensor, or taken it out of its loop."""
    elements = _flat(series)
    is_float = is_inexact(elements)
    magnitude = magnitude_of(series)
    for address in trace.by_size[elements.size]:
        if math.isclose(magnitude, trace.magnitudes[address], rel_tol=_MAGNITUDE_RTOL):
            others = _flat(trace.values[address])
            if _agree(elements, others, tolerance):
                return True
            if is_float and _agree(np.sort(elements), np.sort(others), tolerance):
                return True
    return False


def first_wrong_step(
    ours: Sequence[Array], theirs: Sequence[Array], tolerance: Tolerance
) -> int | None:
    """Where two series of arrays begin to differ, or one of them ends."""
    for step, (x, y) in enumerate(zip(ours, theirs, strict=False)):
        if not _agree(x, y, tolerance):
            return step
    return None if len(ours) == len(theirs) else min(len(ours), len(theirs))


def _namesakes(ours: Trace, theirs: Trace) -> dict[Address, Address]:
    """Tensors that share a name are paired in their order, if both models have as many."""
    found: dict[Address, Address] = {}
    for ignored in _IGNORED:
        mine, others = _by_name(ours, ignored), _by_name(theirs, ignored)
        for name, group in mine.items():
            if len(group) == len(others.get(name, ())):
                for address, namesake in zip(group, others[name], strict=True):
                    found.setdefault(address, namesake)
    return found


def _by_name(trace: Trace, ignored: re.Pattern[str]) -> dict[str, list[Address]]:
    groups = defaultdict(list)
    for address in trace.values:
        groups[ignored.sub("", address.name)].append(address)
    return groups


def _agree(x: Array, y: Array, tolerance: Tolerance) -> bool:
    if not is_alike(x, y):
        return False
    if np.array_equal(x, y):
        return True
    if is_inexact(x) and tolerance.atol is None:  # Most pairs are unrelated, as a sample shows.
        p, q = _sample(x), _sample(y)
        if np.abs(p - q).max() > np.abs(p).max() / 2 > 0:
            return False
    return compare([x], [y], tolerance).mismatch is None


def _have_the_same_role(ours: Address, theirs: Address) -> bool:
    """Whether the same op computes both, or the same ops read them."""
    readers_a, readers_b = ({n.op for n in each.value.consumers} for each in (ours, theirs))
    return ours.value.node.op == theirs.value.node.op or readers_a == readers_b


def _are_alike(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    return len(ours) == len(theirs) and is_alike(ours[-1], theirs[-1])


def _distance(x: Array, y: Array) -> float:
    """How far `y` is from `x`, as a share of the spread of `x`."""
    if not (is_inexact(x) and x.size):
        return math.inf
    p, q = _sample(x), _sample(y)
    spread = np.abs(p - p.mean()).mean()
    return float(np.abs(p - q).mean() / spread) if spread else math.inf


def _sample(array: Array) -> Array:
    positions = np.linspace(0, array.size - 1, min(array.size, _SAMPLE_SIZE), dtype=int)
    return np.nan_to_num(widen(array.flat[positions]), posinf=0, neginf=0)


def _flat(series: Sequence[Array]) -> Array:
    return series[0].ravel() if len(series) == 1 else np.concatenate(series, axis=None)

"""Finds the fewest layers to keep in float, for a floor on accuracy. It is the same for any target.

The rows for choosing rank the layers, and fix a few candidates with ever less error. The held-out
rows only accept or reject those.
"""

import bisect
import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphrewrite import progress
from graphrewrite.display import Table, counted
from graphrewrite.errors import Error
from graphrewrite.execution.similarity import Thresholds
from graphrewrite.measure.accuracy import Accuracy
from graphrewrite.measure.samples import Answerer, Samples

Trial: TypeAlias = Callable[[Sequence[str]], Answerer]
"""Makes the model in which these layers stay in float. It may discard the one before."""

# Of the loss that the floor allows. The worst of further rows is worse than that of those seen.
_SHARE = 0.8
_RANKING_ROWS = 48
_MAX_GROUPS = 100  # More layers are ranked in groups of neighbours.
_LISTED = 20


class OutOfTime(Error):
    """The search was not finished by its deadline."""


@dataclass(frozen=True)
class Choice:
    """The layers that stay in float, each with its reason, and the held-out rows' verdict.

    If the floor cannot be met, it is the choice that came nearest.
    """

    kept: Mapping[str, str]
    accuracy: Accuracy
    is_met: bool


def search(
    layers: Sequence[str],
    trial: Trial,
    samples: Samples,
    floor: Thresholds,
    deadline: float = math.inf,
) -> Choice:
    """If the floor is met, the last trial was that of the choice. It never keeps all layers."""
    size = math.ceil(len(layers) / _MAX_GROUPS) or 1
    groups = [tuple(layers[start : start + size]) for start in range(0, len(layers), size)]

    @functools.lru_cache(maxsize=1)
    def keeping(kept: tuple[str, ...]) -> Answerer:
        if kept and time.monotonic() > deadline:
            raise OutOfTime("the layers could not be ranked in time")
        return trial(kept)

    @functools.cache
    def ranking() -> list[tuple[tuple[str, ...], float]]:
        errors = {}
        for number, group in enumerate(groups, start=1):
            progress.report(f"Ranking the layers by their error: {number} of {len(groups)}")
            others = tuple(layer for layer in layers if layer not in group)
            errors[group] = samples.on_choosing(keeping(others), _RANKING_ROWS).error
        return sorted(errors.items(), key=lambda item: -item[1])

    def worst(count: int) -> dict[str, str]:
        ranked = ranking()[:count] if count else ()
        return {layer: _reason(error) for group, error in ranked for layer in group}

    @functools.cache
    def accuracy_with(count: int) -> Accuracy:
        kept = worst(count)
        progress.report(f"Measuring the accuracy with {counted(len(kept), 'layer')} in float")
        return samples.on_choosing(keeping(tuple(kept)))

    last = max(len(groups) - 1, 0)

    def fewest(start: int, is_good: Callable[[Accuracy], bool]) -> int | None:
        if is_good(accuracy_with(start)):
            return start
        more = range(start + 1, last + 1)
        place = bisect.bisect_left(more, True, key=lambda n: is_good(accuracy_with(n)))
        return more[place] if place < len(more) else None

    found = fewest(0, lambda each: each.has_margin(floor, _SHARE))
    found = fewest(0, lambda each: each.meets(floor)) if found is None else found
    if found is None:
        return Choice(worst(last), accuracy_with(last), is_met=False)
    for rejections in itertools.count(1):
        progress.report("Judging on the held-out rows")
        accuracy = samples.on_held_out(keeping(tuple(worst(found))))
        if accuracy.meets(floor) or found == last:
            break
        # The floor no longer tells the choices apart, since the rows for choosing were too easy.
        bound = accuracy_with(found).error / 2**rejections
        found = fewest(found + 1, functools.partial(_is_within, bound, floor)) or last
    return Choice(worst(found), accuracy, accuracy.meets(floor))


def _is_within(error: float, floor: Thresholds, accuracy: Accuracy) -> bool:
    return accuracy.error <= error and accuracy.meets(floor)


def kept_table(kept: Mapping[str, str]) -> Table:
    rows = [[reason, layer] for layer, reason in kept.items()]
    more = [["", f"and {len(rows) - _LISTED} more, which --json lists"]] if rows[_LISTED:] else []
    return Table(["Stays in float, since", "Layer"], [*rows[:_LISTED], *more], code=[1])


def _reason(error: float) -> str:
    if math.isinf(error):
        return "it alone changes a shape, or makes a value that is not finite"
    return f"it alone moves the answers by {100 * math.sqrt(error):.2g}%"

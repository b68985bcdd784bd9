"""Times models in turns, and tells a gain from noise."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphrewrite.errors import Error
from graphrewrite.execution.options import Options
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Killed, Load, Run, Stopped
from graphrewrite.runtime.worker.process import Worker

Latencies: TypeAlias = list[list[float]]
"""In seconds, for each turn and in it for each request."""

_MIN_TURNS = 6
_TURN_SECONDS = 0.025
_FAR_SLOWER = 3.0
_SCREENING_SECONDS = 0.1
# Two sessions of one model differ by about this much, however many turns they are given.
MIN_GAIN = 1.03
_SIGNIFICANCE = 0.02


class TooSlow(Error):
    """A model is not worth timing."""


@dataclass(frozen=True, eq=False)
class Contender:
    """A model with its requests, in the process that times it."""

    worker: Worker
    load: Load
    runs: Sequence[Run]
    options: Options

    def turn(self) -> list[float]:
        return [
            self._ask(timing.latency, run, self.options.timeout, _TURN_SECONDS, min_calls=1)
            for run in self.runs
        ]

    def warm_up(self, limit: float) -> None:
        """Loads the model and makes each request once, which is when XLA compiles."""
        for run in self.runs:
            self._ask(timing.quickest, run, limit, enough=0, seconds=0)

    def screen(self, rival: Sequence[float], limit: float, setup_seconds: float) -> None:
        """Warms up. Raises `TooSlow` at the first request that is far slower than the rival's.

        A first call may take `setup_seconds` longer, and is not repeated if it is slower still.
        """
        for run, theirs in zip(self.runs, rival, strict=True):
            try:
                ours = self._ask(timing.quickest, run, limit, enough=0, seconds=0)
            except Killed:
                raise
            except Stopped as error:
                raise TooSlow(f"no first answer within {limit:.0f} s") from error
            # The other requests could make up for this one, unless it is slower still.
            bound = theirs * _FAR_SLOWER * len(self.runs)
            if ours <= bound + setup_seconds:
                ours = self._ask(
                    timing.quickest, run, limit, enough=bound, seconds=_SCREENING_SECONDS
                )
            if ours > bound:
                raise TooSlow(f"{ours / theirs:.0f} times as slow as the best")

    def _ask(
        self, function: Callable[..., float], run: Run, limit: float, *args: Any, **keywords: Any
    ) -> float:
        self.worker.configure(self.options.op_libraries, timeout=limit)
        return self.worker.ask(function, self.load, run, *args, **keywords)


def race(
    challenger: Contender, holder: Contender, *others: Contender, turns: int, deadline: float
) -> dict[Contender, Latencies]:
    """Takes turns until it is plain whether the challenger beats the holder, or as many as allowed.

    The order alternates, so that a change in the machine's speed reaches all alike.
    """
    latencies: dict[Contender, Latencies] = {each: [] for each in (challenger, holder, *others)}
    ours, theirs = latencies[challenger], latencies[holder]
    for turn in range(1, turns + 1):
        for each in list(latencies)[:: 1 if turn % 2 else -1]:
            latencies[each].append(each.turn())
        if turn >= _MIN_TURNS and not turn % 2:
            promising = 1 if turn < 2 * _MIN_TURNS else MIN_GAIN
            is_decided = is_faster(ours, than=theirs) or _median_gain(ours, theirs) < promising
            if is_decided or time.monotonic() > deadline:
                break
    return latencies


def is_faster(latencies: Latencies, *, than: Latencies) -> bool:
    """By a sign test on the turns, each of which gives the geometric mean over the requests."""
    turns, wins = len(latencies), sum(gain > 1 for gain in _gains(latencies, than))
    by_chance = sum(math.comb(turns, count) for count in range(wins, turns + 1)) / 2**turns
    return by_chance <= _SIGNIFICANCE and _median_gain(latencies, than) >= MIN_GAIN


def medians(latencies: Latencies) -> tuple[float, ...]:
    """For each request."""
    return tuple(map(statistics.median, zip(*latencies, strict=True)))


def speedups(latencies: Latencies, *, over: Latencies) -> tuple[float, ...]:
    """For each request, the median ratio of two turns that were taken side by side."""
    return medians(_ratios(latencies, over))


def _ratios(latencies: Latencies, other: Latencies) -> Latencies:
    return [
        [b / a for a, b in zip(ours, theirs, strict=True)]
        for ours, theirs in zip(latencies, other, strict=True)
    ]


def _gains(latencies: Latencies, other: Latencies) -> list[float]:
    return list(map(statistics.geometric_mean, _ratios(latencies, other)))


def _median_gain(latencies: Latencies, other: Latencies) -> float:
    return statistics.median(_gains(latencies, other))

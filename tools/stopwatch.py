"""The one way in which the benchmarks time anything.

Contestants take turns, and who goes first rotates, so that a change in the machine's speed reaches
all alike. A figure is the median over the turns, and a ratio the median over pairs from one turn.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]


class Failure(Exception):
    """The work that was to be timed failed."""


class Time(NamedTuple):
    """In seconds. `cpu` counts all threads, and the child processes that were waited for."""

    wall: float
    cpu: float


def timed(work: Callable[[], object]) -> Time:
    wall, cpu = time.perf_counter(), _cpu_seconds()
    _result = work()  # Freeing it is no part of the time.
    return Time(time.perf_counter() - wall, _cpu_seconds() - cpu)


def per_call(call: Callable[[], object], seconds: float, *, least: int = 3) -> Time:
    """One turn of a short call: its median wall time and its mean CPU time."""
    call()  # Another contestant has had the caches since the last turn.
    walls, cpu, end = [], _cpu_seconds(), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(walls) < least:
        call()
        walls.append(time.perf_counter() - start)
    return Time(statistics.median(walls), (_cpu_seconds() - cpu) / len(walls))


def in_turns(
    contestants: Sequence[Callable[[], Time]], turns: int, *, warm_up: bool = True
) -> list[list[Time]]:
    """The times of each contestant, turn by turn."""
    times = [[] for _ in contestants]
    for turn in range(turns + warm_up):
        for index in rotated(range(len(contestants)), turn):
            times[index].append(contestants[index]())
    return [own[warm_up:] for own in times]


def race(works: Sequence[Callable[[], object]], turns: int) -> list[list[Time]]:
    """`in_turns` for work that is done once in a turn."""
    return in_turns([lambda work=work: timed(work) for work in works], turns)


def medians(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median wall time of each piece of work."""
    return [median(times).wall for times in race(works, rounds)]


def median(times: Sequence[Time]) -> Time:
    return Time(*map(statistics.median, zip(*times, strict=True)))


def ratio(ours: Sequence[Time], theirs: Sequence[Time]) -> Time:
    """How many times as long the first took, by each clock."""
    pairs = zip(ours, theirs, strict=True)
    return median([Time(a.wall / b.wall, a.cpu / max(b.cpu, 1e-6)) for a, b in pairs])


def rotated(items: Sequence, steps: int) -> list:
    return [*items[steps % len(items) :], *items[: steps % len(items)]]


def python_in(checkout: Path = CHECKOUT) -> dict:
    """The keywords for a Python process that imports graphrewrite from a checkout.

    It may cache bytecode, which an installed package has.
    """
    environment = {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    return {"cwd": checkout, "env": os.environ | environment, "text": True}


def run_python(*words: object, checkout: Path = CHECKOUT, allowed: Sequence[int] = (0,)) -> str:
    """What a Python process prints. Raises `Failure` unless its exit status is allowed."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, **python_in(checkout))
    if done.returncode not in allowed:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise Failure(f"exit status {done.returncode}: {last_line[:300]}")
    return done.stdout


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime

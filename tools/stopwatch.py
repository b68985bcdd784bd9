"""Timing for the small benchmarks."""

import os
import statistics
import subprocess
import time


def medians(works, rounds):
    """The median seconds of each piece of work, run in turns after one warm-up."""
    times = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def process(*words):
    """A command as a piece of work. It may cache bytecode, which an installed package has."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return lambda: subprocess.run(words, check=True, capture_output=True, env=environment)

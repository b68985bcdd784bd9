"""Finds the value at which a dropout rate that is an input drops nothing."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.planning.trials import TrialRunner
from graphrewrite.execution.tolerance import Tolerance, compare
from graphrewrite.runtime.worker.messages import Rejected


def deterministic_rates(
    trials: TrialRunner, calls: Sequence[Inputs], given: Collection[str]
) -> Inputs:
    """Values for scalar inputs that make a random model deterministic, if there are such."""
    rates = [
        name
        for name, value in calls[0].items()
        if name not in given and all(c[name].ndim == 0 for c in calls) and value.dtype.kind == "f"
    ]
    if not rates or _distinct_values(trials, calls):
        return {}
    groups = dict.fromkeys([*((name,) for name in rates), tuple(rates)])
    best, best_variety = {}, 0
    for names, level in itertools.product(groups, (1, 0)):
        held = {name: np.full((), level, calls[0][name].dtype) for name in names}
        # The other end of the range repeats too, but only because it drops everything.
        variety = _distinct_values(trials, [call | held for call in calls])
        if variety > best_variety:
            best, best_variety = held, variety
    return best


def _distinct_values(trials: TrialRunner, calls: Sequence[Inputs]) -> int:
    """How many distinct values the calls give; none unless each gives the same every time."""
    values = set()
    for call in calls:
        try:
            first, second = trials.run(call), trials.run(call)
        except Rejected:
            return 0
        for a, b in zip(first, second, strict=True):
            if compare([a], [b], Tolerance(by_column=False)).mismatch:
                return 0
            values.update(a[a == a][:4096].tolist())
    return len(values)

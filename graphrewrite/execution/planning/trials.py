"""Runs one entry of the loaded model, and keeps track of the branches that it takes."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.planning import branches
from graphrewrite.execution.planning.branches import Arm, BranchPoint
from graphrewrite.execution.planning.tables import Table
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.runtime.worker.messages import (
    Array,
    Cancelled,
    Crashed,
    Killed,
    Load,
    Rejected,
    Run,
    Stopped,
)
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

# A trial that takes this much longer than the slowest before it is taken for an endless loop.
_HANG_FACTOR = 10
_MIN_TIME_LIMIT = 2.0
# An input may set the size of a result, so a huge one is allowed only if the first was large.
_HUGE_ELEMENTS, _MAX_GROWTH = 2**25, 8


@dataclass(frozen=True)
class ProbedCopy:
    """A copy of a model that records its branches, and the rows that it reads of tables."""

    load: Load
    reading: Run
    branch_points: list[BranchPoint]
    tables: list[Table]


class TrialRunner:
    """Tries inputs on the model that the worker has loaded, rejecting those that hang or crash."""

    def __init__(
        self, worker: Worker, load: Load, entry: Entry, scope: Scope, probes: ProbedCopy | None
    ) -> None:
        self._worker = worker
        self._load = load
        self._entry = entry
        self._scope = scope
        self._probes = probes
        branch_points = probes.branch_points if probes else ()
        self._branch_points = [
            f for f in branch_points if not f.is_fixed and any(n in scope.nodes for n in f.nodes)
        ]
        self._slowest = 0.0
        self._max_elements: int | None = None
        self.hangs = self.crashes = 0
        self.is_random = scope.is_random
        self.last_arms: set[Arm] = set()  # Of the last run that ended well.
        self.last_keys: Array = np.empty(0, np.int64)  # All that the probes recorded in it.
        self.reached: set[Arm] = set()  # By the calls that the search has kept.

    @functools.cached_property
    def boundaries(self) -> list[Any]:
        """The constants that decide which branches are taken."""
        return branches.boundaries(self._branch_points, self._scope)

    def run(self, inputs: Inputs, *, unlimited: bool = False) -> list[Array]:
        """The outputs of one call. If `unlimited`, only the worker's own time limit applies."""
        time_limit = None if unlimited else self._time_limit()
        request = replace(
            self._entry.request(inputs),
            time_limit=time_limit,
            max_elements=None if unlimited else self._max_elements,
        )
        start = time.monotonic()
        try:
            outputs = self._worker.ask(Host.run, request)
        except (Crashed, Stopped) as error:
            if isinstance(error, Crashed | Killed):
                self.crashes += 1
            elif self._slowest and not unlimited:  # A kernel cannot be cancelled.
                self.hangs += 1
            else:
                raise
            self._worker.ask(Host.load, self._load)
            raise Rejected(str(error)) from None
        except Cancelled:
            self.hangs += 1
            self._read_probes()
            raise Cancelled(
                f"it was still running after {time_limit or 0:.3g} s; see --timeout"
            ) from None
        except Rejected:
            self._read_probes()
            raise
        self._slowest = max(self._slowest, time.monotonic() - start)
        size = sum(output.size for output in outputs)
        self._max_elements = self._max_elements or max(_HUGE_ELEMENTS, _MAX_GROWTH * size)
        if self._probes:
            self.last_keys = self._read_probes()
            self.last_arms = branches.taken(self.last_keys, self._probes.branch_points)
        return outputs

    def has_branches_left(self) -> bool:
        """Whether an input might reach an arm that no kept call has."""
        return any(
            (point, arm) not in self.reached for point in self._branch_points for arm in point.arms
        )

    def _time_limit(self) -> float | None:
        limit = self._worker.timeout
        if not self._scope.has_loops:
            # Once one input has worked, a larger one is not worth running into the time limit.
            return limit / 2 if self._slowest else None
        # Until a run has ended, a slow model looks like an endless one, so each gets longer.
        if not self._slowest:
            return min(limit / 8 * 2**self.hangs, limit / 2)
        return min(max(self._slowest * _HANG_FACTOR, _MIN_TIME_LIMIT), limit / 2)

    def _read_probes(self) -> Array:
        if self._probes is None:
            return self.last_keys
        [keys] = self._worker.ask(Host.run, self._probes.reading)
        return keys

"""Runs one entry of the loaded model, and keeps track of the branches that it takes."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.planning import branches
from graphrewrite.execution.planning.branches import Arm, BranchPoint
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.runtime.worker.messages import Array, Cancelled, Load, Rejected, Run
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

# A trial that takes this much longer than the slowest before it is taken for an endless loop.
_HANG_FACTOR = 10
_MIN_TIME_LIMIT = 2.0


@dataclass(frozen=True)
class ProbedCopy:
    """A copy of a model that records its branches."""

    load: Load
    reading: Run
    branch_points: list[BranchPoint]


class TrialRunner:
    """Tries inputs on the model that the worker has loaded, cancelling calls that hang."""

    def __init__(
        self, worker: Worker, entry: Entry, scope: Scope, probes: ProbedCopy | None
    ) -> None:
        self._worker = worker
        self._entry = entry
        self._scope = scope
        self._probes = probes
        branch_points = probes.branch_points if probes else ()
        self._branch_points = [
            f for f in branch_points if not f.is_fixed and any(n in scope.nodes for n in f.nodes)
        ]
        self._slowest = 0.0
        self.hangs = 0
        self.is_random = scope.is_random
        self.last_arms: set[Arm] = set()  # Of the last run that ended well.
        self.reached: set[Arm] = set()  # By the calls that the search has kept.

    @functools.cached_property
    def boundaries(self) -> list[Any]:
        """The constants that decide which branches are taken."""
        return branches.boundaries(self._branch_points, self._scope)

    def run(self, inputs: Inputs, *, unlimited: bool = False) -> list[Array]:
        """The outputs of one call. If `unlimited`, only the worker's own time limit applies."""
        time_limit = None if unlimited else self._time_limit()
        start = time.monotonic()
        try:
            outputs = self._worker.ask(
                Host.run, replace(self._entry.request(inputs), time_limit=time_limit)
            )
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
        self.last_arms = self._read_probes()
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

    def _read_probes(self) -> set[Arm]:
        if self._probes is None:
            return set()
        [keys] = self._worker.ask(Host.run, self._probes.reading)
        return branches.taken(keys, self._probes.branch_points)

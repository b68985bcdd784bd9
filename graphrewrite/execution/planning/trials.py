"""Runs one entry of the loaded model, and keeps track of the branches that it takes."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.planning import branches
from graphrewrite.execution.planning.branches import Arm, Fork
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.runtime.worker.messages import Array, Cancelled, Load, Rejected, Run
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

# A trial that takes this much longer than the slowest before it is taken for an endless loop.
_PATIENCE_FACTOR = 10
_MIN_PATIENCE = 2.0


@dataclass(frozen=True)
class Probes:
    """A copy of a model that records its branches."""

    load: Load
    reading: Run
    forks: list[Fork]


class Trials:
    def __init__(self, worker: Worker, entry: Entry, scope: Scope, probes: Probes | None) -> None:
        self._worker = worker
        self._entry = entry
        self._scope = scope
        self._probes = probes
        forks = probes.forks if probes else ()
        self._forks = [
            f for f in forks if not f.is_fixed and any(n in scope.nodes for n in f.nodes)
        ]
        self._slowest = 0.0
        self.hangs = 0
        self.is_random = scope.is_random
        self.last_arms: set[Arm] = set()  # Of the last run that ended well.
        self.reached: set[Arm] = set()  # By the calls that are kept; their chooser adds to it.

    @functools.cached_property
    def landmarks(self) -> list[Any]:
        return branches.landmarks(self._forks, self._scope)

    def run(self, inputs: Inputs, *, patiently: bool = False) -> list[Array]:
        patience = None if patiently else self._patience()
        start = time.monotonic()
        try:
            outputs = self._worker.ask(
                Host.run, replace(self._entry.request(inputs), patience=patience)
            )
        except Cancelled:
            self.hangs += 1
            self._read_probes()
            raise Cancelled(
                f"it was still running after {patience or 0:.3g} s; see --timeout"
            ) from None
        except Rejected:
            self._read_probes()
            raise
        self._slowest = max(self._slowest, time.monotonic() - start)
        self.last_arms = self._read_probes()
        return outputs

    def has_branches_left(self) -> bool:
        return any((fork, arm) not in self.reached for fork in self._forks for arm in fork.arms)

    def _patience(self) -> float | None:
        limit = self._worker.timeout
        if not self._scope.has_loops:
            # Once one input has worked, a larger one is not worth running into the time limit.
            return limit / 2 if self._slowest else None
        # Until a run has ended, a slow model looks like an endless one, so each gets longer.
        if not self._slowest:
            return min(limit / 8 * 2**self.hangs, limit / 2)
        return min(max(self._slowest * _PATIENCE_FACTOR, _MIN_PATIENCE), limit / 2)

    def _read_probes(self) -> set[Arm]:
        if self._probes is None:
            return set()
        [keys] = self._worker.ask(Host.run, self._probes.reading)
        return branches.taken(keys, self._probes.forks)

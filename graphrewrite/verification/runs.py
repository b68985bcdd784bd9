"""Makes the planned calls on a model through one loader, and records the results."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphrewrite.execution.planning.planner import PlannedCall
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import nudge
from graphrewrite.runtime.worker.messages import Array, Crashed, Killed, Load, Loader, Rejected
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

# Larger variables are compared after the last call only.
_WATCHED_ELEMENTS = 2**16
_MAX_LOST_CALLS = 4


class Quantity(NamedTuple):
    """An output of an entry, or (without one) a variable."""

    entry: int | None
    name: str


@dataclass
class Record:
    """What one sequence of calls gave, by the number of the step."""

    values: dict[Quantity, dict[int, Array]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    succeeded: set[int] = field(default_factory=set)
    errors: dict[int, Rejected] = field(default_factory=dict)

    def steps_of(self, quantity: Quantity) -> set[int]:
        """The steps that gave a value for a quantity."""
        return set(self.values.get(quantity, ()))


@dataclass
class Baseline:
    """The runs of A through one loader. Those after the second are made to explain a mismatch."""

    load: Load
    first: Record
    repeats: list[Record]
    nudged: Record | None = None  # With inputs that are off in their last bit.
    shifted: Record | None = None  # With functions that are off by the last bit of 1.
    variants: list[Record] = field(default_factory=list)  # Of copies that round differently.


class _CrashedInCall(Exception):
    def __init__(self, step: int, cause: Crashed | Killed) -> None:
        self.step, self.cause = step, cause


@dataclass(frozen=True)
class Runner:
    """Makes the same calls on any model."""

    steps: Sequence[PlannedCall]
    worker: Worker
    variables: Mapping[str, bool] = field(default_factory=dict)  # See `updated_variables`.
    lost: dict[int, str] = field(default_factory=dict)  # The steps that A crashed in, and how.

    def baseline(self, stage: Stage, loader: Loader) -> Baseline:
        """Runs a model twice, with soft placement only if that helps. Raises `Rejected`.

        A call that crashes is left out from then on, for every model.
        """
        while True:
            try:
                return self._baseline(stage, loader)
            except _CrashedInCall as crash:
                if len(self.lost) >= min(_MAX_LOST_CALLS, len(self.steps) - 1):
                    raise crash.cause from None
                self.lost[crash.step] = str(crash.cause)

    def _baseline(self, stage: Stage, loader: Loader) -> Baseline:
        strict, soft = (stage.load(loader, soft_placement=each) for each in (False, True))
        may_be_softened = loader is not Loader.OBJECTS and stage.names_devices
        try:
            load, first = strict, self._run(stage, strict)
        except Rejected:
            if not may_be_softened:
                raise
            load, first = soft, self._run(stage, soft)
        if load is strict and first.errors and may_be_softened:
            softly = self._run(stage, soft)
            if len(softly.errors) < len(first.errors):
                load, first = soft, softly
        reload = stage.whole.is_random or stage.serving.has_state or bool(first.errors)
        return Baseline(load, first, [self._run(stage, load, reload=reload)])

    def run(self, stage: Stage, load: Load, *, nudged: bool = False) -> Record:
        """Makes the calls that the loader can make. Raises `Rejected` if loading fails."""
        try:
            return self._run(stage, load, nudged=nudged)
        except _CrashedInCall as crash:
            raise crash.cause from None

    def _run(
        self, stage: Stage, load: Load, *, reload: bool = True, nudged: bool = False
    ) -> Record:
        record = Record()
        self.worker.activity = f"loading {stage.name} through {load.loader.title}"
        if reload:
            self.worker.ask(Host.load, load)
        for step, (index, inputs) in enumerate(self.steps):
            entry = stage.entries[index]
            needs_session = entry.signature is None or entry.is_batch_of_requests(inputs)
            if step in self.lost or (needs_session and load.loader is Loader.OBJECTS):
                continue
            self.worker.activity = f"running {entry.name} of {stage.name}"
            fed = {name: nudge(value) for name, value in inputs.items()} if nudged else inputs
            try:
                outputs = self.worker.ask(Host.run, entry.request(fed))
            except Rejected as error:
                record.errors[step] = error
                continue
            except (Crashed, Killed) as error:
                raise _CrashedInCall(step, error) from None
            record.succeeded.add(step)
            for name, value in zip(entry.outputs, outputs, strict=True):
                record.values[Quantity(index, name)][step] = value
            if load.loader is not Loader.OBJECTS:
                self._read_variables(record, step)
        return record

    def _read_variables(self, record: Record, step: int) -> None:
        for name, is_small in self.variables.items():
            if is_small or step == len(self.steps) - 1:
                with contextlib.suppress(Rejected):  # It may not have a value yet.
                    value = self.worker.ask(Host.read_variable, name)
                    record.values[Quantity(None, name)][step] = value


def updated_variables(a: Stage, b: Stage) -> dict[str, bool]:
    """The variables that both models have and either one writes, and whether each is small."""
    updated = (*a.serving.updated_variables, *b.serving.updated_variables)
    return {
        node.name: (node.attrs["shape"].size or 0) <= _WATCHED_ELEMENTS
        for node in sorted(updated, key=lambda node: node.name)
        if a.variable(node.name) and b.variable(node.name)
    }

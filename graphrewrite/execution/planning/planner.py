"""Decides which calls to make, by trying inputs on A."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.inputs.composites import find_composites
from graphrewrite.execution.inputs.domains import Domain
from graphrewrite.execution.inputs.infer_domains import DomainInference
from graphrewrite.execution.inputs.recipes import InputGenerator, Inputs
from graphrewrite.execution.planning import branches
from graphrewrite.execution.planning.branches import Arm, BranchPoint
from graphrewrite.execution.planning.dropout import deterministic_rates
from graphrewrite.execution.planning.input_search import InputSearch
from graphrewrite.execution.planning.probes import (
    assert_input_covers_filter,
    finish,
    shrinking_convolutions,
)
from graphrewrite.execution.planning.trials import ProbedCopy, TrialRunner
from graphrewrite.execution.staging.copies import counterpart, reopened
from graphrewrite.execution.staging.scope import Scope, optional_inputs, value_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime.worker.messages import Load, Loader, Rejected
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.writers.saving import save

_MIN_CALLS = 3


class PlannedCall(NamedTuple):
    """The index of an entry in its stage, and the inputs to call it with."""

    entry: int
    inputs: Inputs


@dataclass
class Plan:
    """The calls to make, in order, and what they leave untested."""

    steps: list[PlannedCall] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Planner:
    """Finds calls for the entries of a stage. `feeds` holds the user's, by the entry's name."""

    def __init__(
        self, stage: Stage, worker: Worker, feeds: Mapping[str, list[Inputs]], seed: int
    ) -> None:
        self._stage = stage
        self._worker = worker
        self._feeds = feeds
        self._seed = seed
        self._scopes = [Scope.of(stage.model, [entry]) for entry in stage.entries]
        self._plan = Plan()

    def plan(self, loaders: Sequence[Loader], folder: Path, *, has_state: bool) -> Plan:
        """Tries the copy with probes first, then each loader for the entries that are left."""
        plan, entries = self._plan, self._stage.entries
        branch_points = branches.find_branch_points(self._stage.serving)
        loads = [self._stage.load(loader, soft_placement=True) for loader in loaders]
        in_session = [load for load in loads if load.loader is not Loader.OBJECTS]
        probes = self._probed_copy(branch_points, in_session[-1], folder) if in_session else None
        calls: dict[int, list[Inputs]] = {}
        errors: dict[int, Rejected] = {}
        if probes:
            calls |= self._find_all_calls(probes.load, probes, range(len(entries)), {})
        is_observed = probes is not None and len(calls) == len(entries)
        for load in loads:
            left = [index for index in range(len(entries)) if index not in calls]
            if load.loader is Loader.OBJECTS:
                left = [index for index in left if entries[index].signature is not None]
            calls |= self._find_all_calls(load, None, left, errors)
        for error in dict.fromkeys(str(errors[i]) for i in errors if i not in calls):
            names = [entries[i].name for i in errors if i not in calls and str(errors[i]) == error]
            plan.obstacles.append(f"A cannot run {_listed(names)}: {error}")
        plan.steps = list(self._sequence(dict(sorted(calls.items())), has_state))
        if probes and branch_points and is_observed:
            plan.unreached = self._unreached(probes, reload=has_state)
        elif branch_points and not plan.obstacles:
            plan.notes.append("It could not be observed which branches the inputs reached")
        return plan

    def first_call(self, load: Load, *, batch: int) -> Inputs:
        """Loads the model, and finds inputs on which its first entry runs, or raises `Rejected`.

        They have the batch size `batch` unless the feeds or the model demand another. Inputs with
        a default are left out where that works.
        """
        self._worker.ask(Host.load, load)
        entry = self._stage.entries[0]
        trials, generator = (
            TrialRunner(self._worker, entry, self._scopes[0], None),
            self._input_generator(0),
        )
        given = (self._feeds.get(entry.name) or [{}])[0]
        if optional := optional_inputs(self._stage.model, entry) - given.keys():
            with contextlib.suppress(Rejected):
                return InputSearch(
                    trials, generator.without(optional), given, batch=batch
                ).first_call()
        return InputSearch(trials, generator, given, batch=batch).first_call()

    def _probed_copy(
        self, branch_points: list[BranchPoint], load: Load, folder: Path
    ) -> ProbedCopy | None:
        shapes = [port.shape for entry in self._stage.entries for port in entry.inputs.values()]
        has_open_extent = any(shape is None or None in shape[1:] for shape in shapes)
        convolutions = shrinking_convolutions(self._stage.serving) if has_open_extent else []
        if not (branch_points or convolutions):
            return None
        try:
            copy = reopened(self._stage.model)
            branches.insert_probes(copy, branch_points)
            for node in convolutions:
                assert_input_covers_filter(counterpart(node, copy))
            reading = finish(copy, DType.INT64)
            path = folder / "probed"
            save(copy, path, overwrite=True)
        except (EditError, ModelError):  # A model too broken to edit may still run.
            return None
        return ProbedCopy(replace(load, path=str(path), optimize=False), reading, branch_points)

    def _find_all_calls(
        self,
        load: Load,
        probes: ProbedCopy | None,
        left: Sequence[int],
        errors: dict[int, Rejected],
    ) -> dict[int, list[Inputs]]:
        calls = {}
        try:
            if left:
                self._worker.ask(Host.load, load)
        except Rejected as error:
            for index in left:
                errors.setdefault(index, error)
            return {}
        for index in left:
            try:
                calls[index] = self._find_calls(index, probes)
            except Rejected as error:
                # An error from running says more than one from a loader that rejects the file.
                if index not in errors or load.loader is not Loader.OBJECTS:
                    errors[index] = error
        return calls

    def _input_generator(self, index: int) -> InputGenerator:
        entry, scope = self._stage.entries[index], self._scopes[index]
        values = {k: value_of(scope.model, port.address.tensor) for k, port in entry.inputs.items()}
        usage = DomainInference(scope, self._stage.whole, self._stage.files)
        return InputGenerator(
            entry,
            {name: usage.domain(value) if value else Domain() for name, value in values.items()},
            find_composites(entry, scope),
            np.random.default_rng([self._seed, zlib.crc32(entry.name.encode())]),
            lambda pixels, codec: self._worker.ask(Host.encode_image, pixels, codec),
        )

    def _find_calls(self, index: int, probes: ProbedCopy | None) -> list[Inputs]:
        entry = self._stage.entries[index]
        trials = TrialRunner(self._worker, entry, self._scopes[index], probes)
        generator, optional = (
            self._input_generator(index),
            optional_inputs(self._stage.model, entry),
        )
        calls = [
            call
            for given in self._feeds.get(entry.name) or [{}]
            for call in self._with_and_without(optional - given.keys(), trials, generator, given)
        ]
        if trials.hangs:
            self._note(f"Some inputs of {entry.name} were dropped, since A took too long on them")
        return calls

    def _with_and_without(
        self, optional: set[str], trials: TrialRunner, generator: InputGenerator, given: Inputs
    ) -> list[Inputs]:
        """Calls that leave these inputs at their defaults, and calls that feed them."""
        calls = []
        if optional:
            with contextlib.suppress(Rejected):
                calls = self._search(trials, generator.without(optional), given)
        # An input with a default is mostly a switch for training, and so for dropout.
        if calls and (given or trials.is_random):
            self._note(f"{_listed([repr(name) for name in sorted(optional)])} kept the default")
            return calls
        try:
            return calls + self._search(trials, generator, given)
        except Rejected:
            if calls:
                return calls
            raise

    def _search(
        self, trials: TrialRunner, generator: InputGenerator, given: Inputs
    ) -> list[Inputs]:
        calls = InputSearch(trials, generator, given).find_calls()
        held = deterministic_rates(trials, calls, given) if trials.is_random else {}
        for name, value in held.items():
            self._note(f"The input {name!r} was held at {value:g}, where no output is random")
        return [call | held for call in calls]

    def _note(self, note: str) -> None:
        if note not in self._plan.notes:
            self._plan.notes.append(note)

    def _sequence(
        self, calls: Mapping[int, list[Inputs]], has_state: bool
    ) -> Iterator[PlannedCall]:
        if has_state and len(calls) > 1:
            # Each entry gets to see each update before another one can undo it.
            for writer, reader in itertools.product(calls, repeat=2):
                if self._scopes[writer].has_state and writer != reader:
                    yield from (PlannedCall(index, calls[index][0]) for index in (writer, reader))
        for round_ in range(max([_MIN_CALLS, *map(len, calls.values())])):
            for index, own in calls.items():
                if round_ < max(len(own), _MIN_CALLS if has_state else 0):
                    yield PlannedCall(index, own[round_ % len(own)])

    def _unreached(self, probes: ProbedCopy, *, reload: bool) -> list[str]:
        """Replays the planned calls, since the trials left other state and reached more."""
        if reload:
            self._worker.ask(Host.load, probes.load)
        trials = [
            TrialRunner(self._worker, entry, scope, probes)
            for entry, scope in zip(self._stage.entries, self._scopes, strict=True)
        ]
        reached: set[Arm] = set()
        for index, inputs in self._plan.steps:
            with contextlib.suppress(Rejected):
                trials[index].run(inputs)
                reached |= trials[index].last_arms
        return [
            point.describe(arm) + (", which no input can select" if point.is_fixed else "")
            for point in probes.branch_points
            for arm in point.arms
            if (point, arm) not in reached
        ]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""Decides which calls to make, by trying inputs on A."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrewrite.display import listed
from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.inputs.composites import find_composites
from graphrewrite.execution.inputs.cut_lengths import cut_lengths
from graphrewrite.execution.inputs.domains import Domain
from graphrewrite.execution.inputs.infer_domains import DomainInference
from graphrewrite.execution.inputs.recipes import InputGenerator, Inputs
from graphrewrite.execution.planning import branches, tables
from graphrewrite.execution.planning.branches import Arm, BranchPoint
from graphrewrite.execution.planning.dropout import deterministic_rates
from graphrewrite.execution.planning.edge_cases import EdgeCases, EdgeSearch
from graphrewrite.execution.planning.input_search import InputSearch
from graphrewrite.execution.planning.probes import (
    UNDEFINED_ON_NAN,
    assert_defined_on_operands,
    assert_input_covers_filter,
    finish,
    shrinking_convolutions,
)
from graphrewrite.execution.planning.trials import ProbedCopy, TrialRunner
from graphrewrite.execution.staging.copies import counterpart, reopened
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.execution.staging.scope import Scope, optional_inputs, value_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime.worker.messages import Load, Loader, Rejected
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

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
    """Finds calls for the entries of a stage. `feeds` holds the user's, by the entry's name.

    `other` is the model that it will be compared with, if that runs in TensorFlow too.
    """

    def __init__(
        self,
        stage: Stage,
        worker: Worker,
        feeds: Mapping[str, list[Inputs]],
        seed: int,
        other: Stage | None = None,
    ) -> None:
        self._other = other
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
        read_tables = tables.find_tables(self._stage.serving)
        probes = None
        if in_session:
            probes = self._probed_copy(branch_points, read_tables, in_session[-1], folder)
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
            plan.obstacles.append(f"A cannot run {listed(names)}: {error}")
        plan.steps = list(self._sequence(dict(sorted(calls.items())), has_state))
        unobserved = ["branches"] * bool(branch_points) + ["rows of tables"] * bool(read_tables)
        if probes and unobserved and is_observed:
            self._observe_coverage(probes, reload=has_state)
        elif unobserved and not plan.obstacles:
            self._note(
                f"It could not be observed which {' and '.join(unobserved)} the inputs reached"
            )
        return plan

    def first_call(self, load: Load, *, batch: int) -> Inputs:
        """Loads the model, and finds inputs on which its first entry runs, or raises `Rejected`.

        They have the batch size `batch` unless the feeds or the model demand another. Inputs with
        a default are left out where that works.
        """
        self._worker.ask(Host.load, load)
        entry = self._stage.entries[0]
        trials = TrialRunner(self._worker, load, entry, self._scopes[0], None)
        generator = self._input_generator(0)
        given = (self._feeds.get(entry.name) or [{}])[0]
        if optional := optional_inputs(self._stage.model, entry) - given.keys():
            with contextlib.suppress(Rejected):
                return InputSearch(
                    trials, generator.without(optional), given, batch=batch
                ).first_call()
        return InputSearch(trials, generator, given, batch=batch).first_call()

    def _probed_copy(
        self,
        branch_points: list[BranchPoint],
        read_tables: list[tables.Table],
        load: Load,
        folder: Path,
    ) -> ProbedCopy | None:
        shapes = [port.shape for entry in self._stage.entries for port in entry.inputs.values()]
        has_open_extent = any(shape is None or None in shape[1:] for shape in shapes)
        convolutions = shrinking_convolutions(self._stage.serving) if has_open_extent else []
        guarded = self._stage.serving.find(*UNDEFINED_ON_NAN) if self._expects_nan() else []
        if not (branch_points or read_tables or convolutions or guarded):
            return None
        try:
            copy = reopened(self._stage.model)
            branches.insert_probes(copy, branch_points)
            tables.insert_probes(copy, read_tables)
            for node in guarded:
                assert_defined_on_operands(counterpart(node, copy))
            for node in convolutions:
                assert_input_covers_filter(counterpart(node, copy))
            reading = finish(copy, DType.INT64)
            load = self._stage.load_copy(copy, folder / "probed", like=load)
        except (EditError, ModelError):  # A model too broken to edit may still run.
            return None
        return ProbedCopy(load, reading, branch_points, read_tables)

    def _expects_nan(self) -> bool:
        return any(
            part.is_tested_for_finiteness
            for entry, domains in zip(self._stage.entries, self._domains, strict=True)
            for name, port in entry.inputs.items()
            for _, part in domains[name].parts(port.numpy_dtype)
        )

    @functools.cached_property
    def _domains(self) -> list[dict[str, Domain]]:
        """Those of each entry's inputs."""
        found = []
        for entry, scope in zip(self._stage.entries, self._scopes, strict=True):
            values = {k: value_of(scope.model, p.address.tensor) for k, p in entry.inputs.items()}
            usage = DomainInference(scope, self._stage.whole, self._stage.files)
            found.append({k: usage.domain(v) if v else Domain() for k, v in values.items()})
        return found

    def _edge_cases(self, index: int) -> EdgeCases:
        stage, other, entry = self._stage, self._other, self._stage.entries[index]
        cuts = cut_lengths(self._scopes[index])
        # A NaN, such as the mean of an empty batch, would stay in a variable for all later calls.
        keeps_values = bool(stage.serving.updated_variables)
        if other is None:
            return EdgeCases(cuts=cuts, empty_batch=False, non_finite=not keeps_values)
        single_rows: list[str] = []
        is_served = (
            entry.signature is not None and stage.model.kind == other.model.kind == "saved_model"
        )
        # Only one loader takes such a call, after which the two would hold different state.
        if is_served and not (stage.serving.has_state or other.serving.has_state):
            declared = interface_of(stage.model).entries[entry.signature].single_rows
            # A batch that was pinned on purpose is 1 only in B.
            single_rows = declared if declared == entry.single_rows else []
        return EdgeCases(
            cuts=cuts | cut_lengths(Scope.of(other.model, [other.entries[index]])),
            single_rows=single_rows,
            empty_batch=not keeps_values,
            non_finite=not keeps_values,
        )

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
                calls[index] = self._find_calls(index, load, probes)
            except Rejected as error:
                # An error from running says more than one from a loader that rejects the file.
                if index not in errors or load.loader is not Loader.OBJECTS:
                    errors[index] = error
        return calls

    def _input_generator(self, index: int) -> InputGenerator:
        entry, scope = self._stage.entries[index], self._scopes[index]
        return InputGenerator(
            entry,
            self._domains[index],
            find_composites(entry, scope),
            np.random.default_rng([self._seed, zlib.crc32(entry.name.encode())]),
            lambda pixels, codec: self._worker.ask(Host.encode_image, pixels, codec),
        )

    def _find_calls(self, index: int, load: Load, probes: ProbedCopy | None) -> list[Inputs]:
        entry = self._stage.entries[index]
        trials = TrialRunner(self._worker, load, entry, self._scopes[index], probes)
        cases = self._edge_cases(index)
        generator = self._input_generator(index)
        optional = optional_inputs(self._stage.model, entry)
        calls = [
            call
            for given in self._feeds.get(entry.name) or [{}]
            for call in self._with_and_without(
                optional - given.keys(), trials, generator, given, cases
            )
        ]
        if trials.hangs:
            self._note(f"Some inputs of {entry.name} were dropped, since A took too long on them")
        if trials.crashes:
            self._note(f"Some inputs of {entry.name} were dropped, since A crashed on them")
        return calls

    def _with_and_without(
        self,
        optional: set[str],
        trials: TrialRunner,
        generator: InputGenerator,
        given: Inputs,
        cases: EdgeCases,
    ) -> list[Inputs]:
        """Calls that leave these inputs at their defaults, and calls that feed them."""
        calls = []
        if optional:
            with contextlib.suppress(Rejected):
                calls = self._search(trials, generator.without(optional), given, cases)
        # An input with a default is mostly a switch for training, and so for dropout.
        if calls and (given or trials.is_random):
            self._note(f"{listed([repr(name) for name in sorted(optional)])} kept the default")
            return calls
        try:
            return calls + self._search(trials, generator, given, cases)
        except Rejected:
            if calls:
                return calls
            raise

    def _search(
        self, trials: TrialRunner, generator: InputGenerator, given: Inputs, cases: EdgeCases
    ) -> list[Inputs]:
        search = InputSearch(trials, generator, given)
        calls = search.find_calls()
        edges = EdgeSearch(search, replace(cases, single_rows=()) if given else cases)
        calls += edges.find_calls()
        if edges.untried_cut:
            self._note(
                f"A constant may cut an input of {generator.entry.name} at {edges.untried_cut:,}, "
                "but a longer one was too costly to try; give one with --feeds"
            )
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

    def _observe_coverage(self, probes: ProbedCopy, *, reload: bool) -> None:
        """Replays the planned calls, since the trials left other state and reached more."""
        if reload:
            self._worker.ask(Host.load, probes.load)
        trials = [
            TrialRunner(self._worker, probes.load, entry, scope, probes)
            for entry, scope in zip(self._stage.entries, self._scopes, strict=True)
        ]
        reached: set[Arm] = set()
        keys = [trials[0].last_keys]
        for index, inputs in self._plan.steps:
            with contextlib.suppress(Rejected):
                trials[index].run(inputs)
                reached |= trials[index].last_arms
                keys.append(trials[index].last_keys)
        self._plan.notes += tables.notes_on_coverage(np.concatenate(keys), probes.tables)
        self._plan.unreached = [
            point.describe(arm) + (", which no input can select" if point.is_fixed else "")
            for point in probes.branch_points
            for arm in point.arms
            if (point, arm) not in reached
        ]

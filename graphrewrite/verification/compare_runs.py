"""Makes the planned calls on both models through one loader, and judges the results."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from graphrewrite.execution.planning.planner import PlannedCall
from graphrewrite.execution.similarity import Similarity, Thresholds, measure
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import (
    Tolerance,
    compare,
    emptiness,
    is_uniform,
    nudge,
    summary,
)
from graphrewrite.runtime.worker.messages import Array, Crashed, Load, Loader, Rejected
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.results import Comparison, Outcome
from graphrewrite.verification.rounding import rounding_variants

_PLACEMENT = re.compile(r"assign a device|satisfy explicit device|unknown device|olocat", re.I)
# Chance can make two runs of a random or racy model agree, so a difference gets more of them.
_EXTRA_RUNS = 4
# How many pairs of rounding variants may explain nothing before a difference stands.
_MAX_MISSES = 2
# Larger variables are compared after the last call only.
_WATCHED_ELEMENTS = 2**16


class Quantity(NamedTuple):
    """An output of an entry, or (without one) a variable."""

    entry: int | None
    name: str


@dataclass
class _Record:
    """What one sequence of calls gave, by the number of the step."""

    values: dict[Quantity, dict[int, Array]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    errors: dict[int, Rejected] = field(default_factory=dict)


@dataclass
class _Evidence:
    """The runs through one loader. All but `theirs` are of A."""

    first: _Record
    theirs: _Record
    repeats: list[_Record]
    nudged: _Record | None = None
    variants: list[_Record] = field(default_factory=list)  # Of copies that round differently.


class _Verdict(NamedTuple):
    comparison: Comparison
    wrong_elements: int  # Zero unless the outcome is `different`.
    elements: int


@dataclass
class Findings:
    comparisons: list[Comparison] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    entries_run: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Judge:
    a: Stage
    b: Stage
    steps: Sequence[PlannedCall]
    worker: Worker
    tolerance: Tolerance
    thresholds: Thresholds
    findings: Findings
    scratch: Path

    def judge(self, loader_a: Loader, loader_b: Loader) -> bool:
        """Adds to the findings. False if the loader rejects A."""
        findings, through = self.findings, loader_a.title
        try:
            load_a, first = self._first_run(loader_a)
        except Rejected as error:
            findings.notes.append(f"Left out {through}, which rejects A: {error}")
            return False
        if load_a.soft_placement and loader_a is not Loader.OBJECTS:
            findings.notes.append("A names devices that this host lacks; both were placed softly")
        succeeded = self._succeeded(first, loader_a)
        if not succeeded:
            return False
        has_state = self.a.whole.is_random or self.a.serving.has_state
        again = [self._run(self.a, load_a, reload=has_state)]
        try:
            theirs = self._run(self.b, self.b.load(loader_b, soft_placement=load_a.soft_placement))
        except (Rejected, Crashed) as error:
            verb = "rejects" if isinstance(error, Rejected) else "crashes on"
            findings.differences.append(f"Only B fails: {loader_b.title} {verb} it: {error}")
            return True
        failed = {self.steps[i].entry: i for i in reversed(theirs.errors) if i in succeeded}
        findings.differences += [
            f"Only B fails through {through} in {self._call(i)}: {theirs.errors[i]}"
            for i in sorted(failed.values())
        ]
        evidence = _Evidence(first, theirs, again)
        verdicts = self._verdicts(evidence, loader_a)
        if has_state and _wrong_elements(verdicts):
            evidence.repeats += [self._run(self.a, load_a) for _ in range(_EXTRA_RUNS)]
            verdicts = self._verdicts(evidence, loader_a)
        if self.tolerance == Tolerance() and _wrong_elements(verdicts):
            lenient = self._allowing_for_rounding(evidence, load_a)
            findings.notes += [
                f"{old.comparison.name} exceeds the usual tolerance, but not the rounding noise "
                "of A itself"
                for old, new in zip(verdicts, lenient, strict=True)
                if old.wrong_elements and not new.wrong_elements
            ]
            verdicts = lenient
        findings.notes += self._notes_on_uniformity(first)
        for each, _, _ in verdicts:
            findings.comparisons.append(each)
            if each.outcome is Outcome.DIFFERENT:
                findings.differences.append(f"{each.name} through {through}: {each.reason}")
            elif each.outcome is Outcome.UNVERIFIED:
                findings.obstacles.append(f"{each.name} {each.reason}")
        return True

    def _allowing_for_rounding(self, evidence: _Evidence, load: Load) -> list[_Verdict]:
        evidence.nudged = self._run(self.a, load, nudged=True)
        verdicts = self._verdicts(evidence, load.loader)
        variants = rounding_variants(self.a, self.scratch)
        misses = 0
        while misses < _MAX_MISSES and _may_be_near_ties(verdicts):
            try:
                runs = [self._run(self.a, replace(load, path=str(path))) for path in next(variants)]
            except (StopIteration, Rejected):
                break
            evidence.variants += runs
            before, verdicts = verdicts, self._verdicts(evidence, load.loader)
            misses += _wrong_elements(verdicts) == _wrong_elements(before)
        return verdicts

    def _notes_on_uniformity(self, record: _Record) -> Iterator[str]:
        for index, entry in enumerate(self.a.entries):
            outputs = [record.values.get(Quantity(index, name), {}) for name in entry.outputs]
            is_varied = entry.inputs and outputs and all(len(calls) > 1 for calls in outputs)
            if is_varied and all(is_uniform(list(calls.values())) for calls in outputs):
                yield (
                    f"Every input got the same answer from {entry.name}, so little of it was put "
                    "to the test; give real inputs with --feeds"
                )

    def _first_run(self, loader: Loader) -> tuple[Load, _Record]:
        """Placement is strict where A allows it, so that B has to allow it too."""
        strict = self.a.load(loader, soft_placement=False)
        try:
            record = self._run(self.a, strict)
            if not any(_PLACEMENT.search(str(error)) for error in record.errors.values()):
                return strict, record
        except Rejected as error:
            if not _PLACEMENT.search(str(error)):
                raise
        soft = self.a.load(loader, soft_placement=True)
        return soft, self._run(self.a, soft)

    def _succeeded(self, record: _Record, loader: Loader) -> set[int]:
        made = [i for i in range(len(self.steps)) if self._is_callable(i, loader)]
        succeeded = {i for i in made if i not in record.errors}
        entries = {self.steps[i].entry for i in succeeded}
        self.findings.entries_run |= entries
        for entry, i in {self.steps[i].entry: i for i in reversed(record.errors)}.items():
            name, error = self.a.entries[entry].name, record.errors[i]
            extent = "Some calls of" if entry in entries else "All calls of"
            self.findings.notes.append(
                f"{extent} {name} were left out of {loader.title}, where they fail in A: {error}"
            )
        return succeeded

    def _is_callable(self, step: int, loader: Loader) -> bool:
        entry = self.a.entries[self.steps[step].entry]
        return loader is not Loader.OBJECTS or entry.signature is not None

    def _run(
        self, stage: Stage, load: Load, *, reload: bool = True, nudged: bool = False
    ) -> _Record:
        record = _Record()
        watched = self._updated_variables if load.loader is not Loader.OBJECTS else {}
        self.worker.activity = f"loading {stage.name} through {load.loader.title}"
        if reload:
            self.worker.ask(Host.load, load)
        for step, (index, inputs) in enumerate(self.steps):
            if not self._is_callable(step, load.loader):
                continue
            entry = stage.entries[index]
            self.worker.activity = f"running {entry.name} of {stage.name}"
            fed = {name: nudge(value) for name, value in inputs.items()} if nudged else inputs
            try:
                outputs = self.worker.ask(Host.run, entry.request(fed))
            except Rejected as error:
                record.errors[step] = error
                continue
            for name, value in zip(entry.outputs, outputs, strict=True):
                record.values[Quantity(index, name)][step] = value
            is_last = step == len(self.steps) - 1
            for name in (name for name, is_small in watched.items() if is_small or is_last):
                with contextlib.suppress(Rejected):  # It may not have a value yet.
                    value = self.worker.ask(Host.read_variable, name)
                    record.values[Quantity(None, name)][step] = value
        return record

    @functools.cached_property
    def _updated_variables(self) -> dict[str, bool]:
        """The variables that both models have and either one writes, and whether each is small."""
        updated = (*self.a.serving.updated_variables, *self.b.serving.updated_variables)
        return {
            node.name: (node.attrs["shape"].size or 0) <= _WATCHED_ELEMENTS
            for node in sorted(updated, key=lambda node: node.name)
            if self.a.variable(node.name) and self.b.variable(node.name)
        }

    def _verdicts(self, evidence: _Evidence, loader: Loader) -> list[_Verdict]:
        return [
            self._verdict(quantity, evidence, loader)
            for quantity, expected in evidence.first.values.items()
            if expected.keys() & evidence.theirs.values[quantity].keys()
        ]

    def _verdict(self, quantity: Quantity, evidence: _Evidence, loader: Loader) -> _Verdict:
        expected = evidence.first.values[quantity]
        steps = [step for step in expected if step in evidence.theirs.values[quantity]]

        def series(record: _Record) -> list[Array]:
            return [record.values[quantity].get(step, expected[step]) for step in steps]

        ours = series(evidence.first)
        nudged = series(evidence.nudged) if evidence.nudged else ()
        elements = sum(array.size for array in ours)
        variants = [
            variant
            for variant in map(series, evidence.variants)
            # Where rounding decides most of an output, any answer of B would find its excuse.
            if _are_few(compare(ours, variant, self.tolerance).wrong_elements, elements)
        ]
        theirs = series(evidence.theirs)
        result = compare(ours, theirs, self.tolerance, nudged, variants)
        similarity = measure(ours, theirs) if self.thresholds or result.mismatch else Similarity()
        if quantity.entry is None:  # A variable has no classes.
            similarity = replace(similarity, top1=None)
        mismatch = result.mismatch and f"{result.mismatch}, in {self._call(steps[result.call])}"
        if self.thresholds.apply_to(similarity):
            mismatch = self.thresholds.shortfall(similarity)
            result = replace(result, wrong_elements=elements)
        outcome, reason = Outcome.EQUAL, ""
        if (step := self._unrepeatable_step(quantity, evidence)) is not None:
            outcome = Outcome.UNVERIFIED
            reason = f"differs between two runs of A, in {self._call(step)}"
        elif mismatch:
            outcome, reason = Outcome.DIFFERENT, mismatch
        elif quantity.entry is not None and (kind := emptiness(ours)):
            outcome, reason = Outcome.UNVERIFIED, f"is {kind} for every input that was tried"
        comparison = Comparison(
            name=self._label(quantity),
            loader=loader.value,
            outcome=outcome,
            calls=len(steps),
            max_absolute_error=result.max_absolute_error,
            max_relative_error=result.max_relative_error,
            cosine=similarity.cosine,
            top1=similarity.top1,
            reason=reason,
        )
        wrong_elements = result.wrong_elements if outcome is Outcome.DIFFERENT else 0
        return _Verdict(comparison, wrong_elements, elements)

    def _unrepeatable_step(self, quantity: Quantity, evidence: _Evidence) -> int | None:
        first = evidence.first.values[quantity]
        for second in (record.values[quantity] for record in evidence.repeats):
            if first.keys() != second.keys():
                return min(first.keys() ^ second.keys())
            result = compare(list(first.values()), list(second.values()), self.tolerance)
            if result.mismatch:
                return list(first)[result.call]
        return None

    def _label(self, quantity: Quantity) -> str:
        if quantity.entry is None:
            return f"variable {quantity.name}"
        return self.a.entries[quantity.entry].label(quantity.name)

    def _call(self, step: int) -> str:
        index, inputs = self.steps[step]
        shown = [f"{name} = {summary(value)}" for name, value in inputs.items()]
        listed = ", ".join(shown[:4] + ["..."] * (len(shown) > 4))
        return f"call {step + 1}, of {self.a.entries[index].name}" + (
            f" with {listed}" if shown else ""
        )


def _wrong_elements(verdicts: Sequence[_Verdict]) -> int:
    return sum(each.wrong_elements for each in verdicts)


def _may_be_near_ties(verdicts: Sequence[_Verdict]) -> bool:
    are_few = all(_are_few(each.wrong_elements, each.elements) for each in verdicts)
    return are_few and _wrong_elements(verdicts) > 0


def _are_few(count: int, total: int) -> bool:
    return count <= max(total / 4, 1)

"""Decides for each output whether other results agree with A's, allowing for A's own rounding."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from graphrewrite.execution.options import Options
from graphrewrite.execution.rankings import is_ranking
from graphrewrite.execution.similarity import Similarity, Thresholds, measure
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import Tolerance, compare, emptiness, summary
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.verification.results import Comparison, Outcome
from graphrewrite.verification.rounding import rounding_variants, with_shifted_functions
from graphrewrite.verification.runs import Baseline, Quantity, Record, Runner

# Chance can make two runs of a random or racy model agree, so a difference gets more of them.
_EXTRA_RUNS = 4
# How many pairs of rounding variants may explain nothing before a difference stands.
_MAX_MISSES = 2


@dataclass(frozen=True)
class Verdict:
    """The comparison of one quantity, with what is needed to decide on further runs."""

    comparison: Comparison
    wrong_elements: int  # Zero unless the outcome is `different`.
    elements: int
    is_empty: bool = False  # Both sides agree, but only in having no elements.
    is_rounding: bool = False  # Only A's rounding noise explains the error.
    is_slight: bool = False  # The error is small for the output's size, if not for its column's.


Verdicts: TypeAlias = dict[Quantity, Verdict]


@dataclass(frozen=True)
class Comparer:
    """Compares records with a baseline of A, which it runs again where that may explain them."""

    a: Stage
    runner: Runner
    options: Options
    scratch: Path
    other: str = "B gives"  # How a message introduces the other side's value.

    @property
    def tolerance(self) -> Tolerance:
        """The tolerance that the options ask for."""
        return Tolerance(self.options.rtol, self.options.atol)

    @property
    def thresholds(self) -> Thresholds:
        """The least similarity that the options ask for."""
        return self.options.floor

    def verdicts(self, baseline: Baseline, theirs: Record) -> Verdicts:
        """A verdict for each quantity that both sides have."""
        verdicts = self._judge_all(baseline, theirs)
        has_state = self.a.whole.is_random or self.a.serving.has_state
        if has_state and _wrong_elements(verdicts):
            while len(baseline.repeats) <= _EXTRA_RUNS:
                baseline.repeats.append(self.runner.run(self.a, baseline.load))
            verdicts = self._judge_all(baseline, theirs)
        if self.tolerance != Tolerance() or not _wrong_elements(verdicts):
            return verdicts
        return {
            quantity: replace(new, is_rounding=bool(verdicts[quantity].wrong_elements))
            if not new.wrong_elements
            else new
            for quantity, new in self._allowing_for_rounding(baseline, theirs).items()
        }

    def describe_call(self, step: int) -> str:
        """A step's number, entry and inputs, in words."""
        index, inputs = self.runner.steps[step]
        shown = [f"{name} = {summary(value)}" for name, value in inputs.items()]
        listed = ", ".join(shown[:4] + ["..."] * (len(shown) > 4))
        call = f"call {step + 1}, of {self.a.entries[index].name}"
        return f"{call} with {listed}" if shown else call

    def _allowing_for_rounding(self, baseline: Baseline, theirs: Record) -> Verdicts:
        nudged = self.runner.run(self.a, baseline.load, nudged=True)
        baseline = replace(baseline, nudged=nudged, variants=[])
        if shifted := with_shifted_functions(self.a, self.scratch):
            with contextlib.suppress(Rejected):
                load = replace(baseline.load, path=str(shifted))
                baseline.shifted = self.runner.run(self.a, load)
        verdicts = self._judge_all(baseline, theirs)
        copies = rounding_variants(self.a, self.scratch)
        misses = 0
        while misses < _MAX_MISSES and _may_be_rounding(verdicts):
            try:
                loads = [replace(baseline.load, path=str(path)) for path in next(copies)]
                baseline.variants += [self.runner.run(self.a, load) for load in loads]
            except (StopIteration, Rejected):
                break
            before, verdicts = verdicts, self._judge_all(baseline, theirs)
            misses += _wrong_elements(verdicts) == _wrong_elements(before)
        return verdicts

    def _judge_all(self, baseline: Baseline, theirs: Record) -> Verdicts:
        return {
            quantity: self._judge(quantity, baseline, theirs)
            for quantity in baseline.first.values
            if baseline.first.steps_of(quantity) & theirs.steps_of(quantity)
        }

    def _judge(self, quantity: Quantity, baseline: Baseline, other: Record) -> Verdict:
        expected = baseline.first.values[quantity]
        steps = sorted(expected.keys() & other.steps_of(quantity))

        def series(record: Record) -> list[Array]:
            return [record.values.get(quantity, {}).get(step, expected[step]) for step in steps]

        ours, theirs = series(baseline.first), series(other)
        nudged = series(baseline.nudged) if baseline.nudged else ()
        shifted = series(baseline.shifted) if baseline.shifted else ()
        elements = sum(array.size for array in ours)
        variants = [
            variant
            for variant in map(series, baseline.variants)
            # Where rounding decides most of an output, the variants would excuse any answer.
            if _are_few(compare(ours, variant, self._coarse).wrong_elements, elements)
        ]
        result = compare(ours, theirs, self.tolerance, nudged, variants, shifted, other=self.other)
        similarity = Similarity()
        if self.thresholds or result.mismatch:
            similarity = measure(ours, theirs, is_ranking=self._is_ranking(quantity))
        if quantity.entry is None:  # A variable has no classes.
            similarity = replace(similarity, top1=None)
        mismatch, wrong_elements = result.mismatch, result.wrong_elements
        if self.thresholds.apply_to(similarity):
            mismatch, wrong_elements = self.thresholds.shortfall(similarity), elements
        elif mismatch:
            mismatch += f", in {self.describe_call(steps[result.call])}"

        outcome, reason, is_empty = Outcome.EQUAL, "", False
        if (step := self._unrepeatable_step(quantity, baseline)) is not None:
            outcome = Outcome.UNVERIFIED
            reason = f"differs between two runs of A, in {self.describe_call(step)}"
        elif mismatch:
            outcome, reason = Outcome.DIFFERENT, mismatch
        elif quantity.entry is not None and (kind := emptiness(ours)):
            outcome, reason = Outcome.UNVERIFIED, f"is {kind} for every input that was tried"
            is_empty = not elements
        comparison = Comparison(
            name=self._label(quantity),
            loader=baseline.load.loader.value,
            outcome=outcome,
            calls=len(steps),
            max_absolute_error=result.max_absolute_error,
            max_relative_error=result.max_relative_error,
            cosine=similarity.cosine,
            top1=similarity.top1,
            reason=reason,
        )
        wrong_elements *= outcome is Outcome.DIFFERENT
        is_slight = bool(wrong_elements) and not compare(ours, theirs, self._coarse).mismatch
        return Verdict(comparison, wrong_elements, elements, is_empty, is_slight=is_slight)

    def _is_ranking(self, quantity: Quantity) -> bool:
        if quantity.entry is None:
            return False
        return is_ranking(self.a.serving, self.a.entries[quantity.entry].outputs[quantity.name])

    @property
    def _coarse(self) -> Tolerance:
        """For comparing A with itself, where there is no measure of its noise yet."""
        return replace(self.tolerance, by_column=False)

    def _unrepeatable_step(self, quantity: Quantity, baseline: Baseline) -> int | None:
        def kept(record: Record) -> dict[int, Array]:
            values = record.values.get(quantity, {})
            return {step: value for step, value in values.items() if step not in self.runner.lost}

        first = kept(baseline.first)
        for second in map(kept, baseline.repeats):
            if first.keys() != second.keys():
                return min(first.keys() ^ second.keys())
            result = compare(list(first.values()), list(second.values()), self._coarse)
            if result.mismatch:
                return list(first)[result.call]
        return None

    def _label(self, quantity: Quantity) -> str:
        if quantity.entry is None:
            return f"variable {quantity.name}"
        return self.a.entries[quantity.entry].label(quantity.name)


def _wrong_elements(verdicts: Verdicts) -> int:
    return sum(each.wrong_elements for each in verdicts.values())


def _may_be_rounding(verdicts: Verdicts) -> bool:
    are_few = all(
        each.is_slight or _are_few(each.wrong_elements, each.elements) for each in verdicts.values()
    )
    return are_few and _wrong_elements(verdicts) > 0


def _are_few(count: int, total: int) -> bool:
    return count <= max(total / 4, 1)

"""Compares B, or stored answers, with A through each loader, and words the findings."""

from collections.abc import Iterator
from dataclasses import replace

from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import is_uniform
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime.worker.messages import Crashed, Loader, Rejected
from graphrewrite.verification import selections
from graphrewrite.verification.results import Findings, Outcome
from graphrewrite.verification.runs import Baseline, Quantity, Record
from graphrewrite.verification.verdicts import Comparer, Verdicts


class Judge:
    """Adds to `findings`. A is run once through each loader, however often it is compared."""

    def __init__(self, comparer: Comparer, findings: Findings) -> None:
        self._comparer, self._findings = comparer, findings
        self._a, self._runner = comparer.a, comparer.runner
        self._baselines: dict[Loader, Baseline | None] = {}
        self._selections: dict[int, selections.SelectionVerdict] = {}
        self._answered: set[int] = set()  # The steps that have stored answers.

    def judge_model(self, b: Stage, loader_a: Loader, loader_b: Loader) -> bool:
        """Compares B through one loader with A. False if nothing of A runs to compare it with."""
        own = self._baseline(loader_a)
        reference = self._baseline(self._a.reference_loader or loader_a)
        if own is None and reference is None:
            return False
        # B has to run wherever A does. Another kind of file has only the one loader.
        required = [own] if loader_a is loader_b else [own, reference]
        steps = {step for each in required if each for step in each.first.succeeded}
        load = b.load(loader_b, soft_placement=own.load.soft_placement if own else True)
        try:
            theirs = self._runner.run(b, load)
        except (Rejected, Crashed) as error:
            verb = "rejects" if isinstance(error, Rejected) else "crashes on"
            if steps:
                self._findings.differences.append(
                    f"Only B fails: {loader_b.title} {verb} it: {error}"
                )
            return True
        self._findings.differences += [
            f"Only B fails through {loader_b.title} in {self._comparer.describe_call(step)}: "
            f"{theirs.errors[step]}"
            for step in self._first_of_each_entry(steps & theirs.errors.keys())
        ]
        verdicts = self._comparer.verdicts(own, theirs) if own else {}
        if reference is not None and reference is not own:
            verdicts = self._overrule(verdicts, own, reference, theirs, loader_a, loader_b)
        self._report(self._look_before_selections(verdicts, b, theirs), loader_a)
        return True

    def judge_answers(self, answers: Record, loader: Loader) -> bool:
        """Compares stored answers with A's through one loader. False if A does not run there."""
        self._answered |= {step for series in answers.values.values() for step in series}
        if baseline := self._baseline(loader):
            self._report(self._comparer.verdicts(baseline, answers), loader)
        return baseline is not None

    def report_entries_not_run(self) -> None:
        """Reports the planned calls that no loader could make on A."""
        steps = self._runner.steps
        self._findings.notes += [
            f"Left out {self._comparer.describe_call(step)}: {cause}"
            for step, cause in self._runner.lost.items()
        ]
        made = {i for each in self._baselines.values() if each for i in each.first.succeeded}
        for step in self._first_of_each_entry(set(range(len(steps))) - made):
            name = self._a.entries[steps[step].entry].name
            if not any(steps[i].entry == steps[step].entry for i in made):
                self._findings.obstacles.append(f"No loader runs {name} of A")
            elif step in self._answered:
                call = self._comparer.describe_call(step)
                self._findings.differences.append(f"A fails in {call}, which has an answer")

    def _baseline(self, loader: Loader) -> Baseline | None:
        if loader not in self._baselines:
            self._baselines[loader] = self._run_a(loader)
        return self._baselines[loader]

    def _run_a(self, loader: Loader) -> Baseline | None:
        notes, steps = self._findings.notes, self._runner.steps
        try:
            baseline = self._runner.baseline(self._a, loader)
        except Rejected as error:
            notes.append(f"Left out {loader.title}, which rejects A: {error}")
            return None
        if baseline.load.soft_placement:
            notes.append("A names devices that this host lacks; both were placed softly")
        record = baseline.first
        working = {steps[step].entry for step in record.succeeded}
        for step in self._first_of_each_entry(set(record.errors)):
            entry = steps[step].entry
            notes.append(
                f"{'Some' if entry in working else 'All'} calls of {self._a.entries[entry].name} "
                f"were left out of {loader.title}, where they fail in A: {record.errors[step]}"
            )
        return baseline if working else None

    def _first_of_each_entry(self, steps: set[int]) -> list[int]:
        first = {self._runner.steps[step].entry: step for step in sorted(steps, reverse=True)}
        return sorted(first.values())

    def _overrule(
        self,
        verdicts: Verdicts,
        own: Baseline | None,
        reference: Baseline,
        theirs: Record,
        loader_a: Loader,
        loader_b: Loader,
    ) -> Verdicts:
        """Where a loader fails on A or gets it wrong, the reference loader says what is right.

        B may keep A's fault in the same loader, but it may not bring it into another.
        """
        ours, title = own.first if own else Record(), reference.load.loader.title
        crosscheck = self._comparer.verdicts(reference, ours)
        wrong = {quantity for quantity, each in crosscheck.items() if each.wrong_elements}
        if own and (unexplained := self._optimized_apart(wrong, own, reference)):
            self._findings.notes += [
                f"A's {each.comparison.name} depends on how each loader optimizes it, so B has to "
                "keep the answers of each"
                for quantity, each in crosscheck.items()
                if quantity in unexplained
            ]
            wrong -= unexplained
        kept = {
            quantity
            for quantity in wrong & verdicts.keys()
            if loader_a is loader_b and not verdicts[quantity].wrong_elements
        }
        added = {q for q in theirs.values if theirs.steps_of(q) - ours.steps_of(q)}
        self._findings.notes += [
            f"A's {crosscheck[quantity].comparison.name} through {loader_a.title} is not what "
            f"{title} gives" + ", and neither is B's" * (quantity in kept)
            for quantity in crosscheck
            if quantity in wrong
        ]
        if wrong:  # The state that this loader keeps for A proves nothing either.
            verdicts = {q: v for q, v in verdicts.items() if q.entry is not None and q not in kept}
        if not (doubtful := (wrong - kept) | added):
            return verdicts
        second = self._comparer.verdicts(reference, theirs)
        if overruled := {
            quantity: each for quantity, each in second.items() if quantity in doubtful
        }:
            self._findings.notes.append(
                f"Where {loader_a.title} fails on A or gets it wrong, B's results through "
                f"{loader_b.title} were compared with A's through {title}"
            )
        return verdicts | overruled

    def _optimized_apart(
        self, quantities: set[Quantity], own: Baseline, reference: Baseline
    ) -> set[Quantity]:
        """Those on which the loaders disagree although neither can be shown to be at fault.

        The session is if it may leave state unset, or if it agrees once Grappler is off.
        """
        if not quantities or own.load.loader is not Loader.SESSION:
            return set()
        plain = self._runner.run(self._a, replace(own.load, optimize=False))

        def unlike(baseline: Baseline) -> set[Quantity]:
            verdicts = self._comparer.verdicts(baseline, plain)
            return {quantity for quantity, each in verdicts.items() if each.wrong_elements}

        values = (value for node in self._a.serving.nodes for value in node.outputs)
        has_resources = any(value.dtype is DType.RESOURCE for value in values)
        return unlike(reference) & (unlike(own) if has_resources else quantities) & quantities

    def _look_before_selections(self, verdicts: Verdicts, b: Stage, theirs: Record) -> Verdicts:
        """A detector finds nothing in noise, so its candidates are compared instead."""
        verdicts = dict(verdicts)
        for quantity, verdict in verdicts.items():
            if quantity.entry is None or verdict.wrong_elements:
                continue
            series = list(theirs.values[quantity].values())
            is_padding = verdict.comparison.outcome is Outcome.EQUAL and is_uniform(series)
            if not (verdict.is_empty or is_padding):
                continue
            if not selections.precede(self._a, quantity, nms_only=is_padding):
                continue
            if quantity.entry not in self._selections:
                self._selections[quantity.entry] = selections.compare_candidates(
                    self._comparer, b, quantity.entry
                )
            outcome, reason = self._selections[quantity.entry]
            if outcome is Outcome.UNVERIFIED:
                continue
            comparison = replace(verdict.comparison, outcome=outcome, reason=reason)
            verdicts[quantity] = replace(verdict, comparison=comparison)
            self._findings.notes.append(
                f"{comparison.name} is {'empty' if verdict.is_empty else 'the same'} for every "
                "input that was tried, so the tensors before the selection were compared; what "
                "follows it needs real inputs from --feeds"
            )
        return verdicts

    def _report(self, verdicts: Verdicts, loader: Loader) -> None:
        findings = self._findings
        for verdict in verdicts.values():
            each = replace(verdict.comparison, loader=loader.value)
            findings.comparisons.append(each)
            if each.outcome is Outcome.DIFFERENT:
                findings.differences.append(f"{each.name} through {loader.title}: {each.reason}")
            elif each.outcome is Outcome.UNVERIFIED:
                findings.obstacles.append(f"{each.name} {each.reason}")
            if verdict.is_rounding:
                findings.notes.append(
                    f"{each.name} exceeds the usual tolerance, but not the rounding noise "
                    "of A itself"
                )
        if baseline := self._baselines.get(self._a.reference_loader or loader):
            findings.notes += self._notes_on_uniformity(baseline.first)

    def _notes_on_uniformity(self, record: Record) -> Iterator[str]:
        for index, entry in enumerate(self._a.entries):
            outputs = [record.values.get(Quantity(index, name), {}) for name in entry.outputs]
            is_varied = entry.inputs and outputs and all(len(calls) > 1 for calls in outputs)
            is_examined = index in self._selections and self._selections[index].is_conclusive
            if is_varied and not is_examined and all(is_uniform([*c.values()]) for c in outputs):
                yield (
                    f"Every input got the same answer from {entry.name}, so little of it was put "
                    "to the test; give real inputs with --feeds"
                )

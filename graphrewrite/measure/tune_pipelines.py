"""Searches for the fastest pipeline, by changing one choice of the best plan so far.

What the choices are is the caller's matter. Verifying costs more than timing, so only the winner
is verified, and the next best takes its place if it fails.
"""

import hashlib
import shutil
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from graphrewrite import progress
from graphrewrite.errors import Error
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.staging.copies import path_of
from graphrewrite.execution.staging.interface import Interface, correspond
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.module import source_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import load, load_options
from graphrewrite.measure import turns
from graphrewrite.measure.calls import Harness
from graphrewrite.measure.tune_results import Candidate
from graphrewrite.measure.turns import Contender, Latencies, TooSlow
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.writers.saving import save

SEARCH_TURNS = 30
CONFIRMATION_TURNS = 40
_CONFIRMATION_SECONDS = 5.0
_GRACE_SECONDS = 10.0  # What a step gets at least, however little time is left.
_FINALISTS_WHEN_LATE = 2


class Plan(Hashable, Protocol):
    def steps(self) -> Sequence[Step]: ...


P = TypeVar("P", bound=Plan)

Variations: TypeAlias = Callable[[P | None, Mapping[P, Report]], Iterable[P]]
"""Given the best plan, if any has worked, and the reports so far: what to try, in order."""


@dataclass(frozen=True)
class Variant:
    """A pipeline's result, ready to be timed."""

    pipeline: str
    stage: Stage
    contender: Contender
    warnings: Sequence[str] = ()
    scratch: Path | None = None  # The folder with its files, unless it is the input.


class PipelineSearch(Generic[P]):
    def __init__(self, harness: Harness, stage: Stage, calls: Sequence[Inputs]) -> None:
        self._harness, self._calls = harness, calls
        self.original = Variant("", stage, self._contender(stage, None))
        self._candidates: dict[P, Candidate] = {}
        self._reports: dict[P, Report] = {}
        self._pipelines_by_digest = {_digest(stage.model): ""}
        self._best: P | None = None
        self._holder = self.original  # The result of the best plan, even if the input is faster.

        progress.report("Timing the input")
        began = time.monotonic()
        self.original.contender.warm_up(harness.options.timeout)
        self._input_start_seconds = time.monotonic() - began
        self._input_latencies = [self.original.contender.turn()]
        self._best_latencies = turns.medians(self._input_latencies)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The input, and all that was considered."""
        own = _measured("", self._input_latencies, self._input_latencies)
        return (own, *self._candidates.values())

    def start_limit(self, deadline: float) -> float:
        """For a first answer. XLA can compile for minutes, which must not end the search."""
        share = (deadline - time.monotonic()) / 2
        limit = max(share, _GRACE_SECONDS, 3 * self._input_start_seconds)
        return min(limit, self._harness.options.timeout)

    def explore(self, variations: Variations[P], deadline: float) -> None:
        """Whatever goes wrong with a candidate is only its outcome."""

        def untried() -> Iterator[P]:
            return (p for p in variations(self._best, self._reports) if p not in self._candidates)

        while (plan := next(untried(), None)) and time.monotonic() < deadline:
            pipeline = format_pipeline(plan.steps())
            progress.report(f"Trying {pipeline}")
            try:
                self._candidates[plan] = self._attempt(plan, deadline)
            except Error as error:
                self._candidates[plan] = Candidate(
                    pipeline=pipeline,
                    outcome="too_slow" if isinstance(error, TooSlow) else "failed",
                    reason=str(error),
                )
        for plan in untried():
            pipeline = format_pipeline(plan.steps())
            self._candidates[plan] = Candidate(pipeline=pipeline, outcome="out_of_time")

    def choose(self, verify: Callable[[Model], str | None], deadline: float) -> Variant:
        """The fastest that beats the input in fresh turns and is verified, or else the input."""
        gains = {
            plan: statistics.geometric_mean(candidate.speedups)
            for plan, candidate in self._candidates.items()
            if candidate.outcome == "measured"
        }
        finalists = [plan for plan in gains if gains[plan] >= turns.MIN_GAIN or plan == self._best]
        finalists.sort(key=lambda plan: (plan != self._best, -gains[plan]))
        for place, plan in enumerate(finalists):
            if place >= _FINALISTS_WHEN_LATE and time.monotonic() > deadline:
                break
            try:
                if variant := self._confirmed(plan, verify):
                    return variant
            except Error as error:
                self._amend(plan, outcome="failed", reason=str(error))
        return self.original

    def _attempt(self, plan: P, deadline: float) -> Candidate:
        variant = self._apply(plan, max(deadline - time.monotonic(), _GRACE_SECONDS))
        pipeline, ours, loser = variant.pipeline, variant.contender, variant
        try:
            earlier = self._pipelines_by_digest.setdefault(_digest(variant.stage.model), pipeline)
            if earlier != pipeline:
                if not (earlier or self._best):  # It changes nothing, but its variations may.
                    self._best = plan
                reason = f"the same model as {earlier or 'the input'}"
                return Candidate(pipeline=pipeline, outcome="duplicate", reason=reason)
            ours.screen(self._best_latencies, self.start_limit(deadline))
            theirs, original = self._holder.contender, self.original.contender
            latencies = turns.race(ours, theirs, original, turns=SEARCH_TURNS, deadline=deadline)
            self._input_latencies += latencies[original]
            if not self._best or turns.is_faster(latencies[ours], than=latencies[theirs]):
                self._best, self._holder, loser = plan, variant, self._holder
            self._best_latencies = turns.medians(latencies[self._holder.contender])
            return _measured(pipeline, latencies[ours], latencies[original])
        finally:
            self._discard(loser)

    def _confirmed(self, plan: P, verify: Callable[[Model], str | None]) -> Variant | None:
        """The turns that made a plan the best favour it, so they do not count here."""
        timeout = self._harness.options.timeout
        if plan != self._best:
            self._best, self._holder = plan, self._apply(plan, timeout)
            self._unload_others()
        variant = self._holder
        progress.report(f"Confirming {variant.pipeline}")
        ours, theirs = variant.contender, self.original.contender
        end = time.monotonic() + _CONFIRMATION_SECONDS
        latencies = turns.race(ours, theirs, turns=CONFIRMATION_TURNS, deadline=end)
        self._candidates[plan] = _measured(variant.pipeline, latencies[ours], latencies[theirs])
        if not turns.is_faster(latencies[ours], than=latencies[theirs]):
            self._amend(plan, reason="no gain beyond the noise")
            return None
        progress.report(f"Verifying {variant.pipeline}")
        if problem := verify(variant.stage.model):
            self._amend(plan, outcome="not_verified", reason=problem)
            return None
        return variant

    def _amend(self, plan: P, **changes: Any) -> None:
        self._candidates[plan] = replace(self._candidates[plan], **changes)

    def _apply(self, plan: P, seconds: float) -> Variant:
        harness, original = self._harness, self.original.stage
        path, opening, steps = harness.new_path(), load_options(original.model), plan.steps()
        timeout = min(seconds, harness.options.timeout)
        harness.worker.configure(harness.options.op_libraries, timeout=timeout)
        report = harness.worker.ask(_rewrite, path_of(original.model), opening, steps, path)
        self._reports[plan] = report
        model, [entry] = load(path, **opening), original.entries
        shared = correspond(Interface(None, {entry.signature: entry}), model, is_partial=True)
        pipeline = format_pipeline(steps)
        stage = harness.stage(pipeline, model, shared.pairs[0][1])
        warnings = [warning for each in report.passes for warning in each.warnings]
        return Variant(pipeline, stage, self._contender(stage, original), warnings, path.parent)

    def _contender(self, stage: Stage, original: Stage | None) -> Contender:
        runs = [stage.entries[0].request(call) for call in self._calls]
        harness = self._harness
        return Contender(harness.worker, harness.prepare(stage, original), runs, harness.options)

    def _discard(self, variant: Variant) -> None:
        if variant.scratch:
            self._unload_others()
            shutil.rmtree(variant.scratch)

    def _unload_others(self) -> None:
        if self._harness.worker.is_running:
            loads = (self.original.contender.load, self._holder.contender.load)
            self._harness.worker.ask(timing.unload, keep=loads)


def _measured(pipeline: str, latencies: Latencies, original: Latencies) -> Candidate:
    return Candidate(
        pipeline=pipeline,
        outcome="measured",
        latency_seconds=turns.medians(latencies),
        speedups=turns.speedups(latencies, over=original),
    )


def _rewrite(
    host: Host, source: str, opening: Mapping[str, Any], steps: Sequence[Step], target: Path
) -> Report:
    """Runs in the worker, where a pass that crashes or hangs cannot take the tuner with it."""
    model = load(source, **opening)
    report = run_pipeline(model, steps)
    save(model, target)
    return report


def _digest(model: Model) -> bytes:
    source, digest = source_of(model), hashlib.sha256()
    assert source.file
    for path in (source.file, *(bundle.files(source.checkpoint) if source.checkpoint else ())):
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.digest()

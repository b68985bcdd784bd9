"""Searches for the fastest candidate, by changing one choice of the best plan so far.

What a plan is, and how it becomes a model, is a subclass's matter. Verifying costs more than
timing, so only the winner is verified, and the next best takes its place if it fails.
"""

import abc
import hashlib
import math
import shutil
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from graphrewrite import progress
from graphrewrite.errors import Error
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.xla_use import is_compiled_call
from graphrewrite.ir.core.module import source_of
from graphrewrite.measure import floor_search, samples, turns
from graphrewrite.measure.accuracy import Accuracy
from graphrewrite.measure.calls import Harness
from graphrewrite.measure.samples import Answerer, Samples
from graphrewrite.measure.tune_results import Candidate, Outcome
from graphrewrite.measure.turns import Contender, TooSlow
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.runtime.worker import timing

SEARCH_TURNS = 30
CONFIRMATION_TURNS = 40
_CONFIRMATION_SECONDS = 5.0
_GRACE_SECONDS = 10.0  # What a step gets at least, however little time is left.
_SETUP_SECONDS = 1.0
_FINALISTS_WHEN_LATE = 2

P = TypeVar("P", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A plan's result, ready to be timed."""

    name: str
    contender: Contender
    answers: Answerer
    files: Sequence[Path]  # Those with its graph and its weights.
    stage: Stage | None = None  # Of a TensorFlow model.
    layers: Sequence[str] = ()  # Those in lower precision.
    left: Mapping[str, str] = field(default_factory=dict)  # Those that cannot be, and why.
    warnings: Sequence[str] = ()
    scratch: Path | None = None  # A folder that goes when it loses.

    @classmethod
    def of_stage(
        cls,
        name: str,
        stage: Stage,
        original: Stage | None,
        harness: Harness,
        calls: Sequence[Inputs],
    ) -> "Variant":
        worker, options, [entry] = harness.worker, harness.options, stage.entries
        load, source = harness.prepare(stage, original), source_of(stage.model)
        has_state = stage.serving.has_state
        assert source.file
        return cls(
            name=name,
            contender=Contender(worker, load, [*map(entry.request, calls)], options),
            answers=samples.answerer(
                worker, load, entry.request, entry.outputs, options, has_state=has_state
            ),
            files=[source.file, *(bundle.files(source.checkpoint) if source.checkpoint else ())],
            stage=stage,
        )

    @property
    def needs_xla(self) -> bool:
        return self.stage is not None and any(map(is_compiled_call, self.stage.whole.nodes))


class CandidateSearch(abc.ABC, Generic[P]):
    """With `rows`, each candidate's accuracy is measured, and must meet the options' floor."""

    can_keep_input: ClassVar[bool] = True
    """Otherwise the fastest candidate wins even if the input is faster."""

    def __init__(self, harness: Harness, stage: Stage, calls: Sequence[Inputs]) -> None:
        self._harness, self._stage, self._calls = harness, stage, calls
        self.floor = harness.options.floor
        self.rows: Samples | None = None
        self.original = Variant.of_stage("", stage, None, harness, calls)
        self._candidates: dict[P, Candidate] = {}
        self._names_by_digest = {_digest(self.original): ""}
        self.best: P | None = None
        self._holder = self.original  # The result of the best plan, even if the input is faster.

        progress.report("Timing the input")
        began = time.monotonic()
        self.original.contender.warm_up(harness.options.timeout)
        self._input_start_seconds = time.monotonic() - began
        self._input_latencies = [self.original.contender.turn()]
        self._best_latencies = turns.medians(self._input_latencies)

    @abc.abstractmethod
    def _name(self, plan: P) -> str: ...

    @abc.abstractmethod
    def _apply(self, plan: P, seconds: float) -> Variant: ...

    @abc.abstractmethod
    def _variations(self) -> Iterable[P]:
        """What to try, in order, given `best`. A plan that was tried may come again."""

    @abc.abstractmethod
    def _lowerings(self) -> Iterable[Callable[[Sequence[str]], P]]:
        """For each lower precision: `best` in it, given the layers that stay in float."""

    def why_not_equal(self, variant: Variant) -> str | None:
        return None

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The input, and all that was considered."""
        own = _measured(self.original, self._input_latencies, self._input_latencies)
        return (own, *self._candidates.values())

    def start_limit(self, deadline: float) -> float:
        """For a first answer. XLA can compile for minutes, which must not end the search."""
        share = (deadline - time.monotonic()) / 2
        limit = max(share, _GRACE_SECONDS, 3 * self._input_start_seconds)
        return min(limit, self._harness.options.timeout)

    def setup_seconds(self, variant: Variant) -> float:
        """By how much a first call may be slower than later ones."""
        return math.inf if variant.needs_xla else max(self._input_start_seconds, _SETUP_SECONDS)

    def explore(self, deadline: float) -> None:
        """Whatever goes wrong with a candidate is only its outcome."""

        def untried() -> Iterator[P]:
            return (plan for plan in self._variations() if plan not in self._candidates)

        while (plan := next(untried(), None)) is not None:
            is_needed = self.best is None and not self.can_keep_input
            if time.monotonic() >= deadline and not is_needed:
                break
            self._try(plan, deadline)
        for plan in untried():
            self._record(plan, "out_of_time")

    def lower(self, last_start: float, deadline: float) -> None:
        """Tries each lower precision in all layers. Only one that pays is searched further."""
        for plan_keeping in list(self._lowerings()):
            try:
                plan = plan_keeping(())
            except Error:  # What it would lower has failed, and has its own row.
                continue
            if time.monotonic() < last_start:
                self._try(plan, deadline, plan_keeping)
            else:
                self._record(plan, "out_of_time")

    def choose(self, deadline: float) -> Variant:
        """The fastest that beats the input in fresh turns and is verified, or else the input."""
        gains = {
            plan: statistics.geometric_mean(candidate.speedups)
            for plan, candidate in self._candidates.items()
            if candidate.outcome == "measured"
        }
        finalists = [plan for plan in gains if gains[plan] >= turns.MIN_GAIN or plan == self.best]
        finalists.sort(key=lambda plan: (plan != self.best, -gains[plan]))
        for place, plan in enumerate(finalists):
            if place >= _FINALISTS_WHEN_LATE and time.monotonic() > deadline:
                break
            try:
                if variant := self._confirmed(plan):
                    return variant
            except Error as error:
                self._amend(plan, outcome="failed", reason=str(error))
        return self.original

    def _try(
        self, plan: P, deadline: float, plan_keeping: Callable[[Sequence[str]], P] | None = None
    ) -> None:
        progress.report(f"Trying {self._name(plan)}")
        variants: dict[P, Variant] = {}

        def trial(tried: P) -> Variant:
            for other in [each for each in variants if each != tried]:
                self._discard(variants.pop(other))
            if tried not in variants:
                seconds = max(deadline - time.monotonic(), _GRACE_SECONDS)
                variants[tried] = self._apply(tried, seconds)
            return variants[tried]

        try:
            variant = trial(plan)
            if self._is_duplicate(plan, variant, is_lowering=bool(plan_keeping)):
                return None
            is_faster = self._race(plan, variant, deadline)
            if is_faster and plan_keeping:
                assert self.rows
                choice = floor_search.search(
                    variant.layers,
                    lambda keep: trial(plan_keeping(keep)).answers,
                    *(self.rows, self.floor, deadline),
                )
                if not choice.is_met:
                    reason = "; ".join(choice.accuracy.shortfalls(self.floor))
                    return self._amend(plan, outcome="below_floor", reason=f"at best, {reason}")
                if choice.kept and self._candidates[plan].outcome == "measured":
                    self._amend(plan, outcome="below_floor", reason="too near the floor")
                left, variant = variant.left, trial(plan := plan_keeping([*choice.kept]))
                if choice.kept:
                    is_faster = self._race(plan, variant, deadline, choice.accuracy)
                    self._amend(plan, kept={**choice.kept, **left})
            if is_faster and self._candidates[plan].outcome == "measured":
                self.best, self._holder, variants[plan] = plan, variant, self._holder
                self._best_latencies = self._candidates[plan].latency_seconds
        except floor_search.OutOfTime:
            self._amend(plan, outcome="out_of_time")
        except Error as error:
            self._record(plan, "too_slow" if isinstance(error, TooSlow) else "failed", str(error))
        finally:
            for loser in variants.values():
                self._discard(loser)

    def _is_duplicate(self, plan: P, variant: Variant, *, is_lowering: bool) -> bool:
        if is_lowering and not variant.layers:
            self._record(plan, "duplicate", "no layer can take it")
            return True
        earlier = self._names_by_digest.setdefault(_digest(variant), variant.name)
        if earlier != variant.name:
            if not earlier and self.best is None:  # It changes nothing, but its variations may.
                self.best = plan
            self._record(plan, "duplicate", f"the same model as {earlier or 'the input'}")
        return earlier != variant.name

    def _race(
        self, plan: P, variant: Variant, deadline: float, accuracy: Accuracy | None = None
    ) -> bool:
        """Records its figures, and says whether it is the fastest so far."""
        ours, theirs, original = variant.contender, self._holder.contender, self.original.contender
        if self.best is None and not self.can_keep_input:
            ours.warm_up(self._harness.options.timeout)
        else:
            limit = self.start_limit(deadline)
            ours.screen(self._best_latencies, limit, self.setup_seconds(variant))
        latencies = turns.race(ours, theirs, original, turns=SEARCH_TURNS, deadline=deadline)
        self._input_latencies += latencies[original]
        self._best_latencies = turns.medians(latencies[theirs])
        self._candidates[plan] = _measured(variant, latencies[ours], latencies[original])
        if self.rows:
            accuracy = accuracy or self.rows.on_held_out(variant.answers)
            self._amend(plan, cosine=accuracy.cosine, top1=accuracy.top1, kept=variant.left)
            if not accuracy.meets(self.floor):
                self._amend(plan, outcome="below_floor")
        return self.best is None or turns.is_faster(latencies[ours], than=latencies[theirs])

    def _confirmed(self, plan: P) -> Variant | None:
        """The turns that made a plan the best favour it, so they do not count here."""
        if plan != self.best:
            self.best, self._holder = plan, self._apply(plan, self._harness.options.timeout)
            self._unload_others()
        variant = self._holder
        progress.report(f"Confirming {variant.name}")
        ours, theirs = variant.contender, self.original.contender
        end = time.monotonic() + _CONFIRMATION_SECONDS
        latencies = turns.race(ours, theirs, turns=CONFIRMATION_TURNS, deadline=end)
        fresh = _measured(variant, latencies[ours], latencies[theirs])
        self._amend(plan, latency_seconds=fresh.latency_seconds, speedups=fresh.speedups)
        if self.can_keep_input and not turns.is_faster(latencies[ours], than=latencies[theirs]):
            self._amend(plan, reason="no gain beyond the noise")
            return None
        if problem := self.why_not_equal(variant):
            self._amend(plan, outcome="not_verified", reason=problem)
            return None
        return variant

    def _record(self, plan: P, outcome: Outcome, reason: str = "") -> None:
        self._candidates[plan] = Candidate(
            pipeline=self._name(plan), outcome=outcome, reason=reason
        )

    def _amend(self, plan: P, **changes: Any) -> None:
        self._candidates[plan] = replace(self._candidates[plan], **changes)

    def _discard(self, variant: Variant) -> None:
        self._unload_others()
        if variant.scratch:
            shutil.rmtree(variant.scratch)

    def _unload_others(self) -> None:
        if self._harness.worker.is_running:
            loads = (self.original.contender.load, self._holder.contender.load)
            self._harness.worker.ask(timing.unload, keep=loads)


def _measured(variant: Variant, latencies: turns.Latencies, original: turns.Latencies) -> Candidate:
    return Candidate(
        pipeline=variant.name,
        outcome="measured",
        latency_seconds=turns.medians(latencies),
        speedups=turns.speedups(latencies, over=original),
        size_bytes=sum(path.stat().st_size for path in variant.files),
    )


def _digest(variant: Variant) -> bytes:
    digest = hashlib.sha256()
    for path in variant.files:
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.digest()

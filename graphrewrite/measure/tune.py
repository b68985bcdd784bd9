"""Chooses among pipelines by measuring their results on this machine.

The candidates are tried in order. Each is applied, verified, and timed in alternating turns with
the input and with the best so far, whose place it takes only by a gain beyond the noise.
"""

import dataclasses
import filecmp
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from graphrewrite import progress
from graphrewrite.errors import Error, UsageError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import path_of
from graphrewrite.execution.staging.interface import Entry, Interface, correspond
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.module import source_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import load, load_options
from graphrewrite.measure.calls import (
    Harness,
    as_model_error,
    check_batch_size,
    choose_call,
    notes_on_inputs,
    open_harness,
)
from graphrewrite.measure.tune_results import Candidate, Outcome, Tuning
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Load
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.writers.saving import save

Verifier: TypeAlias = Callable[[Model, Model, Options], str | None]
"""Gives the reason why the second model may not stand in for the first, if there is one."""

Latencies: TypeAlias = list[list[float]]
"""In seconds, for each turn and in it for each batch size."""

_NAME = "The model"
_MIN_TURNS, _MAX_TURNS = 6, 16
_TURN_SECONDS = 0.04
_WARM_UP_SECONDS = 0.1
_MAX_TIMING_SECONDS = 10  # For one candidate, once it has had its least number of turns.
# Two sessions of one model differ by about this much, however many turns they are given.
_MIN_GAIN = 1.03
_SIGNIFICANCE = 0.02


@dataclass(frozen=True)
class _Variant:
    """A pipeline's result, ready to be timed."""

    pipeline: str
    stage: Stage
    load: Load
    warnings: Sequence[str] = ()


def tune(
    model: Model,
    pipelines: Sequence[Sequence[Step]],
    options: Options,
    *,
    signature: str | None,
    batch_sizes: Sequence[int],
    seconds: float,
    verify: Verifier,
    write: Callable[[Model], None],
) -> Tuning:
    """Tries `pipelines` for `seconds`, and calls `write` with the fastest model, or the input."""
    if not 0 < seconds < math.inf:
        raise UsageError(f"seconds must be a positive number, not {seconds}.")
    if not batch_sizes:
        raise UsageError("batch_sizes needs at least one size.")
    for size in batch_sizes:
        check_batch_size(size)
    sizes = list(dict.fromkeys(map(int, batch_sizes)))
    deadline = time.monotonic() + seconds
    entry, given = choose_call(model, signature, options)

    with open_harness(options) as harness:
        stage = harness.stage(_NAME, model, entry)
        original = _Variant("", stage, harness.prepare(stage))
        calls = [harness.find_inputs(stage, original.load, given, size) for size in sizes]
        tuner = _Tuner(harness, original, calls, deadline, verify)
        with as_model_error(_NAME):
            tuner.time_original()
        candidates = [
            tuner.attempt(steps, f"{number} of {len(pipelines)}")
            for number, steps in enumerate(pipelines, 1)
        ]
        best = tuner.best
        write(best.stage.model)

    notes = [
        n
        for size, call in zip(sizes, calls, strict=True)
        for n in notes_on_inputs(entry, given, call, size)
    ]
    return Tuning(
        signature=entry.signature,
        batch_sizes=tuple(sizes),
        pipeline=best.pipeline,
        candidates=(_measured("", tuner.original_latencies, tuner.original_latencies), *candidates),
        notes=tuple(dict.fromkeys([*notes, *best.warnings])),
    )


class _Tuner:
    def __init__(
        self,
        harness: Harness,
        original: _Variant,
        calls: Sequence[Inputs],
        deadline: float,
        verify: Verifier,
    ) -> None:
        self._harness = harness
        self._original = original
        self._calls = calls
        self._deadline = deadline
        self._verify = verify
        self._tried = {original.pipeline: original.stage.model}
        self.best = original
        self.original_latencies: Latencies = []

    def time_original(self) -> None:
        progress.report("Timing the input")
        self._turn(self._original, _WARM_UP_SECONDS)
        self.original_latencies.append(self._turn(self._original, _TURN_SECONDS))

    def attempt(self, steps: Sequence[Step], position: str) -> Candidate:
        """Whatever goes wrong with a candidate is only its outcome."""
        pipeline = format_pipeline(steps)
        if self._seconds_left() <= 0:
            return Candidate(pipeline=pipeline, outcome="out_of_time")
        try:
            return self._attempt(steps, pipeline, f"{pipeline} ({position})")
        except Error as error:
            if self._seconds_left() <= 0:
                return Candidate(pipeline=pipeline, outcome="out_of_time")
            return Candidate(pipeline=pipeline, outcome="failed", reason=str(error))

    def _attempt(self, steps: Sequence[Step], pipeline: str, label: str) -> Candidate:
        progress.report(f"Applying {label}")
        original = self._original.stage.model
        path, opening = self._harness.new_path(), load_options(original)
        warnings = self._ask(_apply, path_of(original), opening, steps, path)
        model = load(path, **opening)
        for earlier, other in self._tried.items():
            if _has_same_files(model, other):
                reason = f"the same model as {earlier or 'the input'}"
                return Candidate(pipeline=pipeline, outcome="duplicate", reason=reason)
        self._tried[pipeline] = model

        progress.report(f"Verifying {label}")
        options = dataclasses.replace(self._harness.options, timeout=self._time_limit())
        if problem := self._verify(original, model, options):
            outcome: Outcome = "not_verified" if self._seconds_left() > 0 else "out_of_time"
            return Candidate(pipeline=pipeline, outcome=outcome, reason=problem)

        progress.report(f"Timing {label}")
        stage = self._harness.stage(pipeline, model, self._entry_in(model))
        variant = _Variant(
            pipeline, stage, self._harness.prepare(stage, self._original.stage), warnings
        )
        latencies = self._time_in_turns(
            {s.pipeline: s for s in (self._original, self.best, variant)}
        )
        self.original_latencies += latencies[""]
        if is_faster(latencies[pipeline], than=latencies[self.best.pipeline]):
            self.best = variant
        return _measured(pipeline, latencies[pipeline], latencies[""])

    def _entry_in(self, model: Model) -> Entry:
        [entry] = self._original.stage.entries
        shared = correspond(Interface(None, {entry.signature: entry}), model, is_partial=True)
        return shared.pairs[0][1]

    def _time_in_turns(self, variants: Mapping[str, _Variant]) -> dict[str, Latencies]:
        self._ask(timing.unload, keep=tuple(variant.load for variant in variants.values()))
        for variant in variants.values():
            self._turn(variant, _WARM_UP_SECONDS)
        latencies: dict[str, Latencies] = {pipeline: [] for pipeline in variants}
        enough = min(time.monotonic() + _MAX_TIMING_SECONDS, self._deadline)
        for turn in range(_MAX_TURNS):
            if turn >= _MIN_TURNS and time.monotonic() > enough:
                break
            for pipeline in list(variants)[:: -1 if turn % 2 else 1]:
                latencies[pipeline].append(self._turn(variants[pipeline], _TURN_SECONDS))
        return latencies

    def _turn(self, variant: _Variant, seconds: float) -> list[float]:
        runs = map(variant.stage.entries[0].request, self._calls)
        return [self._ask(timing.latency, variant.load, run, seconds, min_calls=1) for run in runs]

    def _ask(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        worker = self._harness.worker
        worker.configure(self._harness.options.op_libraries, timeout=self._time_limit())
        return worker.ask(function, *args, **keywords)

    def _time_limit(self) -> float:
        """For one request. A candidate that is nearly done gets a little longer."""
        return min(self._harness.options.timeout, max(self._seconds_left(), _MAX_TIMING_SECONDS))

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()


def is_faster(latencies: Latencies, *, than: Latencies) -> bool:
    """By a sign test on the turns, each of which gives the geometric mean over the batch sizes."""
    gains = [
        statistics.geometric_mean(b / a for a, b in zip(ours, theirs, strict=True))
        for ours, theirs in zip(latencies, than, strict=True)
    ]
    turns, wins = len(gains), sum(gain > 1 for gain in gains)
    by_chance = sum(math.comb(turns, count) for count in range(wins, turns + 1)) / 2**turns
    return by_chance <= _SIGNIFICANCE and statistics.median(gains) >= _MIN_GAIN


def _measured(pipeline: str, latencies: Latencies, original: Latencies) -> Candidate:
    ours, theirs = (list(zip(*turns, strict=True)) for turns in (latencies, original))
    return Candidate(
        pipeline=pipeline,
        outcome="measured",
        latency_seconds=tuple(map(statistics.median, ours)),
        speedups=tuple(
            statistics.median(b / a for a, b in zip(own, other, strict=True))
            for own, other in zip(ours, theirs, strict=True)
        ),
    )


def _apply(
    host: Host, source: str, opening: Mapping[str, Any], steps: Sequence[Step], target: Path
) -> list[str]:
    """Runs in the worker, where a pass that crashes or hangs cannot take the tuner with it."""
    model = load(source, **opening)
    report = run_pipeline(model, steps)
    save(model, target)
    return [warning for each in report.passes for warning in each.warnings]


def _has_same_files(a: Model, b: Model) -> bool:
    def files(model: Model) -> list[Path]:
        source = source_of(model)
        assert source.file
        return [source.file, *(bundle.files(source.checkpoint) if source.checkpoint else ())]

    ours, theirs = files(a), files(b)
    return len(ours) == len(theirs) and all(
        filecmp.cmp(one, other, shallow=False) for one, other in zip(ours, theirs, strict=True)
    )

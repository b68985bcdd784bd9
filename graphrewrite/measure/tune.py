"""Finds the fastest pipeline on this machine, and then the server's best settings for its result.

The pipeline is chosen under the default settings, so that it pays even if nobody copies the others.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.xla_use import XLA_FLAG
from graphrewrite.ir.model import Model
from graphrewrite.measure import samples
from graphrewrite.measure.calls import (
    Harness,
    as_model_error,
    batch_size_of,
    check_batch_size,
    choose_entry,
    notes_on_inputs,
    open_harness,
)
from graphrewrite.measure.samples import Samples
from graphrewrite.measure.tune_pipelines import Choices, P, PipelineSearch
from graphrewrite.measure.tune_results import ServerTrial, Tuning
from graphrewrite.measure.tune_search import CandidateSearch, Variant
from graphrewrite.measure.tune_settings import SettingsSearch

Verifier: TypeAlias = Callable[[Model, Model, Options], str | None]
"""Gives the reason why the second model may not stand in for the first, if there is one."""

DEFAULT_BATCH_SIZES = (1, 32)
NAME = "The model"

_MAX_SHAPES = 4
# Of the time: when the last pipeline starts, and under a floor the last one and the last precision.
_PIPELINES_SHARE, _FLOAT_SHARE, _PRECISIONS_SHARE = 0.6, 0.3, 0.8
_LAYERS_SHARE = 2.0  # A search of layers that is given up has wasted all its time.
_TOP1_SLACK = 0.1


@dataclass(frozen=True)
class Budget:
    began: float
    seconds: float

    @classmethod
    def of(cls, seconds: float) -> "Budget":
        if not 0 < seconds < math.inf:
            raise UsageError(f"seconds must be a positive number, not {seconds}.")
        return cls(time.monotonic(), seconds)

    def after(self, share: float) -> float:
        return self.began + share * self.seconds

    def spend_on(self, search: CandidateSearch[Any], share: float) -> None:
        """`share` is for a search without a floor."""
        search.explore(self.after(_FLOAT_SHARE if search.rows else share))
        if search.rows:
            search.lower(self.after(_PRECISIONS_SHARE), self.after(_LAYERS_SHARE))


@dataclass(frozen=True)
class Workload:
    """The input on disk, and the calls that are timed."""

    stage: Stage
    calls: Sequence[Inputs]
    batch_sizes: tuple[int, ...]
    notes: Sequence[str]

    @classmethod
    def of(
        cls,
        harness: Harness,
        model: Model,
        entry: Entry,
        given: Sequence[Inputs],
        batch_sizes: Sequence[int] | None,
    ) -> "Workload":
        is_data_set = len(given) == 1 and samples.rows_of(given[0], entry) > samples.MAX_BATCH
        if harness.options.floor and is_data_set and batch_sizes is None:
            batch_sizes = DEFAULT_BATCH_SIZES
        requests, notes = _requests(given, batch_sizes)
        stage = harness.stage(NAME, model, entry)
        load = harness.prepare(stage)
        calls = [harness.find_inputs(stage, load, *request) for request in requests]
        sizes = []
        for (inputs, size), call in zip(requests, calls, strict=True):
            sizes.append(size or batch_size_of(entry, call))
            notes += notes_on_inputs(entry, inputs, call, size)
        return cls(stage, calls, tuple(sizes), notes)

    def result(
        self, search: CandidateSearch[Any], best: Variant, notes: Iterable[str] = ()
    ) -> Tuning:
        [row] = (each for each in search.candidates if each.pipeline == best.name)
        rows = search.rows
        on_rows = rows.notes(search.floor) if rows else ()
        return Tuning(
            signature=self.stage.entries[0].signature,
            batch_sizes=self.batch_sizes,
            pipeline=best.name,
            candidates=search.candidates,
            input_shapes=tuple({name: x.shape for name, x in call.items()} for call in self.calls),
            speedups=row.speedups,
            notes=tuple(dict.fromkeys([*self.notes, *on_rows, *notes, *best.warnings])),
        )


def tune(
    model: Model,
    choices: Choices[P],
    options: Options,
    *,
    signature: str | None,
    batch_sizes: Sequence[int] | None,
    seconds: float,
    verify: Verifier,
    write: Callable[[Model], None],
) -> Tuning:
    """Searches for `seconds`, and calls `write` with the fastest model, or the input."""
    budget, entries = Budget.of(seconds), interface_of(model).entries
    all_calls = samples.read_calls(options.feeds, list(entries.values()))
    entry = choose_entry(entries, all_calls, signature)
    given, deadline = all_calls[entry.name], budget.after(1)
    exact = replace(options, min_cosine=None, min_top1=None)
    if options.floor:
        samples.require_enough(given, entry, options.floor)
    if options.feeds is not None:
        parts = ((e, all_calls[e.name]) for e in entries.values())
        cut = [(e, samples.first_batches(c, e) if options.floor else c) for e, c in parts]
        exact = replace(exact, feeds=[f for e, calls in cut for f in samples.as_feeds(calls, e)])

    def why_not_equal(variant: Variant) -> str | None:
        assert variant.stage
        lenient = variant.layers and search.rows
        chosen = _for_a_part(options, exact, search.rows, given, entry) if lenient else exact
        return verify(workload.stage.model, variant.stage.model, chosen)

    with open_harness(options) as harness:
        workload = Workload.of(harness, model, entry, given, batch_sizes)
        with as_model_error(NAME):
            search = PipelineSearch(harness, workload.stage, workload.calls, choices, why_not_equal)
        if options.floor:
            batches, folder = samples.in_batches(given, entry), harness.new_path().parent
            search.rows = Samples(batches, model, entry, search.original.answers, folder)
        budget.spend_on(search, _PIPELINES_SHARE)
        explored = time.monotonic()
        best = search.choose(deadline)
        # The settings will be confirmed and verified too, which takes about as long.
        last_start = deadline - (time.monotonic() - explored)

        [row] = (each for each in search.candidates if each.pipeline == best.name)
        default = ServerTrial(
            environment={},
            flags=(XLA_FLAG,) * best.needs_xla,
            outcome="measured",
            latency_seconds=row.latency_seconds,
            speedups=row.speedups,
        )
        with SettingsSearch(best.contender, search.original.contender, default) as settings:
            settings.explore(last_start, search.start_limit(deadline), search.setup_seconds(best))
            chosen = settings.choose(lambda: why_not_equal(best))
        assert best.stage
        write(best.stage.model)
        return replace(
            workload.result(search, best),
            server_trials=tuple(settings.trials.values()),
            environment=chosen.environment,
            flags=chosen.flags,
            speedups=chosen.speedups,
        )


def _for_a_part(
    options: Options, exact: Options, rows: Samples | None, given: Sequence[Inputs], entry: Entry
) -> Options:
    """For `verify`, which adds the other loaders and signatures, but sees only a few batches.

    Those may hold all the changes of class that the floor allows the held-out rows.
    """
    least = options.min_top1
    if least is not None and rows:
        part = rows.rows(samples.first_batches(given, entry)) / rows.rows(rows.held_out)
        least = max(1 - (1 - least) / part, least - _TOP1_SLACK, 0)
    return replace(exact, min_cosine=options.min_cosine, min_top1=least)


def _requests(
    given: Sequence[Inputs], batch_sizes: Sequence[int] | None
) -> tuple[list[tuple[Inputs | None, int | None]], list[str]]:
    """The inputs to start from, each with the batch size to give it; and notes."""
    if batch_sizes is None and given:
        by_shape = {tuple(sorted((k, v.shape) for k, v in each.items())): each for each in given}
        calls = sorted(by_shape.values(), key=lambda each: sum(v.size for v in each.values()))
        if (count := len(calls)) <= _MAX_SHAPES:
            return [(each, None) for each in calls], []
        places = ((count - 1) * n // (_MAX_SHAPES - 1) for n in range(_MAX_SHAPES))
        note = f"Of the feeds' {count} sizes, {_MAX_SHAPES} were timed, from least to greatest"
        return [(calls[place], None) for place in places], [note]
    sizes = DEFAULT_BATCH_SIZES if batch_sizes is None else batch_sizes
    if not sizes:
        raise UsageError("batch_sizes needs at least one size.")
    for size in sizes:
        check_batch_size(size)
    return [(next(iter(given), None), size) for size in dict.fromkeys(map(int, sizes))], []

"""Finds the fastest pipeline on this machine, and then the server's best settings for its result.

The pipeline is chosen under the default settings, so that it pays even if nobody copies the others.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.xla_use import XLA_FLAG, is_compiled_call
from graphrewrite.ir.model import Model
from graphrewrite.measure.calls import (
    as_model_error,
    batch_size_of,
    check_batch_size,
    choose_calls,
    notes_on_inputs,
    open_harness,
)
from graphrewrite.measure.tune_pipelines import P, PipelineSearch, Variant, Variations
from graphrewrite.measure.tune_results import ServerTrial, Tuning
from graphrewrite.measure.tune_settings import SettingsSearch

Verifier: TypeAlias = Callable[[Model, Model, Options], str | None]
"""Gives the reason why the second model may not stand in for the first, if there is one."""

DEFAULT_BATCH_SIZES = (1, 32)

_NAME = "The model"
_MAX_SHAPES = 4
_PIPELINES_SHARE = 0.6  # Of the time. What they leave goes to the settings.


def tune(
    model: Model,
    variations: Variations[P],
    options: Options,
    *,
    signature: str | None,
    batch_sizes: Sequence[int] | None,
    seconds: float,
    verify: Verifier,
    write: Callable[[Model], None],
) -> Tuning:
    """Searches for `seconds`, and calls `write` with the fastest model, or the input."""
    if not 0 < seconds < math.inf:
        raise UsageError(f"seconds must be a positive number, not {seconds}.")
    began = time.monotonic()
    deadline = began + seconds
    entry, given = choose_calls(model, signature, options)
    requests, notes = _requests(given, batch_sizes)

    with open_harness(options) as harness:
        stage = harness.stage(_NAME, model, entry)
        load = harness.prepare(stage)
        calls = [harness.find_inputs(stage, load, *request) for request in requests]
        with as_model_error(_NAME):
            search = PipelineSearch[P](harness, stage, calls)
        search.explore(variations, began + seconds * _PIPELINES_SHARE)
        explored = time.monotonic()
        best = search.choose(lambda candidate: verify(stage.model, candidate, options), deadline)
        # The settings will be confirmed and verified too, which takes about as long.
        last_start = deadline - (time.monotonic() - explored)

        [row] = (each for each in search.candidates if each.pipeline == best.pipeline)
        default = ServerTrial(
            environment={},
            flags=(XLA_FLAG,) * _needs_xla(best),
            outcome="measured",
            latency_seconds=row.latency_seconds,
            speedups=row.speedups,
        )
        with SettingsSearch(best.contender, search.original.contender, default) as settings:
            settings.explore(last_start, search.start_limit(deadline))
            chosen = settings.choose(lambda: verify(stage.model, best.stage.model, options))
        write(best.stage.model)

    sizes = []
    for (inputs, size), call in zip(requests, calls, strict=True):
        sizes.append(size or batch_size_of(entry, call))
        notes += notes_on_inputs(entry, inputs, call, size)
    return Tuning(
        signature=entry.signature,
        batch_sizes=tuple(sizes),
        pipeline=best.pipeline,
        candidates=search.candidates,
        input_shapes=tuple({name: value.shape for name, value in c.items()} for c in calls),
        server_trials=tuple(settings.trials.values()),
        environment=chosen.environment,
        flags=chosen.flags,
        speedups=chosen.speedups,
        notes=tuple(dict.fromkeys([*notes, *best.warnings])),
    )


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


def _needs_xla(variant: Variant) -> bool:
    return any(map(is_compiled_call, variant.stage.whole.nodes))

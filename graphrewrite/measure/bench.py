"""Measures how fast one or two models load and answer, and how much memory that takes.

Each round loads every model in a fresh process. The processes then take short turns at answering,
so that a change in the machine's speed reaches both alike, and who goes first alternates.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphrewrite import progress
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.converted_files import match_file
from graphrewrite.execution.staging.interface import Entry, Interface, correspond
from graphrewrite.ir.model import Model
from graphrewrite.measure.bench_results import Benchmark, Samples
from graphrewrite.measure.calls import (
    as_model_error,
    check_batch_size,
    choose_call,
    notes_on_inputs,
    open_harness,
)
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Load, Run
from graphrewrite.runtime.worker.process import Worker

DEFAULT_ROUNDS = 4  # Even, so that each model goes first equally often.

_TURNS = 10
_TURN_SECONDS = 0.05
_WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class _Subject:
    """A model under measurement."""

    name: str
    load: Load
    run: Run
    samples: Samples = field(default_factory=Samples)


def bench(
    a: Model,
    b: Model | str | None,
    options: Options,
    *,
    signature: str | None = None,
    batch_size: int | None = None,
    rounds: int = DEFAULT_ROUNDS,
) -> Benchmark:
    """Times one call: the first of the feeds, or else a generated one.

    A string for `b` is the path of an ONNX or TFLite file.
    """
    if rounds < 1:
        raise UsageError(f"rounds must be at least 1, not {rounds}.")
    check_batch_size(batch_size)
    file = match_file(a, b, signature) if isinstance(b, str) else None
    entry, given = choose_call(a, file.entry.signature if file else signature, options)
    if file:
        if file.gaps:
            raise UsageError(f"A and B cannot be given the same call: {'; '.join(file.gaps)}.")
        entry = file.entry
    parts = [("A", a, entry)]
    notes: list[str] = []
    if isinstance(b, Model):
        ours, theirs, notes = _counterparts(entry, b)
        parts = [("A", a, ours), ("B", b, theirs)]

    with open_harness(options) as harness:
        stages = [harness.stage(*part) for part in parts]
        loads = [harness.prepare(*pair) for pair in zip(stages, reversed(stages), strict=True)]
        inputs = harness.find_inputs(stages[0], loads[0], given, batch_size)
        notes += notes_on_inputs(entry, given, inputs, batch_size)
        subjects = []
        for stage, load in zip(stages, loads, strict=True):
            subjects.append(_Subject(stage.name, load, stage.entries[0].request(inputs)))
            # A failure should come before any round, and the files should be in the page cache.
            with as_model_error(stage.name):
                harness.worker.ask(timing.latency, load, subjects[-1].run, 0)
                harness.worker.ask(timing.unload)
            if count := len(stage.made_up_variables):
                notes.append(
                    f"{count} of {stage.name}'s variables had no value and got seeded ones"
                )
        if file:
            subjects.append(_Subject("B", *file.requests(inputs)))
        for number in range(rounds):
            progress.report(f"Round {number + 1} of {rounds}")
            _measure_round(_in_turn(subjects, number), options)

    return Benchmark(
        signature=entry.signature,
        input_shapes={name: value.shape for name, value in inputs.items()},
        rounds=rounds,
        a=subjects[0].samples,
        b=None if b is None else subjects[1].samples,
        notes=tuple(notes),
    )


def _counterparts(entry: Entry, b: Model) -> tuple[Entry, Entry, list[str]]:
    """The entry as A and B share it, and how it changed."""
    shared = correspond(Interface(None, {entry.signature: entry}), b, is_partial=True)
    changes = shared.changes + shared.gaps
    if not shared.pairs:
        raise UsageError(f"A and B cannot be given the same call: {'; '.join(changes)}.")
    return *shared.pairs[0], changes


def _measure_round(subjects: Sequence[_Subject], options: Options) -> None:
    with contextlib.ExitStack() as stack:
        workers = {s.name: stack.enter_context(contextlib.closing(Worker())) for s in subjects}
        for one in subjects:
            with as_model_error(one.name):
                workers[one.name].configure(options.op_libraries, timeout=options.timeout)
                start = workers[one.name].ask(timing.start, one.load, one.run)
                workers[one.name].ask(timing.latency, one.load, one.run, _WARM_UP_SECONDS)
            one.samples.load_seconds.append(start.load_seconds)
            one.samples.first_answer_seconds.append(start.first_answer_seconds)
        for turn in range(_TURNS):
            for one in _in_turn(subjects, turn):
                with as_model_error(one.name):
                    seconds = workers[one.name].ask(
                        timing.latency, one.load, one.run, _TURN_SECONDS
                    )
                one.samples.latency_seconds.append(seconds)
        for one in subjects:
            one.samples.peak_memory_bytes.append(workers[one.name].ask(timing.peak_memory))


def _in_turn(subjects: Sequence[_Subject], number: int) -> Sequence[_Subject]:
    return subjects[::-1] if number % 2 else subjects

"""Measures how fast one or two models load and answer, and how much memory that takes.

Each round loads every model in a fresh process. The processes then take short turns at answering,
so that a change in the machine's speed reaches both alike, and who goes first alternates.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphrewrite.errors import ModelError, UsageError, suggestion
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, Interface, correspond, interface_of
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.ir.model import Model
from graphrewrite.measure.bench_results import Benchmark, Samples
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Crashed, Load, Rejected, Run, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker

DEFAULT_ROUNDS = 4  # Even, so that each model goes first equally often.

_TURNS = 10
_TURN_SECONDS = 0.05
_WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class _Contestant:
    name: str
    load: Load
    run: Run
    samples: Samples = field(default_factory=Samples)


def bench(
    a: Model,
    b: Model | None,
    options: Options,
    *,
    signature: str | None = None,
    rounds: int = DEFAULT_ROUNDS,
    on_round: Callable[[int], None] = lambda number: None,
) -> Benchmark:
    """Times one call: the first of the feeds, or else a generated one."""
    if rounds < 1:
        raise UsageError(f"rounds must be at least 1, not {rounds}.")
    interface = interface_of(a)
    given = assign(read_feeds(options.feeds), list(interface.entries.values()))
    fed = [key for key, entry in interface.entries.items() if given[entry.name]]
    entry = _choose_entry(interface, signature, fed)
    parts = [("A", a, entry)]
    notes: list[str] = []
    if b is not None:
        ours, theirs, notes = _counterparts(entry, b)
        parts = [("A", a, ours), ("B", b, theirs)]

    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder:
        stages = [Stage(n, on_disk(model, Path(folder, n)), [own]) for n, model, own in parts]
        for stage, other in zip(stages, reversed(stages), strict=True):
            stage.prepare(other, options.seed)
            _check_runnable(stage, options)
            if count := len(stage.made_up_variables):
                notes.append(
                    f"{count} of {stage.name}'s variables had no value and got seeded ones"
                )
        inputs, contestants = _rehearse(stages, given[entry.name][:1], options, Path(folder))
        for number in range(rounds):
            on_round(number)
            _play_round(_in_turn(contestants, number), options)

    return Benchmark(
        signature=entry.signature,
        input_shapes={name: value.shape for name, value in inputs.items()},
        rounds=rounds,
        a=contestants[0].samples,
        b=None if b is None else contestants[1].samples,
        notes=tuple(notes),
    )


def _choose_entry(interface: Interface, signature: str | None, fed: Sequence[str | None]) -> Entry:
    entries = interface.entries
    if signature is not None:
        if signature not in entries:
            hint = suggestion(signature, filter(None, entries))
            raise UsageError(f"A has no signature {signature!r}.{hint}")
        if fed and signature not in fed:
            raise UsageError(f"The feeds have nothing for the signature {signature!r}.")
        return entries[signature]
    candidates = fed or list(entries)
    if not candidates:
        raise UsageError("A has no signature and no output to run; name some with --outputs.")
    for key in (None, "serving_default"):
        if key in candidates:
            return entries[key]
    if len(candidates) > 1:
        raise UsageError(f"Choose one of {', '.join(map(repr, candidates))} with --signature.")
    return entries[candidates[0]]


def _counterparts(entry: Entry, b: Model) -> tuple[Entry, Entry, list[str]]:
    """The entry as A and B share it, and how it changed."""
    shared = correspond(Interface(None, {entry.signature: entry}), b, is_partial=True)
    changes = shared.changes + shared.gaps
    if not shared.pairs:
        raise UsageError(f"A and B cannot be given the same call: {'; '.join(changes)}.")
    return *shared.pairs[0], changes


def _check_runnable(stage: Stage, options: Options) -> None:
    [entry] = stage.entries
    for port in entry.inputs.values():
        if port.dtype.numpy is None:
            raise ModelError(f"The input {port.name!r} is a {port.dtype}, which cannot be fed.")
    if not options.allow_unsafe and (refusal := next(safety.refusals([stage]), None)):
        raise UsageError(f"{refusal}.")


def _rehearse(
    stages: Sequence[Stage], given: list[Inputs], options: Options, folder: Path
) -> tuple[Inputs, list[_Contestant]]:
    """Finds the call and tries it on each model, which also brings their files into the cache."""
    with shared_worker() as worker:
        try:
            with _blaming("A"):
                worker.configure(options.op_libraries, timeout=options.timeout)
                inputs = _find_inputs(stages[0], worker, given, options.seed, folder)
            contestants = []
            for stage in stages:
                load = stage.load(PLAIN_LOADERS[stage.model.kind], soft_placement=True)
                run = stage.entries[0].request(inputs)
                with _blaming(stage.name):
                    worker.ask(timing.rehearse, load, run)
                contestants.append(_Contestant(stage.name, load, run))
            return inputs, contestants
        finally:
            worker.release()


def _find_inputs(
    stage: Stage, worker: Worker, given: list[Inputs], seed: int, folder: Path
) -> Inputs:
    [entry] = stage.entries
    planner = Planner(stage, worker, {entry.name: given}, seed)
    plan = planner.plan([PLAIN_LOADERS[stage.model.kind]], folder, has_state=False)
    if not plan.steps:
        raise ModelError("; ".join(plan.obstacles))
    calls = [step.inputs for step in plan.steps]
    batched = [name for name, port in entry.inputs.items() if port.shape and port.shape[0] is None]
    single = (call for call in calls if all(len(call[k]) == 1 for k in batched if k in call))
    return next(single, calls[0])


def _play_round(contestants: Sequence[_Contestant], options: Options) -> None:
    with contextlib.ExitStack() as stack:
        workers = {c.name: stack.enter_context(contextlib.closing(Worker())) for c in contestants}
        for one in contestants:
            with _blaming(one.name):
                workers[one.name].configure(options.op_libraries, timeout=options.timeout)
                start = workers[one.name].ask(timing.start, one.load, one.run)
                workers[one.name].ask(timing.latency, _WARM_UP_SECONDS)
            one.samples.load_seconds.append(start.load_seconds)
            one.samples.first_answer_seconds.append(start.first_answer_seconds)
        for turn in range(_TURNS):
            for one in _in_turn(contestants, turn):
                with _blaming(one.name):
                    seconds = workers[one.name].ask(timing.latency, _TURN_SECONDS)
                one.samples.latency_seconds.append(seconds)
        for one in contestants:
            one.samples.peak_memory_bytes.append(workers[one.name].ask(timing.peak_memory))


def _in_turn(contestants: Sequence[_Contestant], number: int) -> Sequence[_Contestant]:
    return contestants[::-1] if number % 2 else contestants


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Rejected, Crashed, Stopped) as error:
        raise ModelError(f"{name} cannot be measured: {error}") from error

"""Compares a model with answers that come from elsewhere: a file, or another runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.feeds import ANSWERS, calls_of, read_feeds
from graphrewrite.execution.options import Feeds, Options
from graphrewrite.execution.planning.planner import PlannedCall
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import optional_inputs
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.runtime.worker.messages import Array, Loader
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.verification.compare_runs import Judge
from graphrewrite.verification.results import Findings
from graphrewrite.verification.runs import Quantity, Record, Runner
from graphrewrite.verification.verdicts import Comparer

AnsweredCall = tuple[PlannedCall, Mapping[str, Array]]
"""A call, and the expected values of some of its outputs."""


def judge_answers(
    stage: Stage,
    calls: Sequence[AnsweredCall],
    loaders: Sequence[Loader],
    options: Options,
    worker: Worker,
    folder: Path,
    *,
    other: str = "the expected answer is",
) -> Findings:
    """Makes the calls through each loader. `other` introduces an answer in a message."""
    answers, findings = Record(), Findings()
    for step, (call, outputs) in enumerate(calls):
        for name, value in outputs.items():
            answers.values[Quantity(call.entry, name)][step] = value
    runner = Runner([call for call, _ in calls], worker)
    judge = Judge(Comparer(stage, runner, options, folder, other), findings)
    for loader in loaders:
        if judge.judge_answers(answers, loader) and loader is Loader.META_GRAPH:
            break
    judge.report_entries_not_run()
    return findings


def read_answered_calls(
    model: Model, entries: Sequence[Entry], feeds: Feeds, expected: Feeds
) -> tuple[list[Entry], list[AnsweredCall]]:
    """Pairs each request with its answer. The entries keep only the outputs that have any."""
    requests, responses = read_feeds(feeds), read_feeds(expected, ANSWERS)
    if len(requests) != len(responses):
        raise UsageError(
            f"The feeds are for {len(requests)} calls, "
            f"but the expected answers for {len(responses)}."
        )
    found: list[tuple[Entry, dict[str, Array], dict[str, Array]]] = []
    for request, response in zip(requests, responses, strict=True):
        fed = _complete(list(calls_of(request, entries)), model)
        called = {entry.name: entry for entry, _ in fed}
        # A wrong shape is a difference, and no mistake in the file.
        takers = [_taking_outputs(e, keep_shapes=bool(response.examples)) for e in called.values()]
        answered = list(calls_of(response, takers, ANSWERS))
        for name, entry in called.items():
            inputs = [values for each, values in fed if each.name == name]
            outputs = [values for each, values in answered if each.name == name]
            if outputs and len(inputs) != len(outputs):
                raise UsageError(
                    f"The feeds make {len(inputs)} calls of {name}, but the expected answers are "
                    f"for {len(outputs)}."
                )
            found += [(entry, *pair) for pair in zip(inputs, outputs, strict=False)]
    used = list(_with_answered_outputs(entries, found))
    index = {entry.name: number for number, entry in enumerate(used)}
    return used, [(PlannedCall(index[e.name], inputs), outputs) for e, inputs, outputs in found]


def _complete(
    calls: list[tuple[Entry, dict[str, Array]]], model: Model
) -> list[tuple[Entry, dict[str, Array]]]:
    """The calls that lack no input. A generated one would have no known answer."""
    missing = [e.inputs.keys() - inputs.keys() - optional_inputs(model, e) for e, inputs in calls]
    if calls and all(missing):
        raise UsageError(
            f"To compare with expected answers, the feeds must give every input of "
            f"{calls[0][0].name}, but they lack {', '.join(map(repr, sorted(missing[0])))}."
        )
    return [call for call, names in zip(calls, missing, strict=True) if not names]


def _taking_outputs(entry: Entry, *, keep_shapes: bool) -> Entry:
    """An entry whose inputs are the outputs of another, so that answers can be read like feeds."""
    outputs = entry.outputs.items()
    return replace(
        entry, inputs={k: port if keep_shapes else replace(port, shape=None) for k, port in outputs}
    )


def _with_answered_outputs(
    entries: Sequence[Entry], found: Sequence[tuple[Entry, object, Mapping[str, Array]]]
) -> Iterator[Entry]:
    for entry in entries:
        if names := {name for each, _, outputs in found if each is entry for name in outputs}:
            yield replace(entry, outputs={k: v for k, v in entry.outputs.items() if k in names})

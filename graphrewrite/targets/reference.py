"""Holds a converted model against what the original answers in TensorFlow."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.planning.planner import Plan, Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.execution.tolerance import is_alike
from graphrewrite.ir.model import Model
from graphrewrite.passes.compatibility.lower_cudnn_rnns import LowerCudnnRnns
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker.messages import Array, Crashed, Loader, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.targets.converters import Converted
from graphrewrite.targets.preprocessing import Front
from graphrewrite.targets.ties import without_ties
from graphrewrite.verification.results import Findings, Verification
from graphrewrite.verification.runs import Runner
from graphrewrite.verification.stored_answers import AnsweredCall, judge_answers

_KERNEL_NOISE = 1e-6
"""Other runtimes approximate Sigmoid and Tanh to a few units in the last place of 1, so that they
give 0 where TensorFlow gives 1e-10. An output that never reaches 1 gets a share of this."""

_MAX_ROWS = 8
"""How many rows of a given batch are tried on a model that takes one at a time."""


class ReferenceModel:
    """One entry of the model that a conversion must agree with. Results call it A."""

    def __init__(
        self, model: Model, entry: Entry, options: Options, folder: Path, worker: Worker
    ) -> None:
        self._model = on_disk(model, folder / "reference")
        self._entry, self._options, self._folder, self._worker = entry, options, folder, worker
        self._given = assign(read_feeds(options.feeds), [entry])[entry.name]
        self._notes: list[str] = []

    def compare(
        self, entry: Entry, converted: Converted, front: Front | None = None
    ) -> Verification:
        """Runs both on calls that fit `entry`, as it was converted, and judges as `verify` does.

        With `front`, the calls go through that first.
        """
        try:
            stage, plan = self._plan(entry)
            if plan.obstacles and self._lower_cudnn_rnns():
                stage, plan = self._plan(entry)
            findings = Findings() if plan.obstacles else self._judge(stage, plan, converted, front)
        except (Crashed, Stopped) as error:
            return Verification(obstacles=(str(error),))
        finally:
            self._worker.release()
        findings.obstacles += plan.obstacles
        findings.unreached_branches += plan.unreached
        findings.notes[:0] = [*self._notes, *plan.notes]
        return findings.result()

    def sample_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of one call that the model answers: the first of the feeds, if any."""
        try:
            steps = self._plan(self._entry)[1].steps
        except (Crashed, Stopped):
            return {}
        finally:
            self._worker.release()
        call = next(iter(self._given), {})
        return {
            name: np.shape(x) for name, x in {**(steps[0].inputs if steps else {}), **call}.items()
        }

    def planned_calls(self, entry: Entry) -> list[Inputs]:
        """Those on which `compare` runs a file of that entry."""
        try:
            return [step.inputs for step in self._plan(entry)[1].steps]
        finally:
            self._worker.release()

    def answers(self, calls: Sequence[Inputs]) -> Iterator[dict[str, Array]]:
        """The outputs of each call, by the first loader that answers. `compare` comes first."""
        worker, entry = self._worker, self._entry
        stage = Stage("A", self._model, [entry])
        stage.prepare(stage, self._options.seed)
        worker.configure(self._options.op_libraries, timeout=self._options.timeout)
        for loader in (loaders := _loaders(stage)):
            try:
                worker.ask(Host.load, stage.load(loader, soft_placement=True))
                first = worker.ask(Host.run, entry.request(calls[0]))
                break
            except Rejected:
                if loader is loaders[-1]:
                    raise
        later = (worker.ask(Host.run, entry.request(call)) for call in calls[1:])
        for values in itertools.chain([first], later):
            yield dict(zip(entry.outputs, values, strict=True))
        worker.release()

    def _plan(self, converted: Entry) -> tuple[Stage, Plan]:
        options, ours = self._options, self._entry.inputs
        inputs = {k: replace(port, shape=converted.inputs[k].shape) for k, port in ours.items()}
        stage = Stage("A", self._model, [replace(self._entry, inputs=inputs)])
        stage.prepare(stage, options.seed)
        refusals = [] if options.allow_unsafe else list(safety.refusals([stage]))
        if count := len(stage.made_up_variables):
            refusals.append(f"No checkpoint holds {count} of the model's variables")
        if refusals:
            return stage, Plan(obstacles=refusals)
        changed = (name for name in ours if inputs[name] != ours[name])
        pinned = [name for name in changed if (inputs[name].shape or ())[:1] == (1,)]
        given = {self._entry.name: [row for call in self._given for row in _rows(call, pinned)]}
        self._worker.configure(options.op_libraries, timeout=options.timeout)
        self._worker.activity = "trying inputs on A"
        planner = Planner(stage, self._worker, given, options.seed)
        plan = planner.plan(_loaders(stage), self._scratch(), has_state=stage.serving.has_state)
        # The other runtimes take no empty tensors, and the search for branches may find some.
        filled = [step for step in plan.steps if all(v.size for v in step.inputs.values())]
        return stage, replace(plan, steps=filled or plan.steps)

    def _judge(
        self, stage: Stage, plan: Plan, converted: Converted, front: Front | None
    ) -> Findings:
        worker, names = self._worker, converted.inputs
        calls: list[Inputs] = [step.inputs for step in plan.steps]
        keys = front.keys if front else {}
        worker.activity, worker.timeout = "running B", self._options.timeout * (len(calls) + 1)
        try:
            assert converted.run is not None
            calls = front.run(calls, worker) if front else calls
            calls = [{names[k]: value for k, value in call.items() if k in names} for call in calls]
            runtime, answers = worker.ask(converted.run, calls)
        except (Crashed, Rejected) as error:
            return Findings(differences=[f"The converted model does not run: {error}"])
        worker.timeout = self._options.timeout
        answered: list[AnsweredCall] = [
            (
                step,
                {key: answer[converted.outputs[keys.get(key, key)]] for key in self._entry.outputs},
            )
            for step, answer in zip(plan.steps, answers, strict=True)
        ]
        for loader in _loaders(stage):
            findings = self._judge_answers(stage, answered, loader)
            if findings.comparisons:
                break
        untied = None
        if findings.differences and findings.comparisons:
            untied = without_ties(stage, answered, worker, self._scratch())
            if untied is not None:
                answered, findings = untied.calls, self._judge_answers(stage, untied.calls, loader)
                findings.notes += untied.notes
                findings.obstacles += untied.obstacles
        if findings.differences and findings.comparisons and self._options.atol is None:
            lenient = self._judge_answers(stage, self._denoised(stage, answered, loader), loader)
            if not lenient.differences:
                pairs = zip(findings.comparisons, lenient.comparisons, strict=True)
                lenient.comparisons = [
                    replace(a, outcome=b.outcome, reason=b.reason) for a, b in pairs
                ]
                lenient.notes.append(
                    f"Some values exceed the usual tolerance, but are within {_KERNEL_NOISE:g}"
                )
                lenient.notes += untied.notes if untied else ()
                lenient.obstacles += untied.obstacles if untied else ()
                findings = lenient
        findings.comparisons = [replace(each, loader=runtime) for each in findings.comparisons]
        return findings

    def _judge_answers(
        self, stage: Stage, calls: Sequence[AnsweredCall], loader: Loader
    ) -> Findings:
        return judge_answers(
            stage, calls, [loader], self._options, self._worker, self._scratch(), other="B gives"
        )

    def _denoised(
        self, stage: Stage, calls: Sequence[AnsweredCall], loader: Loader
    ) -> list[AnsweredCall]:
        """The answers, with A's own value wherever they are within `_KERNEL_NOISE` of it."""
        runner = Runner([call for call, _ in calls], self._worker)
        record = runner.run(stage, stage.load(loader, soft_placement=True))
        answers = [dict(answer) for _, answer in calls]
        for (_, key), series in record.values.items():
            floats = {step: a for step, a in series.items() if a.dtype == np.float32}
            largest = max(
                (np.abs(np.nan_to_num(a)).max(initial=0) for a in floats.values()), default=0
            )
            for step, a in floats.items():
                if is_alike(a, b := answers[step][key]):
                    is_near = np.isclose(a, b, rtol=0, atol=_KERNEL_NOISE * min(largest, 1))
                    answers[step][key] = np.where(is_near, a, b)
        return list(zip(runner.steps, answers, strict=True))

    def _lower_cudnn_rnns(self) -> bool:
        """Makes the model one that runs without a GPU, and says if it was not."""
        model = self._model.copy()
        if not run_pipeline(model, [LowerCudnnRnns()]).changed:
            return False
        self._model = on_disk(model, self._scratch() / "lowered")
        self._notes.append(
            "The model needs a GPU, which this host lacks, so A is the model after lower_cudnn_rnns"
        )
        return True

    def _scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _loaders(stage: Stage) -> list[Loader]:
    """The quickest loader, and then the one that the model was written for."""
    loaders = (PLAIN_LOADERS[stage.model.kind], stage.reference_loader)
    return list(dict.fromkeys(filter(None, loaders)))


def _rows(call: Inputs, batched: Sequence[str]) -> list[Inputs]:
    """A call for each of the first rows of the inputs that are named."""
    count = min((len(call[name]) for name in batched if name in call), default=1)
    return [
        {name: value[row : row + 1] if name in batched else value for name, value in call.items()}
        for row in range(min(count, _MAX_ROWS))
    ]

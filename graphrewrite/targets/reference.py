"""Holds a converted model against what the original answers in TensorFlow."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.planning.planner import Plan, Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.ir.model import Model
from graphrewrite.passes.compatibility.lower_cudnn_rnns import LowerCudnnRnns
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker.messages import Crashed, Loader, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.targets.converters import Converted
from graphrewrite.verification.results import Findings, Verification
from graphrewrite.verification.stored_answers import judge_answers

_MAX_ROWS = 8
"""How many rows of a given batch are tried on a model that takes one at a time."""


class Reference:
    """One entry of the model that a conversion must agree with. Results call it A."""

    def __init__(
        self, model: Model, entry: Entry, options: Options, folder: Path, worker: Worker
    ) -> None:
        self._model = on_disk(model, folder / "reference")
        self._entry, self._options, self._folder, self._worker = entry, options, folder, worker
        self._given = assign(read_feeds(options.feeds), [entry])[entry.name]
        self._notes: list[str] = []

    def compare(self, entry: Entry, converted: Converted) -> Verification:
        """Runs both on calls that fit `entry`, as it was converted, and judges as `verify` does."""
        try:
            stage, plan = self._plan(entry)
            if plan.obstacles and self._lower_cudnn_rnns():
                stage, plan = self._plan(entry)
            findings = Findings() if plan.obstacles else self._judge(stage, plan, converted)
        except (Crashed, Stopped) as error:
            return Verification(obstacles=(str(error),))
        finally:
            self._worker.release()
        findings.obstacles += plan.obstacles
        findings.unreached_branches += plan.unreached
        findings.notes[:0] = [*self._notes, *plan.notes]
        return findings.result()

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
        pinned = [name for name in ours if inputs[name] != ours[name]]
        given = {self._entry.name: [row for call in self._given for row in _rows(call, pinned)]}
        self._worker.configure(options.op_libraries, timeout=options.timeout)
        self._worker.activity = "trying inputs on A"
        planner = Planner(stage, self._worker, given, options.seed)
        plan = planner.plan(_loaders(stage), self._scratch(), has_state=stage.serving.has_state)
        # The other runtimes take no empty tensors, and nobody expects them to.
        filled = [step for step in plan.steps if all(v.size for v in step.inputs.values())]
        return stage, replace(plan, steps=filled or plan.steps)

    def _judge(self, stage: Stage, plan: Plan, converted: Converted) -> Findings:
        worker, names = self._worker, converted.inputs
        calls = [{names[key]: value for key, value in step.inputs.items()} for step in plan.steps]
        worker.activity, worker.timeout = "running B", self._options.timeout * (len(calls) + 1)
        try:
            assert converted.run is not None
            runtime, answers = worker.ask(converted.run, calls)
        except (Crashed, Rejected) as error:
            return Findings(differences=[f"The converted model does not run: {error}"])
        worker.timeout = self._options.timeout
        answered = [
            (step, {key: answer[name] for key, name in converted.outputs.items()})
            for step, answer in zip(plan.steps, answers, strict=True)
        ]
        for loader in _loaders(stage):
            findings = judge_answers(
                stage, answered, [loader], self._options, worker, self._scratch(), other="B gives"
            )
            if findings.comparisons:
                break
        findings.comparisons = [replace(each, loader=runtime) for each in findings.comparisons]
        return findings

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

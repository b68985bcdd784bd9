"""The search among pipelines, whose results TensorFlow runs."""

import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from graphrewrite import ops, progress
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.staging.copies import path_of
from graphrewrite.execution.staging.interface import Interface, correspond, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.loaders.loading import load, load_options
from graphrewrite.measure.calls import Harness
from graphrewrite.measure.tune_search import CandidateSearch, Variant
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.writers.saving import save


class Plan(Hashable, Protocol):
    def steps(self) -> Sequence[Step]: ...


P = TypeVar("P", bound=Plan)


@dataclass(frozen=True)
class Choices(Generic[P]):
    """What there is to try."""

    variations: Callable[[P | None, Mapping[P, Report]], Iterable[P]]
    """Given the best plan, if any has worked, and the reports so far: what to try, in order."""
    lowerings: Callable[[P | None], Iterable[Callable[[Sequence[str]], P]]]
    """The best plan with each `approximate` pass, given the tensors that this is to keep."""


class PipelineSearch(CandidateSearch[P]):
    def __init__(
        self,
        harness: Harness,
        stage: Stage,
        calls: Sequence[Inputs],
        choices: Choices[P],
        verify: Callable[[Variant], str | None],
    ) -> None:
        super().__init__(harness, stage, calls)
        self._choices, self._verify = choices, verify
        self._reports: dict[P, Report] = {}
        self._in_float: dict[str, _FloatModel] = {}

    def why_not_equal(self, variant: Variant) -> str | None:
        progress.report(f"Verifying {variant.name}")
        return self._verify(variant)

    def _name(self, plan: P) -> str:
        return format_pipeline(plan.steps())

    def _variations(self) -> Iterable[P]:
        return self._choices.variations(self.best, self._reports)

    def _lowerings(self) -> Iterator[Callable[[Sequence[str]], P]]:
        for plan_keeping in self._choices.lowerings(self.best):

            def with_layers(keep: Sequence[str], lowered: Any = plan_keeping) -> P:
                model = self._float_model(_split(lowered(()).steps())[0])
                plan: P = lowered([*model.unjudged, *(t for k in keep for t in model.layers[k])])
                return plan

            yield with_layers

    def _apply(self, plan: P, seconds: float) -> Variant:
        exact, lowering = _split(plan.steps())
        if not lowering:
            stage, self._reports[plan] = self._run(self._stage, exact, seconds)
            return self._variant(plan, stage, _warnings(self._reports[plan]))
        before = self._float_model(exact)
        stage, report = self._run(before.stage, lowering, self._harness.options.timeout)
        unchanged = {node.name for node in _float_products(stage.serving)}
        return replace(
            self._variant(plan, stage, [*before.warnings, *_warnings(report)]),
            layers=[name for name in before.layers if name not in unchanged],
            left={
                skip.node: skip.reason
                for skip in report.passes[0].skips
                if skip.node in before.layers and skip.node in unchanged
            },
        )

    def _variant(self, plan: P, stage: Stage, warnings: Sequence[str]) -> Variant:
        variant = Variant.of_stage(self._name(plan), stage, self._stage, self._harness, self._calls)
        return replace(variant, warnings=warnings, scratch=Path(path_of(stage.model)).parent)

    def _float_model(self, steps: Sequence[Step]) -> "_FloatModel":
        """It is made once, for all the trials that lower it."""
        if (name := format_pipeline(steps)) not in self._in_float:
            holder = self._holder
            if holder.name == name and holder.scratch:
                path = self._harness.new_path()
                shutil.copytree(holder.scratch, path.parent, dirs_exist_ok=True)
                self._in_float[name] = _FloatModel(self._staged(path), holder.warnings)
            else:
                stage, report = self._run(self._stage, steps, self._harness.options.timeout)
                self._in_float[name] = _FloatModel(stage, _warnings(report))
        return self._in_float[name]

    def _run(self, source: Stage, steps: Sequence[Step], seconds: float) -> tuple[Stage, Report]:
        harness, opening = self._harness, load_options(self._stage.model)
        path, timeout = harness.new_path(), min(seconds, harness.options.timeout)
        harness.worker.configure(harness.options.op_libraries, timeout=timeout)
        report = harness.worker.ask(_rewrite, path_of(source.model), opening, steps, path)
        return self._staged(path), report

    def _staged(self, path: Path) -> Stage:
        model, [entry] = load(path, **load_options(self._stage.model)), self._stage.entries
        shared = correspond(Interface(None, {entry.signature: entry}), model, is_partial=True)
        return self._harness.stage("The candidate", model, shared.pairs[0][1])


class _FloatModel:
    """A layer is a product of the tuned signature, with all others that read its weights."""

    def __init__(self, stage: Stage, warnings: Sequence[str]) -> None:
        self.stage, self.warnings = stage, warnings
        self.layers: dict[str, list[str]] = {}
        self.unjudged: list[str] = []
        """The products with weights that only other signatures read. They stay in float."""
        whole = Scope.of(stage.model, interface_of(stage.model).entries.values())
        names: dict[object, str] = {}
        for node in _float_products(stage.serving):
            name = names.setdefault(_weights_of(node, whole) or node, node.name)
            self.layers.setdefault(name, []).append(f"{node.name}:0")
        for node in _float_products(whole):
            if node not in stage.serving.nodes and (weights := _weights_of(node, whole)):
                tensors = self.layers[names[weights]] if weights in names else self.unjudged
                tensors.append(f"{node.name}:0")


def _float_products(scope: Scope) -> list[Node]:
    return [node for node in scope.find(*ops.CONTRACTIONS) if node.attrs.get("T") is DType.FLOAT32]


def _weights_of(product: Node, scope: Scope) -> frozenset[Value]:
    """The constants and variables among its operands."""
    origins = [origin for value in product.inputs for origin in scope.origins(value)]
    reads = (origin.node for origin in origins if origin.node.op == "ReadVariableOp")
    handles = (handle for read in reads for handle in scope.origins(read.inputs[0]))
    constants = (v for v in origins if v.constant and v.constant.dtype.is_floating)
    return frozenset([*handles, *constants])


def _split(steps: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    """Before the first step that is `approximate`."""
    places = (place for place, step in enumerate(steps) if step.guarantee == "approximate")
    place = next(places, len(steps))
    return steps[:place], steps[place:]


def _warnings(report: Report) -> list[str]:
    return [warning for each in report.passes for warning in each.warnings]


def _rewrite(
    host: Host, source: str, opening: Mapping[str, Any], steps: Sequence[Step], target: Path
) -> Report:
    """Runs in the worker, where a pass that crashes or hangs cannot take the tuner with it."""
    model: Model = load(source, **opening)
    report = run_pipeline(model, steps)
    save(model, target)
    return report

"""Runs a pipeline, and keeps the books so that passes need not."""

from __future__ import annotations

import dataclasses
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeAlias

from graphrewrite import urls
from graphrewrite.analysis.cache import Analyses
from graphrewrite.errors import Error, ModelError, PassBug, PassError, UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.library import remove_orphaned_functions
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.refresh import graphs_agree, mark_agreement, settle_object_graph
from graphrewrite.ir.query.check import describe_place
from graphrewrite.ir.serde.serialize import mark_failed, original_problems
from graphrewrite.pipeline.base import (
    GraphPass,
    ModelPass,
    Pass,
    Preset,
    Step,
    UntilStable,
    options_of,
)
from graphrewrite.pipeline.closed_modules import closed_module_warnings
from graphrewrite.pipeline.context import Context, names_of
from graphrewrite.pipeline.option_types import check_types
from graphrewrite.pipeline.report import PassReport, Report, Size, merge_rounds, without_changes
from graphrewrite.pipeline.round_trips import served_state
from graphrewrite.pipeline.rules import Rules
from graphrewrite.pipeline.signature_changes import follow_signatures
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.pipeline.workarounds import workarounds_after

BeforePass: TypeAlias = Callable[[Pass], None]
AfterPass: TypeAlias = Callable[[Pass, PassReport], None]

# Below this the collector costs little, and frees what TensorFlow leaves behind.
_MANY_NODES = 20_000


def run_pipeline(
    model: Model,
    steps: Sequence[Step],
    *,
    before_pass: BeforePass | None = None,
    after_pass: AfterPass | None = None,
) -> Report:
    """Edits `model` in place. The callbacks see every single run of a pass."""

    analyses = Analyses(model)

    def run_observed(step: Pass) -> PassReport:
        if before_pass:
            before_pass(step)
        report = run_pass(model, step, analyses)
        if after_pass:
            after_pass(step, report)
        return report

    plan = _plan(steps)
    before = _size(model)
    reports = []
    is_preset = all(isinstance(step, Preset) for step in steps)
    state = served_state(model) if is_preset else None
    for step in plan:
        if isinstance(step, UntilStable):
            reports += _run_until_stable(step, run_observed)
        else:
            reports.append(run_observed(step))
    for warning in settle_object_graph(model) if reports else ():
        reports[-1] = _with_warning(reports[-1], warning)
    remove_orphaned_functions(model)
    for warning in closed_module_warnings(model, reports):
        reports[-1] = _with_warning(reports[-1], warning)
    if state is not None and state == served_state(model):
        reports = list(map(without_changes, reports))
    return Report(
        pipeline=urls.redacted(format_pipeline(steps)),
        before=before,
        after=_size(model),
        passes=tuple(reports),
    )


def run_pass(model: Model, step: Pass, analyses: Analyses | None = None) -> PassReport:
    ctx = Context(model, analyses)
    start = time.perf_counter()
    is_large = _size(model).nodes > _MANY_NODES
    signatures = served_signatures(model)
    is_exact = step.guarantee == "exact"
    keeps_agreement = graphs_agree(model) and is_exact and _is_ours(step)
    with recording(model) as changes, collector_paused() if is_large else nullcontext():
        try:
            with workarounds_after(changes, ctx, is_exact=is_exact):
                if isinstance(step, GraphPass):
                    _visit_graphs(model, step, ctx)
                else:
                    step.run(model, ctx)
                remove_orphaned_functions(model)
            if changes:
                follow_signatures(ctx, signatures)
        except BaseException as error:
            failure = _failure(step, ctx, error)
            if changes or isinstance(failure, PassError):
                mark_failed(model, f"the pass {step.name} did not finish.")
            if failure is error:
                raise
            assert isinstance(failure, Error)
            failure.pass_name = step.name
            failure.function, failure.node = (name or None for name in names_of(ctx._place))
            raise failure from error
    if keeps_agreement and changes:
        mark_agreement(model)
    return PassReport(
        name=step.name,
        text=urls.redacted(str(step)),
        guarantee=step.guarantee,
        changed=bool(changes),
        seconds=time.perf_counter() - start,
        nodes_added=len(changes.added),
        nodes_removed=changes.removed,
        nodes_changed=changes.changed_unindexed + sum(n in n.graph for n in changes.changed),
        functions_added=len(changes.functions_added),
        functions_removed=changes.functions_removed,
        counts=dict(ctx._counts),
        skips=tuple(ctx._skips),
        warnings=tuple(ctx._warnings),
        errors=dict(ctx._errors),
    )


def _with_warning(report: PassReport, warning: str) -> PassReport:
    return dataclasses.replace(report, warnings=(*report.warnings, warning))


def _plan(steps: Sequence[Step]) -> list[Pass | UntilStable]:
    plan: list[Pass | UntilStable] = []
    for step in steps:
        if isinstance(step, Step):
            check_types(type(step), {o.name: getattr(step, o.name) for o in options_of(type(step))})
        if isinstance(step, Preset):
            plan += _plan(step.steps())
        elif isinstance(step, GraphPass | ModelPass | UntilStable):
            plan.append(step)
        else:
            raise UsageError(f"{step!r} is not a pass. Give an instance, or wrap rules in Rules.")
    return plan


def _run_until_stable(group: UntilStable, run: Callable[[Pass], PassReport]) -> list[PassReport]:
    reports = [run(step) for step in group.passes]
    count = len(reports)
    changed = [turn for turn in range(count) if reports[turn].changed]
    turn = count
    # Each pass leaves nothing for itself, so the last to change anything need not run again.
    while changed and turn - changed[-1] < count:
        if turn >= count * group.max_rounds:
            names = dict.fromkeys(reports[t % count].name for t in changed if turn - t <= count)
            warning = f"After {group.max_rounds} rounds these passes still change the model: "
            index = changed[-1] % count
            reports[index] = _with_warning(reports[index], f"{warning}{', '.join(names)}.")
            break
        report = run(group.passes[turn % count])
        reports[turn % count] = merge_rounds(reports[turn % count], report)
        changed += [turn] * report.changed
        turn += 1
    return reports


def _visit_graphs(model: Model, step: GraphPass, ctx: Context) -> None:
    visited: set[Graph] = set()
    while pending := [graph for graph in model.graphs if graph not in visited]:
        visited.update(pending)
        for graph in pending:
            if graph is model.graph or graph.name in model.functions:
                ctx._place = graph
                step.run(graph, ctx)


def _failure(step: Pass, ctx: Context, error: BaseException) -> BaseException:
    """The exception that reports `error`, with the pass, function and node."""
    if not isinstance(error, Exception):
        return error
    if isinstance(error, UsageError | ModelError):
        return type(error)(f"{step.name}: {error}")
    message = f"The pass {step.name} failed: {describe_place(*names_of(ctx._place))}"
    if isinstance(error, Error):
        return PassError(f"{message}{error}{_authors_line(error)}")
    is_ours = _is_ours(step)
    is_bug = is_ours and not isinstance(error, MemoryError | OSError)
    message += f"{type(error).__name__}: {error}{'' if is_ours else _authors_line(error)}"
    if is_bug:
        errors = (p for p in original_problems(ctx.model) if p.severity == "error")
        if damage := next((p for p in errors if p.kind != "unregistered_op"), None):
            return PassError(f"{message}\nThe input is damaged, and that may be why: {damage}")
    return PassBug(message) if is_bug else PassError(message)


def _is_ours(step: Pass) -> bool:
    return type(step).__module__.startswith("graphrewrite.") and not isinstance(step, Rules)


def _authors_line(error: Exception) -> str:
    """Where a pass from outside this package failed, if one did."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "graphrewrite" and package not in sys.stdlib_module_names:
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


def _size(model: Model) -> Size:
    nodes = sum(graph.node_count for graph in model.graphs)
    return Size(nodes=nodes, functions=len(model.functions))

"""Runs a pipeline, verifies the result, and finds the first pass that fails."""

from collections.abc import Sequence
from dataclasses import replace

from graphrewrite.errors import ModelError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import on_disk, reopened, scratch_folder
from graphrewrite.execution.staging.interface import correspond, interface_of
from graphrewrite.ir.core.module import Kind
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Pass, Step
from graphrewrite.pipeline.report import PassReport, Report
from graphrewrite.pipeline.runner import AfterPass, BeforePass, run_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.verification.results import Outcome, Verification
from graphrewrite.verification.verifier import compare_models


def run_verified(
    model: Model,
    steps: Sequence[Step],
    options: Options,
    *,
    format: Kind | None = None,
    before_pass: BeforePass | None = None,
    after_pass: AfterPass | None = None,
) -> tuple[Report, Verification]:
    """Edits `model` in place, and compares it, as written in `format`, with what it was.

    Only the end result is verified. If that is not equal, the passes run again on a copy, with a
    verification after each.
    """
    with scratch_folder() as folder, shared_worker():
        original = reopened(on_disk(model, folder / "before"))
        checker = _InterfaceChecker(model)
        # Mistakes in the feeds should not have to wait for the passes.
        assign(read_feeds(options.feeds), list(checker.interface.entries.values()))

        def observe(step: Pass, report: PassReport) -> None:
            checker.after_pass(step, report)
            if after_pass:
                after_pass(step, report)

        report = run_pipeline(model, steps, before_pass=before_pass, after_pass=observe)
        if checker.violation is not None:
            return report, checker.violation
        written = on_disk(model, folder / "after", kind=format)
        result = compare_models(
            original, written, options, may_change_interface=bool(checker.editors)
        )
        if not result and report.changed:
            result = _find_failing_pass(original, steps, options, result)
        explanations = [f"{editor} changed the interface, as asked" for editor in checker.editors]
        return report, replace(result, notes=(*explanations, *result.notes))


class _InterfaceChecker:
    """Checks the interface after each pass, so that an `edit` pass cannot mask another's change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.interface = interface_of(model)
        self.editors: dict[str, None] = {}
        self.violation: Verification | None = None

    def after_pass(self, step: Pass, report: PassReport) -> None:
        if not report.changed:
            return
        changes = correspond(self.interface, self._model).changes
        self.interface = interface_of(self._model)
        if changes and step.guarantee == "edit":
            self.editors[str(step)] = None
        elif changes and self.violation is None:
            self.violation = Verification(differences=tuple(changes), first_pass=str(step))


class _Found(Exception):
    def __init__(self, result: Verification) -> None:
        self.result = result


def _find_failing_pass(
    original: Model, steps: Sequence[Step], options: Options, final: Verification
) -> Verification:
    is_verifiable = not final.obstacles or bool(compare_models(original, original, options))
    if final.outcome is Outcome.UNVERIFIED and not is_verifiable:
        return final
    model = reopened(original)

    def verify_so_far(step: Pass, report: PassReport) -> None:
        if not report.changed:
            return
        try:
            result = compare_models(original, model, options, may_change_interface=True)
        except ModelError:  # A later pass makes this state fit to be written.
            return
        if result.differences or (result.obstacles and is_verifiable):
            raise _Found(_attribute(result, step))

    try:
        run_pipeline(model, steps, after_pass=verify_so_far)
    except _Found as found:
        return found.result
    note = "No single pass shows this; it may come from the output's format"
    return replace(final, notes=(*final.notes, note))


def _attribute(result: Verification, step: Pass) -> Verification:
    result = replace(result, first_pass=str(step))
    if step.guarantee != "edit":
        return result
    explanation = (
        f"{step.name} is an edit pass, and so may change the results. If those below are what you "
        "asked for, run it on its own without --verify"
    )
    obstacles = (explanation, *result.differences, *result.obstacles)
    return replace(result, differences=(), obstacles=obstacles)

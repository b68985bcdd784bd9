"""Finds the fastest ONNX or TFLite file of a model, by timing candidates in that runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from graphrewrite.display import counted
from graphrewrite.errors import ModelError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import PathLike
from graphrewrite.measure import samples
from graphrewrite.measure.calls import Harness, as_model_error, open_harness
from graphrewrite.measure.tune import NAME, Budget, Workload
from graphrewrite.measure.tune_results import Tuning
from graphrewrite.measure.tune_search import CandidateSearch, Variant
from graphrewrite.measure.turns import Contender
from graphrewrite.runtime.worker.quantizing import Method
from graphrewrite.targets import conversion, quantization
from graphrewrite.targets.attempts import Attempt
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.quantization import PLAIN, FloatFile, Recipe, load_of
from graphrewrite.targets.refusals import Command, refusal
from graphrewrite.targets.search import Found, Search

# The passes that can lose in another runtime. Each is left out once, if it changed the model.
_OPTIONAL = ("skip_padding", "fuse_attention", "sink_tiles", "fold_input_norms", "mark_rnns")
_FLOAT_SHARE = 0.9  # Of the time, without a floor.


def tune_file(
    converter: Converter,
    model: Model,
    output: PathLike,
    options: Options,
    *,
    signature: str | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    batch_sizes: Sequence[int] | None,
    seconds: float,
    overwrite: bool,
) -> tuple[Tuning, Recipe]:
    """Cuts `model` in place, and writes the fastest file. If none works, it raises as `convert`."""
    budget = Budget.of(seconds)
    command = Command.of(model, output, signature, (), inputs, outputs)
    _, entry = conversion.prepare(model, signature, (), inputs, outputs)
    given, checked = samples.read_calls(options.feeds, [entry])[entry.name], options
    if options.floor:
        samples.require_enough(given, entry, options.floor)
        checked = quantization.options_for_float_file(model, entry, given, options)
    elif given:
        checked = replace(options, feeds=samples.as_feeds(given, entry))

    with open_harness(options) as harness:
        converting = Search(converter, model, entry, checked, harness.folder, harness.worker)
        first = converting.whole()
        if first.verification is None:
            raise ModelError(refusal(converting, first.attempt, command, has_split=False))
        plain = _agreeing(first)
        timed = given
        if plain.is_pinned:
            timed, batch_sizes = samples.in_batches(given, entry, 1), None if given else [1]
        workload = Workload.of(harness, model, entry, timed, batch_sizes)
        with as_model_error(NAME):
            search = _FileSearch(harness, workload, converting, plain, given)
        budget.spend_on(search, _FLOAT_SHARE)
        best = search.choose(budget.after(1))
        if best is search.original or search.best is None:
            failed = next(each for each in search.candidates if each.outcome != "measured")
            reason = failed.reason or failed.outcome.replace("_", " ")
            raise ModelError(f"No {converter.title} file could be chosen: {reason}")
        attempt = search.float_file(search.best.without).attempt
        written = replace(attempt, converted=replace(attempt.converted, path=best.files[0]))
        conversion.write(model, written, output, None, overwrite)
        notes = conversion.notes_on(converter, attempt, may_split=False)
        return replace(workload.result(search, best, notes), target=converter.name), search.best


class _FileSearch(CandidateSearch[Recipe]):
    can_keep_input = False

    def __init__(
        self,
        harness: Harness,
        workload: Workload,
        converting: Search,
        plain: Attempt,
        given: Sequence[Inputs],
    ) -> None:
        super().__init__(harness, workload.stage, workload.calls)
        self._converting = converting
        self.rows = quantization.samples_for(converting, plain, given) if self.floor else None
        self._files = {PLAIN.without: self._float_file_of(plain)}

    def float_file(self, without: tuple[str, ...]) -> FloatFile:
        if without not in self._files:
            found = replace(self._converting, without=without).whole()
            self._files[without] = self._float_file_of(_agreeing(found))
        return self._files[without]

    def _float_file_of(self, attempt: Attempt) -> FloatFile:
        return FloatFile(self._converting, attempt, self.rows.choosing if self.rows else ())

    def _name(self, plan: Recipe) -> str:
        parts = [str(plan.method or "float32")]
        parts += [f"without {' and '.join(plan.without)}"] if plan.without else []
        parts += [f"{counted(len(plan.keep), 'layer')} in float"] if plan.keep else []
        return ", ".join(parts)

    def _variations(self) -> Iterator[Recipe]:
        yield PLAIN
        if best := self.best:
            changing = self._files[best.without].attempt.changing_passes
            yield from (Recipe(without=(*best.without, n)) for n in _OPTIONAL if n in changing)

    def _lowerings(self) -> Iterator[Callable[[Sequence[str]], Recipe]]:
        def lowered(plan: Recipe, keep: Sequence[str]) -> Recipe:
            return replace(plan, keep=tuple(keep))

        if best := self.best:
            for method in (*self._files[best.without].methods("int8"), Method.FLOAT16):
                yield functools.partial(lowered, replace(best, method=method))

    def _apply(self, plan: Recipe, seconds: float) -> Variant:
        file, harness = self.float_file(plan.without), self._harness
        converted, method = file.attempt.converted, plan.method
        path = file.write(method, plan.keep) if method else converted.path
        runs = [*map(file.request, self._calls)]
        variant = Variant(
            name=self._name(plan),
            contender=Contender(harness.worker, load_of(path), runs, harness.options),
            answers=file.answerer(path),
            files=[path, *filter(None, [converted.data])],
        )
        if not method:  # It stays, for the quantized ones.
            return variant
        names, left, _ = file.layers(method)
        return replace(
            variant,
            layers=[str(method)] if names and method is Method.TRAINED else names,
            left=left,
            scratch=path.parent,
        )


def _agreeing(found: Found) -> Attempt:
    if found.verification is None:
        raise ModelError(found.attempt.converted.obstacles[0].message)
    if not found.verification:
        problems = (*found.verification.differences, *found.verification.obstacles)
        raise ModelError(f"The converted model cannot be verified: {'; '.join(problems[:3])}")
    return found.attempt

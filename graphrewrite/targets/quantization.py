"""Lowers the precision of a converted file, and judges the result against the original model."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from graphrewrite import ops, progress
from graphrewrite.display import Block, Table, counted, format_bytes
from graphrewrite.errors import ModelError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.similarity import Thresholds
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.measure import floor_search, samples
from graphrewrite.measure.floor_search import Choice, kept_table
from graphrewrite.measure.samples import Answerer, Samples
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Crashed, Load, Loader, Rejected, Run, TensorKey
from graphrewrite.runtime.worker.quantizing import Job, Layers, Method
from graphrewrite.targets.attempts import CONVERSION_SECONDS, Attempt
from graphrewrite.targets.search import Search
from graphrewrite.verification.results import Comparison, Outcome, Verification

Precision: TypeAlias = Literal["int8", "float16"]

# ONNX Runtime quantizes the float weights between trained ranges as it sees fit, so the float file
# of such a model may be far off. Only the quantized one is judged in earnest.
_TRAINED_FLOOR = 0.5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The choices that make one file of a model."""

    without: tuple[str, ...] = ()  # Passes.
    method: Method | None = None
    keep: tuple[str, ...] = ()  # Layers.


PLAIN = Recipe()


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How a file was quantized. `kept` has the reason for each layer that stayed in float."""

    method: str
    layers: int
    kept: Mapping[str, str]
    size_bytes: int
    float_size_bytes: int


def quantization_blocks(made: Quantization, verification: Verification) -> Iterator[Block]:
    share = made.size_bytes / made.float_size_bytes
    yield (
        f"{counted(made.layers, 'layer')} in {made.method}: {format_bytes(made.size_bytes)}, "
        f"{share:.2f} of the float file."
    )
    if made.kept:
        yield kept_table(made.kept)
    header = ["Output", "Lowest cosine", "Same top-1", "Largest error"]
    yield Table(header, [*map(_figures, verification.comparisons)], numeric=(1, 2, 3))
    yield "\n".join(f"{line}." for line in (*verification.notes, *verification.differences))


def _figures(row: Comparison) -> list[str]:
    values = ((row.cosine, ".5f"), (row.top1, ".4f"), (row.max_absolute_error, ".3g"))
    return [row.name, *("-" if value is None else format(value, spec) for value, spec in values)]


def options_for_float_file(
    model: Model, entry: Entry, calls: Sequence[Inputs], options: Options
) -> Options:
    """It is compared on the first batches, since the quantized file is compared on all."""
    feeds = samples.as_feeds(samples.first_batches(calls, entry), entry)
    options = replace(options, feeds=feeds or None)
    if not is_quantization_aware(model, entry):
        return options
    return replace(options, min_cosine=_TRAINED_FLOOR, min_top1=_TRAINED_FLOOR)


def samples_for(search: Search, attempt: Attempt, calls: Sequence[Inputs]) -> Samples:
    """The calls in batches that the file takes, or generated ones if there are none."""
    entry, reference = search.entry, search.reference
    batches = samples.in_batches(calls, entry, 1 if attempt.is_pinned else samples.MAX_BATCH)
    batches = batches or reference.planned_calls(search.entry_of(attempt))
    folder = Path(tempfile.mkdtemp(dir=search.folder))
    return Samples(batches, search.model, entry, reference.answers, folder)


class FloatFile:
    """A converted file that agrees with its model, and the quantized ones that are made of it."""

    def __init__(self, search: Search, attempt: Attempt, calibration: Sequence[Inputs]) -> None:
        self._search, self.attempt, self._calibration = search, attempt, calibration
        self._worker, self._options = search.worker, search.options
        self._prepared: dict[Method, tuple[Job, Layers]] = {}
        self._preprocessed: dict[int, Inputs] = {}

    @property
    def path(self) -> Path:
        return self.attempt.converted.expanded or self.attempt.converted.path

    def methods(self, precision: Precision) -> list[Method]:
        """Those that may work, the best first."""
        if precision == "float16":
            return [Method.FLOAT16]
        if self.attempt.converted.data:
            return [Method.DYNAMIC]  # Which `layers` refuses.
        if is_quantization_aware(self._search.model, self._search.entry):
            with contextlib.suppress(Rejected, Crashed):  # Trying the method will report it.
                if not self.layers(Method.TRAINED).names:
                    return self._untrained_methods()
            return [Method.TRAINED]
        return self._untrained_methods()

    def _untrained_methods(self) -> list[Method]:
        self._start("Reading the file")
        quantizer = self._search.converter.require_quantizer()
        return self._worker.ask(quantizer.int8_methods, str(self.path))

    def layers(self, method: Method) -> Layers:
        if method not in self._prepared:
            if self.attempt.converted.data:
                raise ModelError("A model past 2 GiB cannot be quantized.")
            folder, calls = Path(tempfile.mkdtemp(dir=self._search.folder)), None
            if method is Method.CALIBRATED:
                with (calls := folder / "calls").open("wb") as file:
                    for call in self._for_file(self._calibration):
                        pickle.dump(call, file)
            job = Job(str(self.path), method, folder, calls, self.attempt.converted.source)
            self._start("Calibrating" if calls else f"Preparing for {method}")
            prepare = self._search.converter.require_quantizer().prepare
            self._prepared[method] = job, self._worker.ask(prepare, job)
        return self._prepared[method][1]

    def write(self, method: Method, keep: Sequence[str]) -> Path:
        """A new file, in a folder of its own."""
        self.layers(method)
        quantizer, job = self._search.converter.require_quantizer(), self._prepared[method][0]
        path = Path(tempfile.mkdtemp(dir=job.folder), self.path.name)
        self._worker.configure(self._options.op_libraries, timeout=CONVERSION_SECONDS)
        self._worker.ask(quantizer.write, job, keep, str(path))
        if self.attempt.converted.expanded:
            self._worker.ask(quantizer.store_small, str(path), str(path))
        return path

    def request(self, call: Inputs) -> Run:
        """For a call that has been through the preprocessing."""
        converted, front = self.attempt.converted, self.attempt.front
        keys = (front.keys.get(key, key) if front else key for key in self._search.entry.outputs)
        names_in, names_out = converted.inputs, [converted.outputs[key] for key in keys]
        feeds = {TensorKey(n, n): call[key] for key, n in names_in.items() if key in call}
        return Run(signature=None, feeds=feeds, fetches=tuple(TensorKey(n, n) for n in names_out))

    def answerer(self, path: Path) -> Answerer:
        answers = samples.answerer(
            *(self._worker, load_of(path), self.request, self._search.entry.outputs, self._options),
            has_state=bool(self.attempt.written_variables),
        )
        return lambda calls: answers(self._after_front(calls))

    def _for_file(self, calls: Sequence[Inputs]) -> Iterator[Inputs]:
        for run in map(self.request, self._after_front(calls)):
            yield {address.key: value for address, value in run.feeds.items()}

    def _after_front(self, calls: Sequence[Inputs]) -> Sequence[Inputs]:
        if not (front := self.attempt.front):
            return calls
        if new := [call for call in calls if id(call) not in self._preprocessed]:
            self._preprocessed.update(zip(map(id, new), front.run(new, self._worker), strict=True))
        return [self._preprocessed[id(call)] for call in calls]

    def _start(self, activity: str) -> None:
        progress.report(activity)
        self._worker.configure(self._options.op_libraries, timeout=CONVERSION_SECONDS)


def load_of(path: Path) -> Load:
    return Load(loader=Loader.OTHER_RUNTIME, path=str(path))


class Quantized(NamedTuple):
    """The summary is None if nothing was lowered."""

    path: Path
    summary: Quantization | None
    verification: Verification


def quantize(
    search: Search,
    attempt: Attempt,
    verified: Verification,
    calls: Sequence[Inputs],
    floor: Thresholds,
    wanted: Precision | Recipe,
) -> Quantized:
    """By the first method that is good enough, with at most half of the layers in float."""
    rows = samples_for(search, attempt, calls)
    file = FloatFile(search, attempt, rows.choosing)
    notes: list[str] = []
    results: list[_Result] = []
    failure = ""
    if isinstance(wanted, Recipe):
        methods, fixed = [wanted.method] if wanted.method else [], wanted.keep
    else:
        methods, fixed = file.methods(wanted), ()
    if not calls and Method.CALIBRATED in methods:
        methods.remove(Method.CALIBRATED)
        notes.append("Without --feeds, only what needs no calibration was done")
    for method in methods:
        try:
            result = _lowered(file, method, fixed, rows, floor, search)
        except (Rejected, Crashed) as error:
            failure = f"In {method}, the model fails: {error}"
            notes.append(failure)
            continue
        results += [result] if result else []
        if result and result.choice.is_met and 2 * len(result.choice.kept) <= result.layers:
            break
    if not results:
        if failure:
            return Quantized(file.path, None, Verification(differences=(failure,)))
        notes.append("No layer has weights that could be quantized, so the file is in float")
        return Quantized(
            attempt.converted.path, None, replace(verified, notes=(*verified.notes, *notes))
        )

    best = min(results, key=_Result.badness)
    if best is not results[0]:
        notes.append(f"In {results[0].method}, the answers were too far off")
    choice, layers = best.choice, file.layers(best.method)
    if count := layers.only_stored:
        notes.append(f"{counted(count, 'layer')} can only be stored in int8, and computed in float")
    notes += rows.notes(floor) if calls else ["The figures are of generated inputs, not real ones"]
    kept = {**dict.fromkeys(fixed, "the configuration keeps it"), **choice.kept, **layers.left}
    summary = Quantization(
        method=str(best.method),
        layers=best.layers - len(choice.kept),
        kept=kept,
        size_bytes=best.path.stat().st_size,
        float_size_bytes=file.path.stat().st_size,
    )
    verification = _verification(choice, floor, search.entry, verified.comparisons[0].loader)
    return Quantized(best.path, summary, replace(verification, notes=tuple(notes)))


class _Result(NamedTuple):
    method: Method
    layers: int
    choice: Choice
    path: Path

    def badness(self) -> tuple[bool, float]:
        kept, error = len(self.choice.kept) / self.layers, self.choice.accuracy.error
        return not self.choice.is_met, kept if self.choice.is_met else error


def _lowered(
    file: FloatFile,
    method: Method,
    fixed: Sequence[str],
    rows: Samples,
    floor: Thresholds,
    search: Search,
) -> _Result | None:
    names = file.layers(method).names
    if unknown := [name for name in fixed if name not in names]:
        raise ModelError(f"The configuration keeps {unknown[0]!r}, which is no layer of this file.")
    if not (names := [name for name in names if name not in fixed]):
        return None
    paths: list[Path] = []

    def trial(keep: Sequence[str]) -> Answerer:
        for path in paths[-1:]:
            search.worker.ask(timing.close, load_of(path))
            path.unlink()
        paths.append(file.write(method, [*fixed, *keep]))
        return file.answerer(paths[-1])

    may_keep = floor and method is not Method.TRAINED
    try:
        choice = floor_search.search(names if may_keep else [], trial, rows, floor)
    finally:
        if search.worker.is_running:
            search.worker.ask(timing.unload)
    return _Result(method, len(names), choice, paths[-1])


def _verification(choice: Choice, floor: Thresholds, entry: Entry, runtime: str) -> Verification:
    comparisons, differences = [], []
    for key, output in choice.accuracy.outputs.items():
        reason = output.shortfall(floor) or ""
        comparison = Comparison(
            name=entry.label(key),
            loader=runtime,
            outcome=Outcome.DIFFERENT if reason else Outcome.EQUAL,
            calls=choice.accuracy.calls,
            max_absolute_error=output.max_absolute_error,
            reason=reason,
            cosine=output.similarity.cosine,
            top1=output.similarity.top1,
        )
        comparisons.append(comparison)
        differences += [f"{comparison.name}: {reason}"] if reason else []
    if differences and floor:
        differences.append("No choice of layers meets the floor; these figures are the best")
    elif differences:
        differences.append("With --feeds and --min_cosine, the layers at fault stay in float")
    return Verification(comparisons=tuple(comparisons), differences=tuple(differences))


def is_quantization_aware(model: Model, entry: Entry) -> bool:
    return bool(Scope.of(model, [entry]).find(*ops.FAKE_QUANTS))

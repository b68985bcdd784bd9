"""One try at a conversion: a pipeline on a copy of the model, and then the converter."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphrewrite import progress
from graphrewrite.analysis.aliases import aliases_of
from graphrewrite.display import listed
from graphrewrite.errors import ModelError, PassBug, PassError, UsageError
from graphrewrite.execution.staging.copies import scratch_folder
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.loaders.loading import OpLibraries
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.pipeline.base import Preset, Step, UntilStable
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker import other_runtimes
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.runtime.worker.quantizing import MIN_WEIGHTS, Quantizer
from graphrewrite.targets.converters import Converted, Converter
from graphrewrite.targets.obstacles import CallPaths, Obstacle
from graphrewrite.targets.preprocessing import Front
from graphrewrite.targets.registry import CONVERTERS

_SMALL_TYPES = (DType.INT8, DType.FLOAT16, DType.BFLOAT16)
CONVERSION_SECONDS = 3600.0  # A converter takes far longer than a call of the model.


@dataclass(frozen=True)
class Attempt:
    """The steps that ran, the entry as they left it, and what the converter made of that."""

    steps: list[Step]
    entry: Entry
    converted: Converted
    front: Front | None = None
    """The preprocessing that was split off."""
    written_variables: Sequence[str] = ()
    changing_passes: frozenset[str] = frozenset()

    @property
    def is_pinned(self) -> bool:
        """Whether a step has fixed the batch size."""
        shapes = (
            s
            for step in self.steps
            if isinstance(step, SetInputShapes)
            for s in step.shapes.values()
        )
        return any(shape and shape[0] == 1 for shape in shapes)


def attempt(
    converter: Converter,
    model: Model,
    entry: Entry,
    steps: Sequence[Step],
    op_libraries: OpLibraries,
    scratch: Path,
    worker: Worker,
) -> Attempt:
    """Converts one entry after `steps`, without the converter's optimizations."""
    return next(
        attempts(converter, model, entry, steps, op_libraries, scratch, worker, optimize=False)
    )


def attempts(
    converter: Converter,
    model: Model,
    entry: Entry,
    steps: Sequence[Step],
    op_libraries: OpLibraries,
    scratch: Path,
    worker: Worker,
    *,
    optimize: bool = True,
    without: Collection[str] = (),
) -> Iterator[Attempt]:
    """Converts one entry after `steps`: with the converter's optimizations, and then without.

    A pass that refuses the model is one more obstacle. `without` names passes to leave out.
    """
    steps = list(steps)
    if steps and entry.signature is not None and len(model.signatures) > 1:
        steps.insert(0, KeepSignatures(names=[entry.signature]))
    reasons: dict[tuple[str, str], str] = {}
    reports: list[Report] = []
    if steps:
        progress.report(f"Preparing the model for {converter.title}")
        model = model.copy()
        try:
            reports.append(report := run_pipeline(model, _leaving_out(without, steps)))
        except PassBug:
            raise
        except (ModelError, PassError, UsageError) as error:
            refused = Converted(path=scratch, obstacles=[Obstacle(message=str(error))])
            yield Attempt(steps, entry, refused)
            return
        entry = interface_of(model).entries[entry.signature]
        reasons = {
            (skip.function, skip.node): f"; {each.name} left it, since {skip.reason}"
            for each in report.passes
            for skip in each.skips
        }
    scope = Scope.of(model, [entry])
    written = {node.attrs.get("shared_name") or node.name: node for node in scope.updated_variables}
    if steps and written and not converter.keeps_state:
        paths = CallPaths(model, model.graph, device_type="CPU")
        message = (
            f"{describe_writes(written)}, and {converter.title} keeps no state between calls. "
            "Export the model with that state as inputs and outputs"
        )
        found = [paths.obstacle(node, message) for node in written.values()]
        refused = Converted(path=scratch, obstacles=found)
        yield Attempt(steps, entry, refused, written_variables=list(written))
        return

    def converted(source: Model, *more: Report) -> Attempt:
        progress.report(f"Converting to {converter.title}")
        worker.configure(op_libraries, timeout=CONVERSION_SECONDS)
        convert = converter.convert if steps else converter.convert_alone
        is_compressed = bool(steps) and _has_compressed_weights(source)
        result = convert(source, entry, Path(tempfile.mkdtemp(dir=scratch)), worker)
        obstacles = [
            replace(each, message=each.message + reasons.get((each.function, each.node), ""))
            for each in result.obstacles
        ]
        result = replace(result, obstacles=obstacles)
        if is_compressed and converter.quantizer and not (obstacles or result.data):
            result = _compressed_again(result, converter.quantizer, worker)
        passes = (each for report in (*reports, *more) for each in report.passes)
        return Attempt(
            *(steps, entry, result),
            written_variables=list(written),
            changing_passes=frozenset(each.name for each in passes if each.changed),
        )

    if optimize and steps and (optimized := _optimized(converter, model, without)):
        yield (first := converted(*optimized))
        missing = first.converted.missing_ops
        if missing and missing <= {node.op for node in scope.nodes}:
            return
    yield converted(model)


def describe_writes(variables: Collection[str]) -> str:
    names = listed([repr(name) for name in variables])
    return f"The model writes the variable{'s' * (len(variables) > 1)} {names}"


def _leaving_out(names: Collection[str], steps: Sequence[Step]) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if names and isinstance(step, Preset):
            kept += _leaving_out(names, step.steps())
        elif isinstance(step, UntilStable):
            kept.append(replace(step, passes=[p for p in step.passes if p.name not in names]))
        elif step.name not in names:
            kept.append(step)
    return kept


def _has_compressed_weights(model: Model) -> bool:
    casts = (node for graph in model.graphs for node in graph.find("Cast"))
    sources = (v for cast in casts for v in aliases_of(cast.inputs[0], "backward").sources)
    stored = (value.constant for value in sources)
    return any(each and each.dtype in _SMALL_TYPES and each.size >= MIN_WEIGHTS for each in stored)


def _compressed_again(converted: Converted, quantizer: Quantizer, worker: Worker) -> Converted:
    """Both converters fold the ops that expand a weight."""
    path = converted.path.with_stem("compressed")
    worker.ask(quantizer.store_small, str(converted.path), str(path))
    run = functools.partial(other_runtimes.run_file, path=str(path))
    return replace(converted, path=path, expanded=converted.path, run=run)


def _optimized(
    converter: Converter, model: Model, without: Collection[str]
) -> tuple[Model, Report] | None:
    """A copy after the converter's optimizations, if they apply."""
    steps, model = _leaving_out(without, converter.optimizations()), model.copy()
    try:
        report = run_pipeline(model, steps)
        return (model, report) if report.changed else None
    except PassBug:
        raise
    except (ModelError, PassError):
        return None


def obstacles_to(target: str, model: Model, op_libraries: OpLibraries) -> list[Obstacle]:
    """What stops the converter on each signature as it is, with a pipeline seen to help."""
    converter = CONVERTERS[target]
    converter.check_installed(to_run=False)
    entries = interface_of(model).entries
    chosen = [entries[key] for key in model.signatures] or list(entries.values())
    if not any(entry.outputs for entry in chosen):
        raise UsageError(
            "The model has no signature or output to convert. Name one with --outputs."
        )
    obstacles: list[Obstacle] = []
    with scratch_folder() as folder, shared_worker() as worker:

        def obstacles_after(entry: Entry, steps: Sequence[Step]) -> list[Obstacle]:
            tried = attempt(converter, model, entry, steps, op_libraries, folder, worker)
            return tried.converted.obstacles

        for entry in chosen:
            known = {replace(each, fix="") for each in obstacles}
            if found := [each for each in obstacles_after(entry, []) if each not in known]:
                pipelines = converter.pipelines(model, entry)
                obstacles += _with_fixes(found, ((p, obstacles_after(entry, p)) for p in pipelines))
    return obstacles


def _with_fixes(
    obstacles: list[Obstacle], trials: Iterable[tuple[list[Step], list[Obstacle]]]
) -> list[Obstacle]:
    """Names the first pipeline that leaves no obstacle, or else the first that removes an op.

    A converter stops early, so the ops that it refuses only after a pipeline are added.
    """
    fixes: dict[str, str] = {}
    left: list[Obstacle] = []
    for steps, left in trials:
        if not left:
            return [replace(each, fix=format_pipeline(steps)) for each in obstacles]
        if all(each.op for each in left):  # A failure without an op may hide any.
            gone = {each.op for each in obstacles} - {"", *(each.op for each in left)}
            fixes = dict.fromkeys(gone, format_pipeline(steps)) | fixes
    known = {"", *(each.op for each in obstacles)}
    hidden = [each for each in left if each.op not in known]
    return [*(replace(each, fix=fixes.get(each.op, "")) for each in obstacles), *hidden]

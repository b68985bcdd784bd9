"""`convert`: prepares a model, has a converter translate it, and checks the result."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrewrite import input_files, ops, progress, urls
from graphrewrite.api import Pipeline, resolve_pipeline
from graphrewrite.display import Block, Preformatted, Result, Table
from graphrewrite.errors import ModelError, UsageError, suggestion
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models, split_names
from graphrewrite.passes.interface.extract import Extract
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.targets.attempts import Attempt, attempt
from graphrewrite.targets.converters import CONVERTERS, Converter
from graphrewrite.targets.obstacles import obstacle_lines
from graphrewrite.targets.reference import ReferenceModel
from graphrewrite.verification.results import Outcome, Verification
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_destination

_DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True, kw_only=True, repr=False)
class Conversion(Result):
    """The result of `convert`. It is true only when the file was checked and written."""

    target: str
    path: str
    signature: str | None
    """None for a graph without signatures."""
    pipeline: str
    """The passes that ran before the converter."""
    inputs: Mapping[str, str]
    """The dtype and shape of each input, by its name in the file. Likewise `outputs`."""
    outputs: Mapping[str, str]
    verification: Verification
    """A is the model in TensorFlow, and B the converted one in its own runtime."""

    def __bool__(self) -> bool:
        return bool(self.verification)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid as JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"verification": self.verification.to_dict(), "written": bool(self)}

    def _blocks(self) -> Iterator[Block]:
        yield f"Pipeline: {self.pipeline or 'none'}"
        sides = (("Input", self.inputs), ("Output", self.outputs))
        yield Table((), [(side, *each) for side, tensors in sides for each in tensors.items()])
        yield Preformatted(str(self.verification))
        yield f"Wrote {self.path}" if self else "Nothing was written."


@input_files.protected
def convert(
    model: ModelOrPath,
    output: str | os.PathLike[str],
    *,
    signature: str | None = None,
    passes: Pipeline = (),
    overwrite: bool = False,
    feeds: Feeds | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Conversion:
    """Converts one signature to `.onnx`, `.tflite`, or `.pb` for OpenCV, as `output` is named.

    `inputs` and `outputs` cut the model, as `extract` does. Then `passes` run, and what they leave
    is the reference. The result is run in the target's own runtime, and written only if it agrees;
    otherwise the returned object is false. A model that the converter refuses raises `ModelError`.
    The other options are those of `verify`, and a `Model` that is passed stays as it is.
    """
    options = Options(
        feeds=feeds,
        rtol=rtol,
        atol=atol,
        min_cosine=min_cosine,
        min_top1=min_top1,
        seed=seed,
        timeout=timeout,
        allow_unsafe=allow_unsafe,
        op_libraries=op_libraries,
    )
    converter = _converter_for(output)
    converter.check_installed(to_run=True)
    steps = resolve_pipeline(passes)
    (source,) = open_models([model], tags, (), (), op_libraries)
    check_destination(source, output, format="graph_def", overwrite=overwrite)
    atomic.check_writable(output)
    source = source.copy() if source is model else source
    if cut := _cut(source, signature, split_names(inputs), split_names(outputs)):
        steps, signature = [*cut, *steps], None
    run_pipeline(source, steps)
    entry = _choose_entry(source, signature)

    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder, shared_worker() as worker:
        chosen, verification = _search(converter, source, entry, options, Path(folder), worker)
        if verification:
            check_destination(source, output, format="graph_def", overwrite=overwrite)
            atomic.write_file(output, chosen.converted.path.read_bytes())
    names_in, names_out = chosen.converted.inputs, chosen.converted.outputs
    notes = (*_notes(converter, chosen), *verification.notes)
    return Conversion(
        target=converter.name,
        path=urls.redacted(output),
        signature=entry.signature,
        pipeline=format_pipeline([*steps, *chosen.steps]),
        inputs={names_in[key]: port.type for key, port in chosen.entry.inputs.items()},
        outputs={names_out[key]: port.type for key, port in chosen.entry.outputs.items()},
        verification=replace(verification, notes=notes),
    )


def _converter_for(output: str | os.PathLike[str]) -> Converter:
    for converter in CONVERTERS.values():
        if Path(output).suffix.lower() == converter.suffix:
            return converter
    raise UsageError(
        f"The name of the output chooses the target, and {output} names none. End it in .onnx, "
        ".tflite, or .pb for OpenCV."
    )


def _cut(model: Model, signature: str | None, inputs: list[str], outputs: list[str]) -> list[Step]:
    """The steps that make the tensors which were named, here or in `load`, the whole interface."""
    if not (inputs or outputs or signature or model.targets):
        has_inner_inputs = any(v.node.op not in ops.PLACEHOLDERS for v in model.inputs)
        if has_inner_inputs or model.kind != "graph_def":
            inputs, outputs = ([v.name for v in side] for side in (model.inputs, model.outputs))
    if not (inputs or outputs):
        return []
    chosen = [KeepSignatures(names=[signature])] if signature else []
    outputs = outputs or list(_choose_entry(model, signature).outputs)
    return [*chosen, Extract(inputs=inputs, outputs=outputs)]


def _choose_entry(model: Model, signature: str | None) -> Entry:
    entries, keys = interface_of(model).entries, list(model.signatures)
    if signature is None and keys:
        signature = keys[0] if len(keys) == 1 else _DEFAULT_SIGNATURE
        if signature not in keys:
            raise UsageError(f"Choose one of the signatures with --signature: {', '.join(keys)}.")
    if signature is not None and signature not in keys:
        hint = suggestion(signature, keys) or f" The model has {', '.join(keys) or 'none'}."
        raise UsageError(f"There is no signature '{signature}'.{hint}")
    # Without a signature, the ops that nothing reads are those that train, save and restore.
    is_plumbing = signature is None and model.kind != "graph_def" and model.targets
    if is_plumbing or signature not in entries or not entries[signature].outputs:
        raise UsageError(
            "The model has no signature or output to convert. Name one with --outputs."
        )
    entry = replace(entries[signature], targets=())
    for port in (*entry.inputs.values(), *entry.outputs.values()):
        if port.name != port.address.key or port.dtype.numpy is None:
            raise UsageError(
                f"'{port.address.key}' is not a dense tensor of numbers or strings, which is all "
                "that a converter takes. Name tensors inside the model with --inputs and --outputs."
            )
    return entry


def _search(
    converter: Converter, model: Model, entry: Entry, options: Options, folder: Path, worker: Worker
) -> tuple[Attempt, Verification]:
    """The first attempt that agrees with the model, or else the last that gave a file."""
    reference = ReferenceModel(model, entry, options, folder, worker)
    refused: list[Attempt] = []
    judged: list[tuple[Attempt, Verification]] = []
    # Last comes the converter alone, so that no rewrite can cost a model its conversion.
    pipelines: list[list[Step]] = [*converter.pipelines(model, entry), []]
    for steps in pipelines:
        tried = attempt(converter, model, entry, steps, options.op_libraries, folder, worker)
        if tried.converted.obstacles:
            refused += [tried] if steps or not refused else []
            continue
        progress.report("Comparing the result with the model")
        verification = reference.compare(tried.entry, tried.converted)
        if verification.outcome is not Outcome.DIFFERENT:
            return tried, verification
        judged += [(tried, verification)] if steps or not judged else []
    if judged:
        return judged[-1]
    raise ModelError(_refusal(converter, refused[-1]))


def _notes(converter: Converter, chosen: Attempt) -> Iterator[str]:
    if any(isinstance(step, SetInputShapes) for step in chosen.steps):
        yield (
            f"The batch size is pinned to 1, since {converter.title} needs a fixed one here. For "
            "another, give set_input_shapes in --passes"
        )
    yield from converter.notes(chosen.entry)


def _refusal(converter: Converter, tried: Attempt) -> str:
    lines = [
        f"The model does not convert to {converter.title}, after {format_pipeline(tried.steps)}.",
        *obstacle_lines(tried.converted.obstacles),
        "To leave an op out, name the tensors around it with --inputs and --outputs, and do that "
        "step in the application.",
    ]
    ports = tried.entry.inputs.values()
    if free := [f"{p.name} {p.type}" for p in ports if p.shape is None or None in p.shape]:
        lines.append(
            f"A converter knows more with fixed shapes. Pin {', '.join(free[:3])} with "
            '--passes="set_input_shapes(shapes={...})".'
        )
    return "\n".join(lines)

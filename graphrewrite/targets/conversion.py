"""Prepares a model, has a converter translate it, and checks the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrewrite import ops, progress, urls
from graphrewrite.display import Block, Preformatted, Result, Table
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import scratch_folder
from graphrewrite.execution.staging.interface import Entry, choose_signature, interface_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import PathLike
from graphrewrite.passes.interface.extract import Extract
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.targets.attempts import Attempt, attempt
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.obstacles import obstacle_lines
from graphrewrite.targets.reference import ReferenceModel
from graphrewrite.verification.results import Outcome, Verification
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_destination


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
        return super().to_dict() | {
            "verification": self.verification.to_dict(),
            "written": bool(self),
        }

    def _blocks(self) -> Iterator[Block]:
        yield f"Pipeline: {self.pipeline or 'none'}"
        sides = (("Input", self.inputs), ("Output", self.outputs))
        yield Table((), [(side, *each) for side, tensors in sides for each in tensors.items()])
        yield Preformatted(str(self.verification))
        yield f"Wrote {self.path}" if self else "Nothing was written."


def convert_model(
    converter: Converter,
    model: Model,
    output: PathLike,
    options: Options,
    *,
    signature: str | None = None,
    steps: Sequence[Step] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    overwrite: bool = False,
) -> Conversion:
    """Cuts `model` and runs `steps` on it in place. Writes `output` if the conversion agrees."""
    if cut := _cut(model, signature, list(inputs), list(outputs)):
        steps, signature = [*cut, *steps], None
    run_pipeline(model, steps)
    entry = _choose_entry(model, signature)

    with scratch_folder() as folder, shared_worker() as worker:
        chosen, verification = _search(converter, model, entry, options, folder, worker)
        if verification:
            check_destination(model, output, format="graph_def", overwrite=overwrite)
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
    if signature is not None or keys:
        signature = choose_signature(signature, keys)
    # Without a signature, the ops that nothing reads are those that train, save and restore.
    has_only_training_ops = signature is None and model.kind != "graph_def" and model.targets
    if has_only_training_ops or signature not in entries or not entries[signature].outputs:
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

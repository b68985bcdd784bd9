"""Prepares a model, has a converter translate it, and checks the result."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrewrite import ops, urls
from graphrewrite.display import Block, Preformatted, Result, Table
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import scratch_folder
from graphrewrite.execution.staging.interface import Entry, choose_signature, interface_of
from graphrewrite.ir.core.module import Kind
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import PathLike
from graphrewrite.measure import samples
from graphrewrite.passes.interface.extract import Extract
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.runtime.worker.quantizing import Method
from graphrewrite.targets.attempts import Attempt, describe_writes
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.quantization import (
    PLAIN,
    Precision,
    Quantization,
    Recipe,
    is_quantization_aware,
    options_for_float_file,
    quantization_blocks,
    quantize,
)
from graphrewrite.targets.refusals import Command, refusal
from graphrewrite.targets.search import Search
from graphrewrite.verification.results import Verification
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_destination, save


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
    preprocessing: str | None = None
    """The path of the SavedModel that was split off, if any."""
    preprocessed: tuple[str, ...] = ()
    """The inputs of the file that it computes. The others are inputs of the original model."""
    external_data: str | None = None
    """The path of the file that holds the large weights, if there is one."""
    quantization: Quantization | None = None
    """It has `method`, `layers`, `size_bytes`, `float_size_bytes`, and `kept`: the layers that
    stayed in float, each with its reason."""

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
        if self.quantization:
            yield from quantization_blocks(self.quantization, self.verification)
        else:
            yield Preformatted(str(self.verification))
        if self.preprocessing:
            yield f"The preprocessing computes {', '.join(self.preprocessed)}."
        paths = filter(None, (self.path, self.external_data, self.preprocessing))
        yield f"Wrote {' and '.join(paths)}" if self else "Nothing was written."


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
    preprocessing: PathLike | None = None,
    precision: Precision | None = None,
    recipe: Recipe = PLAIN,
) -> Conversion:
    """Cuts `model` and runs `steps` on it in place. Writes `output` if the conversion agrees."""
    command = Command.of(model, output, signature, steps, inputs, outputs)
    steps, entry = prepare(model, signature, steps, inputs, outputs)
    wanted = precision or (recipe if recipe.method else None)
    floor, calls, summary = options.floor, [], None
    if wanted:
        calls = samples.read_calls(options.feeds, [entry])[entry.name]
        if floor:
            samples.require_enough(calls, entry, floor)
        if recipe.method is Method.CALIBRATED and not calls:
            raise UsageError("The configuration calibrates, and so needs the --feeds of `tune`.")
        options = options_for_float_file(model, entry, calls, options)

    may_split = preprocessing is not None
    with scratch_folder() as folder, shared_worker() as worker:
        search = Search(converter, model, entry, options, folder, worker, recipe.without)
        chosen, verification = search.best(may_split=may_split)
        if verification is None:
            raise ModelError(refusal(search, chosen, command, has_split=may_split))
        if verification and wanted:
            path, summary, verification = quantize(
                search, chosen, verification, calls, floor, wanted
            )
            chosen = replace(chosen, converted=replace(chosen.converted, path=path))
        if verification:
            write(model, chosen, output, preprocessing, overwrite)
    names_in, names_out, front = chosen.converted.inputs, chosen.converted.outputs, chosen.front
    notes = (*notes_on(converter, chosen, may_split=may_split), *verification.notes)
    if not (verification or wanted) and is_quantization_aware(model, entry):
        notes += ("The model was trained for 8 bits, which --quantize=int8 keeps and allows for",)
    return Conversion(
        target=converter.name,
        path=urls.redacted(output),
        signature=entry.signature,
        pipeline=format_pipeline([*steps, *chosen.steps]),
        inputs={names_in[key]: port.type for key, port in chosen.entry.inputs.items()},
        outputs={names_out[key]: port.type for key, port in chosen.entry.outputs.items()},
        verification=replace(verification, notes=notes),
        preprocessing=urls.redacted(preprocessing) if front and preprocessing else None,
        preprocessed=tuple(front.entry.outputs) if front else (),
        external_data=urls.redacted(_data_path(output)) if chosen.converted.data else None,
        quantization=summary,
    )


def prepare(
    model: Model,
    signature: str | None,
    steps: Sequence[Step],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> tuple[Sequence[Step], Entry]:
    """Cuts the model and runs `steps`, in place. Returns all that ran, and what to convert."""
    if cut := _cut(model, signature, list(inputs), list(outputs)):
        steps, signature = [*cut, *steps], None
    run_pipeline(model, steps)
    return steps, _choose_entry(model, signature)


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


def _check_writable(model: Model, path: PathLike, kind: Kind, *, overwrite: bool) -> None:
    check_destination(model, path, format=kind, overwrite=overwrite)
    if not os.path.isdir(path):
        atomic.check_writable(path)


def check_destinations(
    model: Model, output: PathLike, preprocessing: PathLike | None, *, overwrite: bool
) -> None:
    """Refuses places that would change an input, or each other."""
    _check_writable(model, output, "graph_def", overwrite=overwrite)
    if preprocessing is not None:
        places = [Path(urls.localized(path)).resolve() for path in (output, preprocessing)]
        file, folder = places
        if (
            file.is_relative_to(folder)
            or folder.is_relative_to(file)
            or folder == Path(f"{file}.data")
        ):
            raise UsageError(
                f"{urls.redacted(output)} and the preprocessing would overwrite each other. Give "
                "the preprocessing a folder of its own."
            )
        _check_writable(model, preprocessing, "saved_model", overwrite=overwrite)


def write(
    model: Model, chosen: Attempt, output: PathLike, preprocessing: PathLike | None, overwrite: bool
) -> None:
    """The file comes last, so that what it needs is there once it is."""
    check_destinations(model, output, preprocessing if chosen.front else None, overwrite=overwrite)
    data, data_path = chosen.converted.data, _data_path(output)
    if data:
        _check_writable(model, data_path, "graph_def", overwrite=overwrite)
    if chosen.front and preprocessing is not None:
        save(chosen.front.model, preprocessing, overwrite=overwrite)
    if data and urls.is_url(urls.localized(data_path)):
        atomic.write_file(data_path, data.read_bytes())
    elif data:
        target = Path(urls.localized(data_path)).absolute()
        with atomic.staging_folder(target) as staging:
            Path(shutil.move(data, staging / "draft")).replace(target)
    atomic.write_file(output, chosen.converted.path.read_bytes())


def _data_path(output: PathLike) -> str:
    return f"{os.fspath(output)}.data"


def notes_on(converter: Converter, chosen: Attempt, *, may_split: bool) -> Iterator[str]:
    if chosen.is_pinned:
        yield (
            f"The batch size is pinned to 1, since {converter.title} needs a fixed one here. For "
            "another, give `convert` set_input_shapes in --passes"
        )
    if may_split and not chosen.front:
        yield "The whole model converts, so no preprocessing was split off"
    if chosen.written_variables:
        yield describe_writes(chosen.written_variables)
    yield from converter.notes(chosen.entry)

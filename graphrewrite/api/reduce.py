"""`reduce`: shrinks a failing model for a bug report."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphrewrite import input_files, urls
from graphrewrite.display import Advice, AdviceList, Block, Result
from graphrewrite.errors import ModelWarning, UsageError
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.registry import Pipeline, resolve_pipeline
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.reduction.edits import nodes_run
from graphrewrite.reduction.failures import (
    JUDGING_OPTIONS,
    CommandTrial,
    ConversionTrial,
    PipelineTrial,
    Trial,
)
from graphrewrite.reduction.search import Search
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_destination, check_outside_input, save

DEFAULT_SECONDS = 600.0
_FILE_ENDINGS = (".pb", ".pbtxt", ".meta", ".onnx", ".tflite")


@dataclass(frozen=True, kw_only=True, repr=False)
class Reduction(Result):
    """The result of `reduce`."""

    output: str
    feeds: str | None
    """The file beside the output that holds the inputs, if the failure needs them."""
    failure: str
    """How the output fails."""
    command: str
    """The command line that shows it."""
    nodes_before: int
    """The nodes that the signatures and outputs need, in all functions. Likewise `nodes_after`."""
    nodes_after: int
    ops: Mapping[str, int]
    """How many nodes of each op are left."""
    trials: int
    is_complete: bool
    """False if the time ran out while there were edits left to try."""

    def _blocks(self) -> Iterator[Block]:
        ops = ", ".join(op + f" x {count}" * (count > 1) for op, count in self.ops.items())
        yield f"Nodes: {self.nodes_before} -> {self.nodes_after} ({ops})"
        if not self.is_complete:
            yield "The time ran out. To go on, reduce the result, or give more with --seconds."
        yield AdviceList("To reproduce:", [Advice(self.failure, self.command)])
        yield f"Wrote {' and '.join(filter(None, (self.output, self.feeds)))}"


@input_files.protected
def reduce(
    model: ModelOrPath,
    output: str | os.PathLike[str],
    *,
    passes: Pipeline | None = None,
    target: str | None = None,
    command: str | None = None,
    seconds: float = DEFAULT_SECONDS,
    signature: str | None = None,
    overwrite: bool = False,
    feeds: Feeds | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    plugins: Sequence[str] = (),
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Reduction:
    """Shrinks a failing model to the few nodes that still fail in the same way, and writes it.

    Give one of three. `passes` fails by an error or by other answers. `target` is `onnx`, `tflite`
    or `opencv`, and fails as `convert` does. `command` is a shell command with `{}` for the model's
    path, and fails by its exit code. A model that does not fail raises `UsageError`.

    After `seconds`, the smallest model so far is written. `signature` drops the other signatures
    first. The other options are those of `verify`, and a `Model` that is passed stays as it is.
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
    if not 0 < seconds < math.inf:
        raise UsageError(f"seconds must be a positive number, not {seconds}.")
    trial = _trial(passes, target, command, plugins, output)
    [source] = open_models([model], tags, inputs, outputs, op_libraries)
    feeds_path = f"{os.fspath(output).rstrip('/')}.feeds.npz"
    may_write_feeds = feeds is not None and command is None
    _check_outputs(source, output, feeds_path if may_write_feeds else None, overwrite)
    if signature is not None:
        source = source.copy()
        run_pipeline(source, [KeepSignatures(names=[signature])])

    with shared_worker() as worker, warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)  # Losing things is the point.
        search = Search(source, trial, options, worker, seconds)
        is_complete = search.run()
        best = search.best
        save(best.model, output, overwrite=overwrite)
    flags = _flags(best.model, options)
    if has_feeds := bool(best.feeds) and best.failure.depends_on_inputs:
        atomic.write_file(feeds_path, _as_npz(best.feeds))
        flags.append(f"--feeds={urls.redacted(feeds_path)}")
    return Reduction(
        output=urls.redacted(output),
        feeds=urls.redacted(feeds_path) if has_feeds else None,
        failure=best.failure.message,
        command=trial.command(urls.redacted(output), flags),
        nodes_before=search.original.nodes,
        nodes_after=best.nodes,
        ops=dict(Counter(node.op for node in nodes_run(best.model)).most_common()),
        trials=search.trials,
        is_complete=is_complete,
    )


def _trial(
    passes: Pipeline | None,
    target: str | None,
    command: str | None,
    plugins: Sequence[str],
    output: str | os.PathLike[str],
) -> Trial:
    match passes, target, command:
        case _, None, None if passes is not None:
            return PipelineTrial(resolve_pipeline(passes, plugins=plugins), plugins)
        case None, str(name), None:
            return ConversionTrial(name)
        case None, None, str(template):
            return CommandTrial(template, Path(output).name)
    raise UsageError("Say what fails with exactly one of passes, target and command.")


def _check_outputs(
    model: Model, output: str | os.PathLike[str], feeds_path: str | None, overwrite: bool
) -> None:
    if model.kind == "saved_model" and Path(output).suffix in _FILE_ENDINGS:
        raise UsageError(f"{output} is named like a file, but is a SavedModel like the input.")
    check_destination(model, output, format=None, overwrite=overwrite)
    if feeds_path:
        check_outside_input(model, feeds_path)
        if os.path.exists(feeds_path) and not overwrite:
            raise UsageError(f"{feeds_path} exists. Choose another output, or give --overwrite.")
        atomic.check_writable(feeds_path)


def _flags(model: Model, options: Options) -> list[str]:
    """The flags with which another command reads and judges the model as was done here."""
    flags = [f"--op_library={os.fspath(library)}" for library in options.op_libraries]
    for name in JUDGING_OPTIONS:
        if (value := getattr(options, name)) != getattr(Options(), name):
            flags.append(f"--{name}" if value is True else f"--{name}={value}")
    declared = {
        "tags": list(model.tags)
        if model.kind == "saved_model" and model.tags != ("serve",)
        else [],
        "inputs": [value.name for value in model.inputs],
        "outputs": [*(value.name for value in model.outputs), *(n.name for n in model.targets)],
    }
    return flags + [f"--{flag}={','.join(names)}" for flag, names in declared.items() if names]


def _as_npz(feeds: Inputs) -> bytes:
    """The format has neither objects nor NumPy's extension types, such as bfloat16."""
    stored = {"O": np.bytes_, "V": np.float32}
    arrays: dict[str, Any] = {
        k: x.astype(stored.get(x.dtype.kind, x.dtype)) for k, x in feeds.items()
    }
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()

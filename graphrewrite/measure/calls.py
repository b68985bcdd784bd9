"""Chooses the call that is measured, and finds its inputs."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphrewrite import progress
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.inputs.composites import find_composites
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Options
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk, scratch_folder
from graphrewrite.execution.staging.interface import (
    Entry,
    choose_signature,
    interface_of,
)
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Crashed, Load, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker


@dataclass(frozen=True)
class Harness:
    """The worker process and the scratch folder of one measurement."""

    worker: Worker
    folder: Path
    options: Options

    def stage(self, name: str, model: Model, entry: Entry) -> Stage:
        """Puts a model on disk. Refuses one that cannot be fed."""
        stage = Stage(name, on_disk(model, self.new_path()), [entry])
        for port in entry.inputs.values():
            if port.dtype.numpy is None:
                raise ModelError(f"The input {port.name!r} is a {port.dtype}, which cannot be fed.")
        return stage

    def prepare(self, stage: Stage, other: Stage | None = None) -> Load:
        """How to load a staged model, if that is safe. Unset variables are set as in `other`."""
        safety.prepare_safely(stage, self.options, other)
        return stage.plain_load

    def new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), "model")

    def find_inputs(
        self, stage: Stage, load: Load, given: Inputs | None, batch_size: int | None
    ) -> Inputs:
        """Inputs on which a model runs. The batch size is by default that of `given`, or 1."""
        progress.report("Finding inputs")
        if given and batch_size is not None:
            given = _with_batch_size(stage, given, batch_size)
        feeds = {stage.entries[0].name: [given] if given else []}
        planner = Planner(stage, self.worker, feeds, self.options.seed)
        try:
            with as_model_error(stage.name):
                return planner.first_call(load, batch=batch_size or 1)
        finally:
            self.worker.release()


@contextlib.contextmanager
def open_harness(options: Options) -> Iterator[Harness]:
    with scratch_folder() as folder, shared_worker() as worker:
        worker.configure(options.op_libraries, timeout=options.timeout)
        try:
            yield Harness(worker, folder, options)
        finally:
            with contextlib.suppress(Crashed, Stopped):
                if worker.is_running:
                    worker.ask(timing.unload)


@contextlib.contextmanager
def as_model_error(name: str) -> Iterator[None]:
    """Reports a failure in the worker as one of the model with that name."""
    try:
        yield
    except (Rejected, Crashed, Stopped) as error:
        raise ModelError(f"{name} cannot be measured: {error}") from error


def choose_call(
    model: Model, signature: str | None, options: Options
) -> tuple[Entry, Inputs | None]:
    """What to call, and the first inputs that the feeds have for it."""
    entries = interface_of(model).entries
    given = assign(read_feeds(options.feeds), list(entries.values()))
    entry = choose_entry(entries, given, signature)
    return entry, next(iter(given[entry.name]), None)


def choose_entry(
    entries: Mapping[str | None, Entry],
    given: Mapping[str, Sequence[Inputs]],
    signature: str | None,
) -> Entry:
    """By default one of those that the feeds have calls for."""
    fed = [key for key, entry in entries.items() if given[entry.name]]
    if fed and signature is not None and signature in entries.keys() - fed:
        raise UsageError(f"The feeds have nothing for the signature {signature!r}.")
    return entries[choose_signature(signature, fed if fed and signature is None else entries)]


def notes_on_inputs(
    entry: Entry, given: Inputs | None, inputs: Inputs, batch_size: int | None
) -> Iterator[str]:
    """The ways in which a call may not be the one that the user had in mind."""
    sizes = {len(inputs[name]) for name in _batched_inputs(entry) if name in inputs}
    if batch_size is not None and not sizes:
        yield "The model's batch size is fixed"
    generated = (port for name, port in entry.inputs.items() if name not in (given or {}))
    if any(port.shape is None or None in port.shape[1:] for port in generated):
        yield "Sizes that the model leaves open were made up; --feeds gives real ones"


def batch_size_of(entry: Entry, inputs: Inputs) -> int:
    """The most rows of an input whose first size is open, or 1."""
    return max((len(inputs[name]) for name in _batched_inputs(entry) if name in inputs), default=1)


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise UsageError(f"A batch size is a whole number of at least 1, not {batch_size!r}.")


def _batched_inputs(entry: Entry) -> list[str]:
    return [name for name, port in entry.inputs.items() if port.shape and port.shape[0] is None]


def _with_batch_size(stage: Stage, inputs: Inputs, batch_size: int) -> Inputs:
    """Repeats or drops rows."""
    [entry] = stage.entries
    if any(each.values in inputs for each in find_composites(entry, stage.serving)):
        raise UsageError("Feeds with a sparse or ragged input cannot be given another batch size.")
    batched = _batched_inputs(entry)
    return {
        name: np.resize(value, (batch_size, *value.shape[1:])) if name in batched else value
        for name, value in inputs.items()
    }

"""Tries edits on a failing model, and keeps those after which it fails in the same way."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphrewrite import progress
from graphrewrite.analysis.addresses import Address
from graphrewrite.errors import Error, UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.observing.observer import Observer
from graphrewrite.execution.options import Options
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk, scratch_folder
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import value_of, without_saver
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.cleanup.remove_identities import RemoveIdentities
from graphrewrite.passes.folding.fold_constants import FoldConstants
from graphrewrite.passes.functions.inline_functions import InlineFunctions
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.weights.freeze_variables import FreezeVariables
from graphrewrite.pipeline.base import Pass
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.reduction import edits
from graphrewrite.reduction.failures import Failure, NoFailure, Trial
from graphrewrite.runtime.worker.process import Worker

_SIMPLIFICATIONS: tuple[Pass, ...] = (
    edits.DropObjects(),
    FreezeVariables(),
    InlineFunctions(protected=True),
    RemoveIdentities(),
    FoldConstants(),
    Prune(),
)
_NODE_EDITS: tuple[type[edits.NodeEdit], ...] = (
    edits.DropOutputs,
    edits.DropControlEdges,
    edits.CutNodes,
    edits.CallLastFunction,
    edits.CallFirstBranch,
    edits.InlineCalls,
    edits.BypassNodes,
    edits.CutOtherNodes,
)
# Inlining makes no model smaller by itself, but may let the next round do so.
_ROUNDS_WITHOUT_GAIN = 3
# A smaller model that takes this much longer than the input is taken for an endless loop.
_HANG_FACTOR = 5
_MIN_TIMEOUT = 20.0


@dataclass(frozen=True)
class Case:
    """A model that fails, with the user's values for its inputs, by tensor name."""

    model: Model
    feeds: Inputs
    failure: Failure
    nodes: int


class _OutOfTime(Exception):
    pass


class Search:
    """Raises `UsageError` if the model does not fail. `best` is the smallest case so far."""

    def __init__(
        self, model: Model, trial: Trial, options: Options, worker: Worker, seconds: float
    ) -> None:
        self._trial, self._options, self._worker = trial, options, worker
        start = time.monotonic()
        self._deadline = start + seconds
        self.trials = 0
        self._tried: set[str] = set()  # The edits that were tried on the current case.
        progress.report("Trying the input")
        try:
            self.best = self.original = self._current = self._first_case(model)
        except NoFailure as outcome:
            raise UsageError(
                f"The model does not fail, so there is nothing to reduce: {outcome}."
            ) from None
        # A model that TensorFlow cannot run would make most commands fail, for another reason.
        failure = self.original.failure
        self._must_run = not failure.depends_on_inputs and self._runs(model, self.best.feeds)
        self._timeout = max(_MIN_TIMEOUT, _HANG_FACTOR * (time.monotonic() - start))
        progress.report(failure.message)
        progress.report(f"Nodes: {self.best.nodes}")

    def run(self) -> bool:
        """False if the time ran out before the edits did."""
        try:
            idle_rounds = 0
            while idle_rounds < _ROUNDS_WITHOUT_GAIN:
                before, nodes = self._current, self.best.nodes
                self._round()
                if self._current is before:
                    break
                idle_rounds = 0 if self.best.nodes < nodes else idle_rounds + 1
        except _OutOfTime:
            return False
        return True

    def _round(self) -> None:
        for key in list(self._current.model.signatures):
            if key in self._current.model.signatures:
                self._try(KeepSignatures(names=[key]))
        if not self._try(*_SIMPLIFICATIONS):
            for step in _SIMPLIFICATIONS:
                self._try(step)
        for edit in _NODE_EDITS:
            self._bisect(edit)

    def _bisect(self, edit: type[edits.NodeEdit]) -> None:
        """Tries the edit on all its nodes, then on halves, and so on. The last nodes go first."""
        places = edit.places_in(self._current.model)
        size = len(places)
        while size:
            pending = list(places)
            while pending:
                chunk, pending = pending[-size:], pending[:-size]
                if self._try(edit(places=chunk)):
                    places = edit.places_in(self._current.model)
                    pending = sorted(set(pending) & set(places), key=places.index)
            size = min((size + 1) // 2, len(places)) if size > 1 else 0

    def _try(self, *steps: Pass) -> bool:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise _OutOfTime
        if (text := format_pipeline(steps)) in self._tried:
            return False
        self._tried.add(text)
        model = self._current.model.copy()
        try:
            if not run_pipeline(model, steps).changed:
                return False
            run_pipeline(model, [Prune(), edits.DropUnusedOpDefs()])
            feeds = self._feeds_for(model)
            timeout = min(self._options.timeout, self._timeout, remaining)
            options = replace(self._options, feeds=feeds or None, timeout=timeout)
            failure = self._failure(model, options, self.original.failure)
        except (Error, NoFailure):  # An edit may be refused, and so may what it leaves.
            return False
        if not failure.repeats(self.original.failure):
            return False
        if self._must_run and not self._runs(model, feeds, timeout):
            return False
        self._tried.clear()
        self._current = Case(model, feeds, failure, len(edits.nodes_run(model)))
        if self._current.nodes < self.best.nodes:
            progress.report(f"Nodes: {self._current.nodes}, after {self.trials} trials")
        if self._current.nodes <= self.best.nodes:
            self.best = self._current
        return True

    def _failure(self, model: Model, options: Options, original: Failure | None) -> Failure:
        self.trials += 1
        with scratch_folder() as folder, progress.silenced():
            written = on_disk(model, folder / "model")
            return self._trial.failure(written, options, folder, original)

    def _first_case(self, model: Model) -> Case:
        """The input, with one call from the feeds, or with none if generated inputs do as well."""
        entries, nodes = _entries(model), len(edits.nodes_run(model))
        given = assign(read_feeds(self._options.feeds), entries)
        calls = [
            {entry.inputs[name].address.tensor: value for name, value in call.items()}
            for entry in entries
            for call in given[entry.name]
        ]
        failure = self._failure(model, self._options, None)
        if not (calls and failure.depends_on_inputs):
            return Case(model, next(iter(calls), {}), failure, nodes)
        for call in ({}, *calls):
            with contextlib.suppress(NoFailure):
                alone = self._failure(model, replace(self._options, feeds=call or None), failure)
                if alone.repeats(failure):
                    return Case(model, call, alone, nodes)
        raise UsageError("The model fails on the feeds as a whole, but on no single call of them.")

    def _feeds_for(self, model: Model) -> Inputs:
        """The current feeds. A new input gets the value that its tensor had with those."""
        old = self._current
        names = [name for entry in _entries(model) for name in sorted(_input_tensors(entry))]
        feeds = {name: old.feeds[name] for name in names if name in old.feeds}
        fed = [entry for entry in _entries(old.model) if _input_tensors(entry) <= old.feeds.keys()]
        new = [v for name in names if name not in feeds and (v := value_of(old.model, name))]
        if old.feeds and fed and new:
            with self._staged(old.model, fed[0]) as (stage, folder):
                addresses = [Address((), value) for value in new]
                observer = Observer(stage, fed[0], addresses, folder / "observed")
                observer.load(self._worker)
                seen = observer.run(self._worker, _by_key(old.feeds, fed[0]))
            feeds |= {address.name: arrays[0] for address, arrays in seen.items() if arrays}
        return feeds

    def _runs(self, model: Model, feeds: Inputs, timeout: float | None = None) -> bool:
        """Whether TensorFlow answers a call of each entry."""
        try:
            for entry in _entries(model):
                with self._staged(model, entry, timeout) as (stage, _):
                    given = {entry.name: [_by_key(feeds, entry)]}
                    planner = Planner(stage, self._worker, given, self._options.seed)
                    planner.first_call(stage.plain_load, batch=2)
        except Error:
            return False
        return True

    @contextlib.contextmanager
    def _staged(
        self, model: Model, entry: Entry, timeout: float | None = None
    ) -> Iterator[tuple[Stage, Path]]:
        options = self._options
        with scratch_folder() as folder, progress.silenced():
            stage = Stage("The model", on_disk(model, folder / "model"), [entry])
            safety.prepare_safely(stage, options)
            if any(port.dtype.numpy is None for port in entry.inputs.values()):
                raise UsageError("An input cannot be fed.")
            self._worker.configure(options.op_libraries, timeout=timeout or options.timeout)
            yield stage, folder


def _entries(model: Model) -> Sequence[Entry]:
    return [without_saver(model, entry) for entry in interface_of(model).entries.values()]


def _input_tensors(entry: Entry) -> set[str]:
    return {port.address.tensor for port in entry.inputs.values()}


def _by_key(feeds: Inputs, entry: Entry) -> Inputs:
    tensors = {key: port.address.tensor for key, port in entry.inputs.items()}
    return {key: feeds[tensor] for key, tensor in tensors.items() if tensor in feeds}

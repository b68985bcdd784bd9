from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from graphrewrite.errors import ModelError, UsageError, suggestion
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import DEFAULT_TIMEOUT
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.saved_model.files import read_side_file, write_side_file
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.messages import Crashed, Loader, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.runtime.worker.sessions import Host

_TABLE_WRITES = ("LookupTableInsert", "LookupTableInsertV2", "LookupTableRemoveV2")


@dataclass(frozen=True)
class _Call:
    entry: Entry
    inputs: Inputs
    batch: int = 1  # Of the inputs that are still to be generated.

    @property
    def missing(self) -> list[str]:
        return [key for key in self.entry.inputs if key not in self.inputs]

    def log(self) -> Proto:
        ports = self.entry.inputs
        tensors = {key: Tensor(array, ports[key].dtype) for key, array in self.inputs.items()}
        return warmup.predict_log(str(self.entry.signature), tensors)


@dataclass(frozen=True, kw_only=True)
class AddWarmup(ModelPass):
    """Writes the requests that TensorFlow Serving runs while it loads the model.

    They move the cost of optimizing the graph from the first real request to the load. The file is
    `assets.extra/tf_serving_warmup_requests`, and replaces any that is there. Each request is first
    run in a separate process, since the server does not load a model whose warm-up fails. A model
    with custom ops, or one that touches files outside its folder, is not run: it needs `feeds` for
    all inputs, and gets a warning.

    Without `feeds`, each signature gets requests with generated inputs. A signature that changes
    the model's state is left out, unless `signatures` names it or it is given feeds.

    Options:
        feeds: The requests: a file in a format of `verify --feeds`, a dict from input keys to
            values, or a list of such dicts. Inputs that they leave out are generated.
        signatures: The signatures to warm up. By default, all that `feeds` fit.
        batch_sizes: A signature without feeds gets one request for each.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    feeds: str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    signatures: Sequence[str] | None = None
    batch_sizes: Sequence[int] = (1,)

    def run(self, model: Model, ctx: Context) -> None:
        if model.kind != "saved_model":
            raise UsageError("Only a SavedModel has a warm-up file. Write the model as one first.")
        if not self.batch_sizes or min(self.batch_sizes) < 1:
            raise UsageError(f"batch_sizes must be positive numbers, not {self.batch_sizes}.")
        calls = self._wanted_calls(model, ctx)
        if len(calls) > warmup.MAX_REQUESTS:
            raise UsageError(
                f"There are {len(calls):,} requests, and TensorFlow Serving takes at most "
                f"{warmup.MAX_REQUESTS:,}."
            )
        if not calls:
            ctx.warn("No signature can be warmed up, so no warm-up file is written.")
            return
        data = warmup.serialize_logs(call.log() for call in _completed(model, calls, ctx))
        if data != read_side_file(model, warmup.WARMUP_FILE):
            write_side_file(model, warmup.WARMUP_FILE, data)
            ctx.count("requests", len(calls))

    def _wanted_calls(self, model: Model, ctx: Context) -> list[_Call]:
        """The calls to record, with those of their inputs that the user gave."""
        known = interface_of(model).entries
        for key in self.signatures or ():
            if key not in known:
                hint = suggestion(key, model.signatures)
                raise UsageError(f"There is no signature '{key}'.{hint}")
        keys = model.signatures if self.signatures is None else dict.fromkeys(self.signatures)
        entries = [known[key] for key in keys]
        given = assign(read_feeds(self.feeds), entries)
        calls: list[_Call] = []
        for entry in entries:
            own = [_Call(entry, inputs) for inputs in given[entry.name]]
            if not own and (self.feeds is None or self.signatures is not None):
                own = [_Call(entry, {}, batch) for batch in self.batch_sizes]
            if own and (reason := self._why_not(model, entry, ctx)):
                ctx.warn(f"The {entry.name} is not warmed up: {reason}.")
            else:
                calls += own
        return calls

    def _why_not(self, model: Model, entry: Entry, ctx: Context) -> str | None:
        signature = model.signatures[str(entry.signature)]
        for key, tensor in (*signature.inputs.items(), *signature.outputs.items()):
            if tensor.kind != "dense" or tensor.dtype.numpy is None:
                return f"Predict takes and returns only dense arrays, and '{key}' is none"
        if not signature.outputs:
            return "Predict needs an output"
        scope = Scope.of(model, [entry])
        if scope.updated_variables or scope.find(*_TABLE_WRITES):
            if self.feeds is None and self.signatures is None:
                return "it changes the model's state"
            ctx.warn(f"The {entry.name} changes the model's state, and will do so at every load.")
        return None


def _completed(model: Model, calls: list[_Call], ctx: Context) -> list[_Call]:
    """The calls with all their inputs, each known to work if the model can run here."""
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder:
        entries = list({call.entry.name: call.entry for call in calls}.values())
        stage = Stage("the model", on_disk(model, Path(folder, "model")), entries)
        if reason := _why_not_run(stage):
            if missing := next(filter(None, (call.missing for call in calls)), None):
                raise UsageError(f"Give feeds for '{missing[0]}'. None can be generated: {reason}.")
            ctx.warn(f"The warm-up requests are untested: {reason}.")
            return calls
        with shared_worker() as worker:
            try:
                worker.configure((), timeout=DEFAULT_TIMEOUT)
                calls = list(_with_generated_inputs(stage, calls, worker))
                worker.ask(Host.load, stage.load(Loader.SESSION, soft_placement=True))
                for call in calls:
                    worker.ask(Host.run, call.entry.request(call.inputs))
            except (Rejected, Crashed, Stopped) as error:
                raise ModelError(
                    f"A warm-up request fails; give feeds that work: {error}"
                ) from error
            finally:
                worker.release()
    return calls


def _why_not_run(stage: Stage) -> str | None:
    for node in stage.whole.nodes:
        if not is_registered(node):
            return f"the op {node.op} is not part of the installed TensorFlow"
    if any(safety.refusals([stage])):
        return "the model reaches outside its folder or process, so it is not run"
    return None


def _with_generated_inputs(stage: Stage, calls: list[_Call], worker: Worker) -> Iterator[_Call]:
    generated: dict[Hashable, Inputs] = {}  # Each search loads the model, so like calls share one.
    for call in calls:
        kind = (call.entry.name, call.batch, *((k, v.shape) for k, v in call.inputs.items()))
        if call.missing and kind not in generated:
            generated[kind] = _generate(stage.model, call, worker)
        yield replace(call, inputs=generated.get(kind, {}) | call.inputs)


def _generate(model: Model, call: _Call, worker: Worker) -> Inputs:
    entry = call.entry
    stage = Stage("the model", model, [entry])
    planner = Planner(stage, worker, {entry.name: [call.inputs]}, 0)
    inputs = planner.first_call(stage.load(Loader.SESSION, soft_placement=True), batch=call.batch)
    # Predict needs every input, so one that the graph has a default for is fed that value.
    if omitted := {key: port for key, port in entry.inputs.items() if key not in inputs}:
        defaults = worker.ask(Host.run, replace(entry, outputs=omitted).request(inputs))
        inputs = inputs | dict(zip(omitted, defaults, strict=True))
    return inputs

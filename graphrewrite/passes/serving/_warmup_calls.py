"""Chooses the calls of a warm-up file, completes their inputs, and tries them."""

from __future__ import annotations

import tempfile
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphrewrite import Context, Model, ModelError, Tensor, UsageError, ops
from graphrewrite.errors import suggestion
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.saved_model import warmup
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.messages import Crashed, Loader, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.transforms.warmup.run_requests import why_not_run


@dataclass(frozen=True)
class WarmupCall:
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


def wanted_calls(
    model: Model,
    feeds: Feeds | None,
    signatures: Sequence[str] | None,
    batch_sizes: Sequence[int],
    ctx: Context,
) -> list[WarmupCall]:
    """The calls to record, with those of their inputs that the user gave."""
    known = interface_of(model).entries
    for key in signatures or ():
        if key not in known:
            hint = suggestion(key, model.signatures)
            raise UsageError(f"There is no signature '{key}'.{hint}")
    keys = model.signatures if signatures is None else dict.fromkeys(signatures)
    entries = [known[key] for key in keys]
    given = assign(read_feeds(feeds), entries)
    is_asked_for = feeds is not None or signatures is not None
    calls: list[WarmupCall] = []
    for entry in entries:
        own = [WarmupCall(entry, inputs) for inputs in given[entry.name]]
        if not own and (feeds is None or signatures is not None):
            own = [WarmupCall(entry, {}, batch) for batch in batch_sizes]
        if own and (reason := _why_not(model, entry, ctx, is_asked_for=is_asked_for)):
            ctx.warn(f"The {entry.name} is not warmed up: {reason}.")
        else:
            calls += own
    return calls


def _why_not(model: Model, entry: Entry, ctx: Context, *, is_asked_for: bool) -> str | None:
    signature = model.signatures[str(entry.signature)]
    for key, tensor in (*signature.inputs.items(), *signature.outputs.items()):
        if tensor.kind != "dense" or tensor.dtype.numpy is None:
            return f"Predict takes and returns only dense arrays, and '{key}' is none"
    if not signature.outputs:
        return "Predict needs an output"
    scope = Scope.of(model, [entry])
    if scope.updated_variables or scope.find(*ops.TABLE_WRITES):
        if not is_asked_for:
            return "it changes the model's state"
        ctx.warn(f"The {entry.name} changes the model's state, and will do so at every load.")
    return None


def completed_calls(model: Model, calls: list[WarmupCall], ctx: Context) -> list[WarmupCall]:
    """The calls with all their inputs, each known to work if the model can run here."""
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder:
        entries = list({call.entry.name: call.entry for call in calls}.values())
        stage = Stage("the model", on_disk(model, Path(folder, "model")), entries)
        if reason := why_not_run(stage):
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


def _with_generated_inputs(
    stage: Stage, calls: list[WarmupCall], worker: Worker
) -> Iterator[WarmupCall]:
    generated: dict[Hashable, Inputs] = {}  # Each search loads the model, so like calls share one.
    for call in calls:
        kind = (call.entry.name, call.batch, *((k, v.shape) for k, v in call.inputs.items()))
        if call.missing and kind not in generated:
            generated[kind] = _generate(stage.model, call, worker)
        yield replace(call, inputs=generated.get(kind, {}) | call.inputs)


def _generate(model: Model, call: WarmupCall, worker: Worker) -> Inputs:
    entry = call.entry
    stage = Stage("the model", model, [entry])
    planner = Planner(stage, worker, {entry.name: [call.inputs]}, 0)
    inputs = planner.first_call(stage.load(Loader.SESSION, soft_placement=True), batch=call.batch)
    # Predict needs every input, so one that the graph has a default for is fed that value.
    if omitted := {key: port for key, port in entry.inputs.items() if key not in inputs}:
        defaults = worker.ask(Host.run, replace(entry, outputs=omitted).request(inputs))
        inputs = inputs | dict(zip(omitted, defaults, strict=True))
    return inputs

"""Runs warm-up requests, since TensorFlow Serving does not load a model on which one fails."""

from __future__ import annotations

import tempfile
from collections.abc import Container
from pathlib import Path

from graphrewrite.execution.options import DEFAULT_TIMEOUT
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.saved_model.files import drop_side_file, read_side_file, write_side_file
from graphrewrite.pipeline.context import Context
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.messages import Crashed, Loader, Rejected, Stopped
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.runtime.worker.sessions import Host


def why_not_run(stage: Stage) -> str | None:
    for node in stage.whole.nodes:
        if not is_registered(node):
            return f"the op {node.op} is not part of the installed TensorFlow"
    if any(safety.refusals([stage])):
        return "the model reaches outside its folder or process, so it is not run"
    return None


def drop_failing_requests(edited: Container[str], ctx: Context) -> None:
    """Tries the requests to some signatures, and drops those that fail or cannot be tried."""
    logs = warmup.parse_logs(read_side_file(ctx.model, warmup.WARMUP_FILE) or b"")
    requests: dict[int, Proto] = {}
    reasons: dict[int, str] = {}
    for index, log in enumerate(logs):
        for request, api in warmup.requests_of(log):
            if warmup.signature_of(request) not in edited:
                continue
            if api:
                reasons[index] = f"a {api} request cannot be tried"
            else:
                requests[index] = request
    if requests:
        failed, untried = try_requests(ctx.model, requests)
        reasons |= {index: f"a request now fails: {why}" for index, why in failed.items()}
        reasons |= {index: f"a request cannot be tried: {why}" for index, why in untried.items()}
    if not reasons:
        return
    if kept := [log for index, log in enumerate(logs) if index not in reasons]:
        write_side_file(ctx.model, warmup.WARMUP_FILE, warmup.serialize_logs(kept))
    else:
        drop_side_file(ctx.model, warmup.WARMUP_FILE)
    lost = f"loses {len(reasons)} of its {len(logs)} requests" if kept else "is dropped"
    ctx.warn(
        f"The warm-up file {lost}, since {reasons[min(reasons)]}. Write a new one with add_warmup."
    )


def try_requests(model: Model, requests: dict[int, Proto]) -> tuple[dict[int, str], dict[int, str]]:
    """The Predict requests that fail and those that cannot be tried, each with the reason."""
    known = interface_of(model).entries
    entries: dict[str, Entry] = {
        key: known[key] for key in map(warmup.signature_of, requests.values())
    }
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder:
        stage = Stage("the model", on_disk(model, Path(folder, "model")), list(entries.values()))
        if reason := why_not_run(stage):
            return {}, dict.fromkeys(requests, reason)
        failures: dict[int, str] = {}
        untried = dict(requests)
        with shared_worker() as worker:
            try:
                worker.configure((), timeout=DEFAULT_TIMEOUT)
                worker.ask(Host.load, stage.load(Loader.SESSION, soft_placement=True))
                for index, request in requests.items():
                    inputs = {k: t.numpy() for k, t in warmup.inputs_of(request).items()}
                    try:
                        worker.ask(Host.run, entries[warmup.signature_of(request)].request(inputs))
                    except Rejected as error:
                        failures[index] = str(error)
                    del untried[index]
            except (Rejected, Crashed, Stopped) as error:
                return failures, dict.fromkeys(untried, str(error))
            finally:
                worker.release()
    return failures, {}

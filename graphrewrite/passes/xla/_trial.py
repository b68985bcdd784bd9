"""Compiles a model with XLA once. Some limits, such as on shapes in a loop, show only then."""

from __future__ import annotations

from graphrewrite import Context, Model, ModelError, UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.measure.calls import open_harness
from graphrewrite.runtime.worker.messages import Crashed, Rejected, Stopped
from graphrewrite.runtime.worker.sessions import Host


def failure_of(compiled: Model, *, original: Model, ctx: Context) -> str | None:
    """How `compiled` fails on a generated call that `original` answers, if it does."""
    with open_harness(Options()) as harness:
        original, compiled = (on_disk(each, harness.new_path()) for each in (original, compiled))
        for entry in interface_of(original).entries.values():
            try:
                before = harness.stage("it", original, entry)
                inputs = harness.find_inputs(before, harness.prepare(before), None, None)
                load = harness.prepare(harness.stage("it", compiled, entry), before)
            except (ModelError, UsageError):
                ctx.warn(f"No call of {entry.name} could be made here, so XLA has not tried it.")
                continue
            try:
                harness.worker.ask(Host.load, load)
                harness.worker.ask(Host.run, entry.request(inputs))
            except (Crashed, Rejected, Stopped) as error:
                return str(error)
            finally:
                harness.worker.release()
    return None

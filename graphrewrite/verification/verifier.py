"""Compares two models from end to end."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.similarity import Thresholds
from graphrewrite.execution.staging import devices, safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, correspond, interface_of
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.execution.tolerance import Tolerance
from graphrewrite.ir.core.module import Kind, meta_graph_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.types.op_families import ARGUMENT, MISSING
from graphrewrite.loaders.loading import Names, load
from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker.messages import Crashed, Loader, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.compare_runs import Findings, Judge
from graphrewrite.verification.results import Comparison, Outcome, Verification

_LOADERS: dict[Kind, tuple[Loader, ...]] = {
    "saved_model": (Loader.SESSION, Loader.OBJECTS),
    "meta_graph": (Loader.META_GRAPH, Loader.GRAPH_DEF),
    "graph_def": (Loader.GRAPH_DEF,),
}


def verify(
    a: Model | str | os.PathLike[str],
    b: Model | str | os.PathLike[str],
    *,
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
    op_libraries: Sequence[str | os.PathLike[str]] = (),
) -> Verification:
    """Compares the interfaces of two models, and then their results on the same inputs.

    `feeds` is a dict from input names to arrays, a list of those for several calls, or the path
    of an `.npz` or JSON file; whatever it leaves out is generated from `seed`. `min_cosine` and
    `min_top1` judge by cosine similarity and top-1 agreement in place of `rtol` and `atol`.
    `timeout` is the limit in seconds for each load and each call.
    `allow_unsafe` lets a model touch files, Python
    or the network. `tags`, `inputs` and `outputs` are for opening paths, as in `load`.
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
    for model in (a, b):
        if not isinstance(model, Model | str | os.PathLike):
            given = type(model).__name__
            raise UsageError(f"Expected a Model or a path, not a {given}. Use from_proto first.")
    for library in op_libraries:
        tf_import.load_op_library(os.fspath(library))
    if not isinstance(a, Model):
        a = load(a, tags=tags, inputs=inputs, outputs=outputs)
    elif tags is not None or inputs or outputs:
        raise UsageError("tags, inputs and outputs are for a path; a Model has its own.")
    return compare_models(a, b if isinstance(b, Model) else _load_like(a, b), options)


def _load_like(a: Model, path: str | os.PathLike[str]) -> Model:
    """A's names are not demanded of B here, since to lack one is a difference and no mistake."""
    try:
        return load(path)
    except UsageError:  # It has several MetaGraphs.
        return load(path, tags=a.tags)


def compare_models(
    a: Model, b: Model, options: Options, *, may_change_interface: bool = False
) -> Verification:
    """With `may_change_interface`, whatever the two interfaces still share is compared."""
    interface = interface_of(a)
    given = assign(read_feeds(options.feeds), list(interface.entries.values()))
    shared = correspond(interface, b)
    if shared.changes and not may_change_interface:
        return Verification(differences=tuple(shared.changes))
    findings = Findings(notes=shared.changes, obstacles=shared.gaps)
    unreached: list[str] = []
    if not interface.entries or _offers_only_its_saver(a):
        findings.obstacles.append("A has no signature to run; name its tensors with --outputs")
    elif shared.pairs:
        with tempfile.TemporaryDirectory(prefix="graphrewrite-") as name:
            folder = Path(name)
            ours, theirs = zip(*shared.pairs, strict=True)
            stages = (
                Stage("A", on_disk(a, folder / "a"), ours),
                Stage("B", on_disk(b, folder / "b"), theirs),
            )
            unreached = _examine(*stages, given, options, folder, findings)
    if findings.obstacles and any(not value.node.use_count for value in a.outputs[1:]):
        findings.notes.append("--outputs chooses what is run; by default, all that nothing reads")
    if not (findings.comparisons or findings.differences or findings.obstacles):
        findings.obstacles.append("A and B have no output in common that could be compared")
    if options.min_cosine is None and options.min_top1 is None:
        findings.notes += _notes_on_measures(findings.comparisons)
    return Verification(
        differences=tuple(dict.fromkeys(findings.differences)),
        obstacles=tuple(dict.fromkeys(findings.obstacles)),
        comparisons=tuple(findings.comparisons),
        unreached_branches=tuple(unreached),
        notes=tuple(dict.fromkeys(findings.notes)),
    )


def _offers_only_its_saver(model: Model) -> bool:
    """What nothing reads in a SavedModel's top graph is its plumbing, and says nothing about it."""
    meta = meta_graph_of(model)
    if meta is None or model.kind != "saved_model" or model.signatures:
        return False
    unread = {*model.targets, *(value.node for value in model.outputs)}
    saver = (meta.saver_def.save_tensor_name, meta.saver_def.restore_op_name)
    return any(node.name in saver or f"{node.name}:0" in saver for node in unread)


def _examine(
    a: Stage,
    b: Stage,
    given: dict[str, list[Inputs]],
    options: Options,
    folder: Path,
    findings: Findings,
) -> list[str]:
    """Adds to the findings, and returns the branches that were not reached."""
    for stage, other in ((a, b), (b, a)):
        stage.prepare(other, options.seed)
    if refusals := list(_refusals(a, b, options)):
        findings.obstacles += refusals
        return []
    findings.notes += _notes_on_weights(a, b)
    with shared_worker() as worker:
        worker.configure(options.op_libraries, timeout=options.timeout)
        try:
            return _run(a, b, given, options, folder, worker, findings)
        except (Crashed, Stopped) as error:
            findings.obstacles.append(str(error))
            return []
        finally:
            worker.release()


def _run(
    a: Stage,
    b: Stage,
    given: dict[str, list[Inputs]],
    options: Options,
    folder: Path,
    worker: Worker,
    findings: Findings,
) -> list[str]:
    worker.activity = "starting"
    present = worker.ask(Host.device_types)
    if folded := list(devices.folded_for_absent_devices(a.serving, b.serving, present)):
        findings.obstacles += folded
        return []
    routes = _routes(a.model.kind, b.model.kind)
    worker.activity = "trying inputs on A"
    has_state = a.serving.has_state or b.serving.has_state
    planner = Planner(a, worker, given, options.seed)
    plan = planner.plan([ours for ours, _ in routes], folder, has_state=has_state)
    findings.obstacles += plan.obstacles
    findings.notes += plan.notes
    tolerance = Tolerance(options.rtol, options.atol)
    thresholds = Thresholds(options.min_cosine, options.min_top1)
    judge = Judge(a, b, plan.steps, worker, tolerance, thresholds, findings, folder)
    for route in routes if plan.steps else ():
        is_accepted = judge.judge(*route)
        # A MetaGraph's second loader runs nothing that its first does not.
        if not worker.is_running or (is_accepted and route[0] is Loader.META_GRAPH):
            break
    for index in sorted({step.entry for step in plan.steps} - findings.entries_run):
        findings.obstacles.append(f"No loader runs {a.entries[index].name} of A")
    return plan.unreached


def _routes(a: Kind, b: Kind) -> list[tuple[Loader, Loader]]:
    if a == b:
        return [(loader, loader) for loader in _LOADERS[a]]
    return [(PLAIN_LOADERS[a], PLAIN_LOADERS[b])]


def _refusals(a: Stage, b: Stage, options: Options) -> Iterator[str]:
    """The reasons not to run the models at all."""
    for entry in a.entries:
        yield from _unusable_ports(entry)
    if not options.allow_unsafe:
        yield from safety.refusals((a, b))
    unknown = {node.op for node in a.whole.nodes if not is_registered(node)} - {ARGUMENT, MISSING}
    if unknown and not options.op_libraries:
        listed = ", ".join(sorted(unknown))
        yield f"A uses ops that TensorFlow does not know, and needs --op_library: {listed}"


def _unusable_ports(entry: Entry) -> Iterator[str]:
    inputs = [port for port in entry.inputs.values() if port.dtype.numpy is None]
    for port in inputs[:1]:
        yield f"The input {port.name!r} of {entry.name} is a {port.dtype}, which cannot be fed"
    # An output has no known type when its op is unknown, which is reported as such.
    outputs = [port for port in entry.outputs.values() if port.dtype and port.dtype.numpy is None]
    for port in outputs[:1]:
        yield f"The output {port.name!r} of {entry.name} is a {port.dtype}, and cannot be compared"


def _notes_on_measures(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if any(each.outcome is Outcome.DIFFERENT and each.cosine is not None for each in comparisons):
        yield (
            "If values were meant to move, as with compressed weights, judge them with "
            "--min_cosine or --min_top1"
        )


def _notes_on_weights(*stages: Stage) -> Iterator[str]:
    for stage in stages:
        if count := len(stage.made_up_variables):
            yield f"No checkpoint holds {count} of {stage.name}'s variables; they got seeded values"

"""Compares two models from end to end."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphrewrite.display import listed
from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Feeds, Options
from graphrewrite.execution.planning.planner import Planner
from graphrewrite.execution.staging import devices, objects, safety
from graphrewrite.execution.staging.copies import on_disk, scratch_folder
from graphrewrite.execution.staging.interface import Entry, correspond, interface_of
from graphrewrite.execution.staging.scope import without_saver
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.ir.core.module import Kind, meta_graph_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ops import ARGUMENT, MISSING
from graphrewrite.runtime.worker.messages import Crashed, Loader, Stopped
from graphrewrite.runtime.worker.process import Worker, shared_worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.compare_runs import Judge
from graphrewrite.verification.locating.locate import locate_difference
from graphrewrite.verification.results import Comparison, Findings, Outcome, Verification
from graphrewrite.verification.runs import Runner, updated_variables
from graphrewrite.verification.stored_answers import judge_answers, read_answered_calls
from graphrewrite.verification.verdicts import Comparer

_LOADERS: dict[Kind, tuple[Loader, ...]] = {
    "saved_model": (Loader.SESSION, Loader.OBJECTS),
    "meta_graph": (Loader.META_GRAPH, Loader.GRAPH_DEF),
    "graph_def": (Loader.GRAPH_DEF,),
}


def compare_models(
    a: Model,
    b: Model,
    options: Options,
    *,
    may_change_interface: bool = False,
    follow_renames: bool = True,
) -> Verification:
    """With `may_change_interface`, whatever the two interfaces still share is compared.

    Without `follow_renames`, that is only the signatures and outputs that have the same key.
    """
    interface = interface_of(a)
    given = assign(read_feeds(options.feeds), list(interface.entries.values()))
    shared = correspond(interface, b, follow_renames=follow_renames)
    if shared.changes and not may_change_interface:
        notes = ("To locate a difference in what both models have, add --shared",) * options.locate
        return Verification(differences=tuple(shared.changes), notes=notes)
    findings = Findings(notes=shared.changes, obstacles=shared.gaps)
    if not interface.entries or _offers_only_its_saver(a):
        findings.obstacles.append("A has no signature to run; name its tensors with --outputs")
    elif shared.pairs:
        ours, theirs = zip(*_leaving_out_saver(shared.pairs, a, findings), strict=True)
        with scratch_folder() as folder:
            stages = (
                Stage("A", on_disk(a, folder / "a"), ours),
                Stage("B", on_disk(b, folder / "b"), theirs),
            )
            findings.notes += _notes_on_methods(*(stage.model for stage in stages))
            if _prepare(stages, options, findings):
                with _configured_worker(options, findings) as worker:
                    _compare_stages(*stages, given, options, folder, worker, findings)
    if findings.obstacles and any(not value.node.use_count for value in a.outputs[1:]):
        findings.notes.append("--outputs chooses what is run; by default, all that nothing reads")
    if not (findings.comparisons or findings.differences or findings.obstacles):
        findings.obstacles.append("A and B have no output in common that could be compared")
    findings.notes += _notes_on_measures(findings.comparisons, options)
    return findings.result()


def compare_with_answers(a: Model, feeds: Feeds, expected: Feeds, options: Options) -> Verification:
    offered = interface_of(a).entries
    entries, calls = read_answered_calls(a, list(offered.values()), feeds, expected)
    if not entries:
        raise UsageError("The expected answers hold no output.")
    findings = Findings()
    with scratch_folder() as folder:
        stage = Stage("A", on_disk(a, folder / "a"), entries)
        if _prepare([stage], options, findings):
            with _configured_worker(options, findings) as worker:
                findings = judge_answers(stage, calls, _LOADERS[a.kind], options, worker, folder)
    findings.notes += [
        f"{entry.label(name)} has no expected answer"
        for entry in entries
        for name in offered[entry.signature].outputs
        if name not in entry.outputs
    ]
    findings.notes += _notes_on_measures(findings.comparisons, options)
    return findings.result()


def _leaving_out_saver(
    pairs: Sequence[tuple[Entry, Entry]], a: Model, findings: Findings
) -> Iterator[tuple[Entry, Entry]]:
    """Nothing reads a graph's save and restore ops, but they are none of its results."""
    for ours, theirs in pairs:
        kept = without_saver(a, ours)
        if kept != ours:
            findings.notes.append("The ops that save and restore variables were not run")
            outputs = {name: theirs.outputs[name] for name in kept.outputs}
            targets = tuple(name for name in theirs.targets if name in kept.targets)
            theirs = replace(theirs, outputs=outputs, targets=targets)
        yield kept, theirs


def _offers_only_its_saver(model: Model) -> bool:
    """Without signatures, the unread nodes of a SavedModel are only its saver and init ops."""
    meta = meta_graph_of(model)
    if meta is None or model.kind != "saved_model" or model.signatures:
        return False
    unread = {*model.targets, *(value.node for value in model.outputs)}
    saver = (meta.saver_def.save_tensor_name, meta.saver_def.restore_op_name)
    return any(node.name in saver or f"{node.name}:0" in saver for node in unread)


def _prepare(stages: Sequence[Stage], options: Options, findings: Findings) -> bool:
    """Readies one model or two, and says whether they may be run."""
    for stage, other in zip(stages, reversed(stages), strict=True):
        stage.prepare(other, options.seed)
    refusals = list(_refusals(stages, options))
    findings.obstacles += refusals
    if not refusals:
        findings.notes += _notes_on_weights(*stages)
    return not refusals


@contextlib.contextmanager
def _configured_worker(options: Options, findings: Findings) -> Iterator[Worker]:
    """Losing the worker ends the block, and counts as an obstacle."""
    with shared_worker() as worker:
        worker.configure(options.op_libraries, timeout=options.timeout)
        try:
            yield worker
        except (Crashed, Stopped) as error:
            findings.obstacles.append(str(error))
        finally:
            worker.release()


def _compare_stages(
    a: Stage,
    b: Stage,
    given: dict[str, list[Inputs]],
    options: Options,
    folder: Path,
    worker: Worker,
    findings: Findings,
) -> None:
    worker.activity = "starting"
    present = worker.ask(Host.device_types)
    if folded := list(devices.folded_for_absent_devices(a.serving, b.serving, present)):
        findings.obstacles += folded
        return
    routes = _routes(a.model.kind, b.model.kind)
    worker.activity = "trying inputs on A"
    has_state = a.serving.has_state or b.serving.has_state
    loaders = dict.fromkeys(filter(None, [*(ours for ours, _ in routes), a.reference_loader]))
    plan = Planner(a, worker, given, options.seed, b).plan(
        list(loaders), folder, has_state=has_state
    )
    findings.obstacles += plan.obstacles
    findings.unreached_branches += plan.unreached
    findings.notes += plan.notes
    runner = Runner(plan.steps, worker, updated_variables(a, b))
    judge = Judge(Comparer(a, runner, options, folder), findings)
    for loader_a, loader_b in routes if plan.steps else ():
        # A MetaGraph's second loader runs nothing that its first does not.
        if judge.judge_model(b, loader_a, loader_b) and loader_a is Loader.META_GRAPH:
            break
    judge.report_entries_not_run()
    if options.locate and findings.differences:
        locate_difference(Comparer(a, runner, options, folder), b, findings)


def _routes(a: Kind, b: Kind) -> list[tuple[Loader, Loader]]:
    if a == b:
        return [(loader, loader) for loader in _LOADERS[a]]
    return [(PLAIN_LOADERS[a], PLAIN_LOADERS[b])]


def _refusals(stages: Sequence[Stage], options: Options) -> Iterator[str]:
    """The reasons not to run the models at all."""
    a = stages[0]
    for entry in a.entries:
        yield from _unusable_ports(entry)
    if not options.allow_unsafe:
        yield from safety.refusals(stages)
    unknown = {node.op for node in a.whole.nodes if not is_registered(node)} - {ARGUMENT, MISSING}
    if unknown and not options.op_libraries:
        names = ", ".join(sorted(unknown))
        yield f"A uses ops that TensorFlow does not know, and needs --op_library: {names}"


def _unusable_ports(entry: Entry) -> Iterator[str]:
    inputs = [port for port in entry.inputs.values() if port.dtype.numpy is None]
    for port in inputs[:1]:
        yield f"The input {port.name!r} of {entry.name} is a {port.dtype}, which cannot be fed"
    # An output has no known type when its op is unknown, which is reported as such.
    outputs = [port for port in entry.outputs.values() if port.dtype and port.dtype.numpy is None]
    for port in outputs[:1]:
        yield f"The output {port.name!r} of {entry.name} is a {port.dtype}, and cannot be compared"


def _notes_on_measures(comparisons: Sequence[Comparison], options: Options) -> Iterator[str]:
    if options.min_cosine is not None or options.min_top1 is not None:
        return
    if any(each.outcome is Outcome.DIFFERENT and each.cosine is not None for each in comparisons):
        yield (
            "If values were meant to move, as with compressed weights, judge them with "
            "--min_cosine or --min_top1"
        )


def _notes_on_methods(a: Model, b: Model) -> Iterator[str]:
    kept = set(objects.methods(b))
    if lost := [name for name in objects.methods(a) if name not in kept]:
        yield f"B lacks methods of A's loaded object, which were not compared: {listed(lost)}"


def _notes_on_weights(*stages: Stage) -> Iterator[str]:
    for stage in stages:
        if count := len(stage.made_up_variables):
            yield f"No checkpoint holds {count} of {stage.name}'s variables; they got seeded values"

"""Finds where the time of one call goes."""

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from graphrewrite import ops, progress
from graphrewrite.errors import Error
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import counterpart, reopened
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.measure.calls import (
    Harness,
    as_model_error,
    check_batch_size,
    choose_call,
    notes_on_inputs,
    open_harness,
)
from graphrewrite.measure.profile_advice import advise
from graphrewrite.measure.profile_results import Cost, Profile
from graphrewrite.measure.profile_waste import authors_name, find_waste
from graphrewrite.pipeline.base import Step
from graphrewrite.runtime.worker import profiling
from graphrewrite.runtime.worker.messages import Load
from graphrewrite.runtime.worker.profiling import NodeRun

_NAME = "The model"
_TRACE_SECONDS = 2.0
_CONTROL_FLOW = ops.WHILES | ops.IFS | ops.CASES
_GRAPH_START = "_SOURCE"
# The executor handles these itself, so their time counts as time between kernels.
_BOOKKEEPING = (
    ops.V1_CONTROL_FLOW
    | ops.CONSTANTS
    | ops.IDENTITIES
    | {ops.ARGUMENT, ops.RESULT, "IdentityN", "NoOp", "VarHandleOp"}
)
_DOMINANT_SHARE = 0.8
_MAX_DISPATCH_SHARE = 0.9


def profile(
    model: Model,
    options: Options,
    *,
    serve: Step,
    signature: str | None = None,
    batch_size: int | None = None,
) -> Profile:
    """Traces one call: the first of the feeds, or else a generated one. `serve` finds the waste."""
    check_batch_size(batch_size)
    entry, given = choose_call(model, signature, options)
    with open_harness(options) as harness:
        stage = harness.stage(_NAME, model, entry)
        load = harness.prepare(stage)
        inputs = harness.find_inputs(stage, load, given, batch_size)
        opaque = [node for node in stage.serving.nodes if _hides_its_kernels(node)]
        traced = _traceable_copy(stage, opaque, harness) if opaque else load
        progress.report("Tracing")
        with as_model_error(_NAME):
            run = entry.request(inputs)
            traces = harness.worker.ask(profiling.trace, load, traced, run, _TRACE_SECONDS)
        notes = list(notes_on_inputs(entry, given, inputs, batch_size))
        progress.report("Looking for wasted work")
        ran = {run.name for run in _kernels(traces.calls[0], model)}
        try:
            waste = find_waste(harness.worker, stage.model, serve, ran)
        except Error as error:
            waste = ()
            notes.append(
                f"Wasted work is not known, since {serve} fails: {error}".removesuffix(".")
            )

    calls = sorted((_kernels(call, model) for call in traces.calls), key=_busy_seconds)
    typical = calls[len(calls) // 2]
    parallelism = _parallelism(typical)
    # A copy has other nodes than the model, and another executor.
    dispatched = 0 if opaque else statistics.median(map(len, traces.calls))
    latency = traces.latency_seconds
    dispatching = min(
        dispatched * traces.dispatch_seconds / parallelism, _MAX_DISPATCH_SHARE * latency
    )
    # Tracing lengthens small kernels, but they cannot have had the time that dispatching takes.
    nodes = _scaled_to_fit(_costs_by_node(calls), (latency - dispatching) * parallelism)
    busy = sum(cost.seconds for cost in nodes.values()) / parallelism
    by_op = _grouped(nodes, lambda name, op: op)
    if opaque:
        notes.append(
            "The kernels were timed in a copy whose loops and calls run on the default executor, "
            "since TensorFlow traces no other"
        )
    if any(":CPU:" not in kernel.device for kernel in typical):
        notes.append("For a kernel on an accelerator, only the time to launch it is measured")
    return Profile(
        signature=entry.signature,
        input_shapes={name: value.shape for name, value in inputs.items()},
        latency_seconds=latency,
        kernels=len(typical),
        share_between_kernels=max(0.0, 1 - busy / latency),
        ops=by_op,
        scopes=_by_scope(nodes),
        waste=waste,
        advice=tuple(advise(model, by_op, waste)),
        notes=tuple(notes),
        _timeline=typical,
    )


def _hides_its_kernels(node: Node) -> bool:
    if node.op in _CONTROL_FLOW:
        return not node.attrs.get(ops.LOWERED)
    return node.op in ops.PARTITIONED_CALLS and bool(node.attrs.get("executor_type"))


def _traceable_copy(stage: Stage, opaque: Iterable[Node], harness: Harness) -> Load:
    copy = reopened(stage.model)
    for node in (counterpart(node, copy) for node in opaque):
        if node.op in _CONTROL_FLOW:
            node.attrs[ops.LOWERED] = True
        else:
            node.attrs["executor_type"] = ""
    return harness.prepare(harness.stage(_NAME, copy, stage.entries[0]))


def _kernels(call: Sequence[NodeRun], model: Model) -> list[NodeRun]:
    """The nodes that computed something. A function call stands for its nodes unless XLA ran it."""
    graph_starts = [run.start for run in call if run.name == _GRAPH_START]
    kernels = []
    for run in call:
        if run.op in ops.PARTITIONED_CALLS or run.op in model.functions:
            first, last = (bisect.bisect(graph_starts, time) for time in (run.start, run.end))
            if first == last:
                kernels.append(run._replace(op="XlaLaunch"))
        elif run.op not in _BOOKKEEPING:
            kernels.append(run)
    return kernels


def _busy_seconds(kernels: Iterable[NodeRun]) -> float:
    """For how long at least one of the kernels, which are in order of their start, was running."""
    busy = reached = 0
    for kernel in kernels:
        busy += max(0, kernel.end - max(kernel.start, reached))
        reached = max(reached, kernel.end)
    return busy / 1e9


def _parallelism(kernels: Sequence[NodeRun]) -> float:
    """How many kernels run at once, on average, while any does."""
    busy = _busy_seconds(kernels)
    return sum(kernel.end - kernel.start for kernel in kernels) / 1e9 / busy if busy else 1


def _costs_by_node(calls: Sequence[Sequence[NodeRun]]) -> dict[tuple[str, str], Cost]:
    """By name and op. The median over the calls drops the times that a node was preempted."""
    samples: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for call in calls:
        nanos: Counter[tuple[str, str]] = Counter()
        for kernel in call:
            nanos[kernel.name, kernel.op] += kernel.end - kernel.start
        for key, count in Counter((kernel.name, kernel.op) for kernel in call).items():
            samples[key].append((nanos[key], count))
    costs = {}
    for key, own in samples.items():
        total, count = statistics.median_low([*own, *[(0, 0)] * (len(calls) - len(own))])
        if count:
            costs[key] = Cost(name=key[0], seconds=total / 1e9, kernels=count)
    return costs


def _scaled_to_fit(
    nodes: Mapping[tuple[str, str], Cost], seconds: float
) -> dict[tuple[str, str], Cost]:
    factor = seconds / max(seconds, sum(cost.seconds for cost in nodes.values()))
    return {key: replace(cost, seconds=cost.seconds * factor) for key, cost in nodes.items()}


def _grouped(
    nodes: Mapping[tuple[str, str], Cost], group_of: Callable[[str, str], str]
) -> tuple[Cost, ...]:
    """The costliest first."""
    groups = defaultdict(list)
    for key, cost in nodes.items():
        groups[group_of(*key)].append(cost)
    totals = (
        Cost(name=name, seconds=sum(c.seconds for c in own), kernels=sum(c.kernels for c in own))
        for name, own in groups.items()
    )
    return tuple(sorted(totals, key=lambda cost: (-cost.seconds, cost.name)))


def _by_scope(nodes: Mapping[tuple[str, str], Cost]) -> tuple[Cost, ...]:
    """By outermost name scope, except that one with nearly all of the time is split further."""
    paths = {name: authors_name(name).split("/")[:-1] for name, _ in nodes}
    split: list[str] = []

    def scope_of(name: str, op: str) -> str:
        path = paths[name]
        shared = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(path, split, strict=False)
        )
        return "/".join(path[: len(list(shared)) + 1])

    total = sum(cost.seconds for cost in nodes.values())
    while scopes := _grouped(nodes, scope_of):
        largest = scopes[0].name.split("/")
        if scopes[0].seconds < _DOMINANT_SHARE * total or len(largest) <= len(split):
            break
        split = largest
    return scopes

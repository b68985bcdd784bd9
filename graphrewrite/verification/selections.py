"""Compares the candidates that a model selects from, where generated inputs select none.

Copies of both models record what goes into each non-max suppression and each `Where`. A rewrite
may rename, inline or merge those nodes, so the tensors are paired by role and value, not by name.
"""

import collections
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from graphrewrite import ops
from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.planning import probes
from graphrewrite.execution.similarity import measure
from graphrewrite.execution.staging.copies import counterpart, reopened
from graphrewrite.execution.staging.scope import Scope, value_of
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import compare, emptiness
from graphrewrite.execution.walks import reachable
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import inputs_by_port
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.results import Outcome
from graphrewrite.verification.runs import Quantity
from graphrewrite.verification.verdicts import Comparer

_SUPPRESSIONS = (
    *("NonMaxSuppression", "CombinedNonMaxSuppression", "NonMaxSuppressionWithOverlaps"),
    *(f"NonMaxSuppressionV{version}" for version in range(2, 6)),
)
# The ops that may stand between a comparison and its Where, or between a selection and its gathers.
_REARRANGERS = ops.RESHAPES | {"Cast", "Slice", "StridedSlice", "Transpose"}
_LOGIC = frozenset({"LogicalAnd", "LogicalOr", "LogicalNot", "Any", "All"})
_GATHERS = ops.GATHERS | {"GatherNd"}

_Tensors: TypeAlias = dict[str, list[Array]]
"""What one call recorded, by role."""


class SelectionVerdict(NamedTuple):
    """Whether the candidates agree, and the first mismatch if they do not."""

    outcome: Outcome
    reason: str = ""

    @property
    def is_conclusive(self) -> bool:
        """Whether the candidates could be compared."""
        return self.outcome is not Outcome.UNVERIFIED


def precede(stage: Stage, output: Quantity, *, nms_only: bool) -> bool:
    """Whether an output may depend on a selection."""
    assert output.entry is not None
    value = value_of(stage.model, stage.entries[output.entry].outputs[output.name].address.tensor)
    scope = Scope(stage.model, [value.node] if value else [], fed=stage.serving.fed)
    return bool(scope.find(*_SUPPRESSIONS) or (not nms_only and scope.find("Where")))


def compare_candidates(comparer: Comparer, b: Stage, entry: int) -> SelectionVerdict:
    """Makes the planned calls of one entry on both models, and compares what they record."""
    try:
        ours, theirs = (_record(comparer, stage, entry) for stage in (comparer.a, b))
    except (EditError, ModelError, Rejected):
        return SelectionVerdict(Outcome.UNVERIFIED)
    candidates = [x for call in ours.values() for each in call.values() for x in each if x.ndim]
    if emptiness(candidates) or any(ours[step].keys() != theirs[step].keys() for step in ours):
        return SelectionVerdict(Outcome.UNVERIFIED)
    for step, call in ours.items():
        for role, tensors in call.items():
            if mismatch := _mismatch(tensors, theirs[step][role], comparer):
                where = comparer.describe_call(step)
                return SelectionVerdict(Outcome.DIFFERENT, f"in the {role}, {mismatch}, in {where}")
    return SelectionVerdict(Outcome.EQUAL)


def _mismatch(ours: list[Array], theirs: list[Array], comparer: Comparer) -> str | None:
    """How the first tensor that has no counterpart on the other side differs from the nearest."""
    rows = [[(a, b) for b in theirs] for a in ours] + [[(a, b) for a in ours] for b in theirs]
    for pairs in rows:
        misses = []
        for a, b in sorted(pairs, key=lambda pair: pair[0].shape != pair[1].shape):
            result = compare([a], [b], replace(comparer.tolerance, by_column=False))
            mismatch = result.mismatch
            if mismatch and comparer.thresholds.apply_to(similarity := measure([a], [b])):
                mismatch = comparer.thresholds.shortfall(similarity)
            if not mismatch:
                break
            misses.append((a.shape != b.shape, result.max_absolute_error or 0, mismatch))
        else:
            return min(misses)[-1]
    return None


def _record(comparer: Comparer, stage: Stage, entry: int) -> dict[int, _Tensors]:
    copy = reopened(stage.model)
    for node, role, value in _operands(Scope.of(stage.model, [stage.entries[entry]])):
        reader = counterpart(node, copy)
        b = Builder(reader)
        serialized = b.SerializeTensor(reader.inputs[node.inputs.index(value)])
        reader.add_control_inputs(
            [probes.record(b, b.StringJoin([f"{role}:".encode(), serialized]))]
        )
    reading = probes.finish(copy, DType.STRING)
    load = stage.load_copy(copy, comparer.scratch / f"selections_{stage.name}")
    worker = comparer.runner.worker
    worker.activity = f"recording what {stage.name} selects from"
    worker.ask(Host.load, load)
    calls = {}
    for step, (index, inputs) in enumerate(comparer.runner.steps):
        if index == entry:
            worker.ask(Host.run, stage.entries[index].request(inputs))
            calls[step] = _parse(*worker.ask(Host.run, reading))
    return calls


def _parse(keys: Array) -> _Tensors:
    tensors = collections.defaultdict(list)
    for key in sorted(keys.tolist()):
        role, _, data = key.partition(b":")
        tensors[role.decode()].append(probes.parse_tensor(data))
    return tensors


def _operands(scope: Scope) -> Iterator[tuple[Node, str, Value]]:
    """The values to record, each with a node that reads it and its role in words."""
    for node in scope.find(*_SUPPRESSIONS, "Where"):
        if node.op == "Where":
            for test in _comparisons_before(node, scope):
                for side, value in zip(("left", "right"), test.inputs, strict=False):
                    yield test, f"{side} side of the {test.op} that selects", value
        else:
            for port, [value] in inputs_by_port(node).items():
                yield node, f"{port} of the non-max suppression", value
        for gather in _gathers_after(node, scope):
            yield gather, "values that are selected from", gather.inputs[0]


def _comparisons_before(where: Node, scope: Scope) -> Iterator[Node]:
    def earlier(node: Node) -> Iterator[Node]:
        if node is where or node.op in _REARRANGERS | _LOGIC:
            for value in node.inputs[: 2 if node.op in ("LogicalAnd", "LogicalOr") else 1]:
                yield from (origin.node for origin in scope.origins(value))

    return (node for node in reachable([where], earlier) if node.op in ops.COMPARISONS)


def _gathers_after(selection: Node, scope: Scope) -> Iterator[Node]:
    def readers(node: Node, wanted: Collection[str], slot: int) -> Iterator[Node]:
        return (n for n, i in scope.readers(node.outputs[0]) if n.op in wanted and i == slot)

    for node in reachable([selection], lambda each: readers(each, _REARRANGERS, 0)):
        yield from readers(node, _GATHERS, 1)

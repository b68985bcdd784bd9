"""Finds a model's branches, and inserts probes into a copy that record which ones are taken."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphrewrite.execution.inputs.infer_domains import boundaries_in
from graphrewrite.execution.planning import probes
from graphrewrite.execution.staging.copies import counterpart
from graphrewrite.execution.staging.scope import Scope, describe
from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import COMPARISONS, RESULT
from graphrewrite.runtime.worker.messages import Array

_TRUTH = {1: "the true branch", 0: "the false branch"}
_LOOP = {1: "the body"}
_ASSERTION = frozenset({"Assert", "Const", "Identity", "NoOp"})
_MAX_BOUNDARIES = 32
# A probe records `(number of the branch point + 1/2) * _STRIDE + selector`.
_STRIDE = 2**32


@dataclass(frozen=True, eq=False)
class BranchPoint:
    """An If, a Case, a loop, or all the Switch nodes on one predicate."""

    nodes: tuple[Node, ...]
    selector: Value
    arms: dict[int, str]  # By the selector's value.
    is_fixed: bool  # The selector depends on no input.

    def describe(self, arm: int) -> str:
        """One of its arms, in words."""
        return f"{self.arms[arm]} of {describe(self.nodes[0])}"


Arm: TypeAlias = tuple[BranchPoint, int]


def find_branch_points(scope: Scope) -> list[BranchPoint]:
    """The conditionals and loops of a scope, in a fixed order."""
    branch_points: list[BranchPoint] = []
    switches: dict[tuple[Value, ...], list[Node]] = {}
    for node in sorted(scope.nodes, key=lambda node: (node.graph.name, node.name)):
        if node.op in ("Switch", "RefSwitch") and len(node.inputs) == 2:
            switches.setdefault(_predicate(node), []).append(node)
        elif (call := Call.of(node)) and not type_mismatch(call):
            branch_points += _branch_points_of(call, scope)
    for nodes in switches.values():
        predicate = nodes[0].inputs[1]
        arms = _LOOP if predicate.node.op == "LoopCond" else _TRUTH
        branch_points.append(
            BranchPoint(tuple(nodes), predicate, arms, _is_fixed(predicate, scope))
        )
    return branch_points


def boundaries(branch_points: Sequence[BranchPoint], scope: Scope) -> list[Any]:
    """The constants that decide which arms are taken."""

    def earlier(node: Node) -> list[Node]:
        return [origin.node for value in node.inputs for origin in scope.origins(value)]

    deciders = [origin.node for point in branch_points for origin in scope.origins(point.selector)]
    compared = (v for n in ancestors(deciders, earlier) if n.op in COMPARISONS for v in n.inputs)
    found = dict.fromkeys(each for v in compared for each in boundaries_in(scope.constant(v)))
    indices = range(max((len(point.arms) for point in branch_points), default=0))
    return list(dict.fromkeys([*itertools.islice(found, _MAX_BOUNDARIES), *indices]))


def insert_probes(copy: Model, branch_points: Sequence[BranchPoint]) -> None:
    """Makes a copy of the model record which arm each branch point takes."""
    for number, point in enumerate(branch_points):
        for original in point.nodes:
            _insert_probe(counterpart(original, copy), number)


def taken(keys: Array, branch_points: Sequence[BranchPoint]) -> set[Arm]:
    """The arms that the probes' keys stand for."""
    arms = set()
    for key in keys[keys >= 0].tolist():
        point, selector = branch_points[key // _STRIDE], key % _STRIDE - _STRIDE // 2
        is_default = len(point.arms) > 1 and selector not in point.arms
        arms.add((point, len(point.arms) - 1 if is_default else selector))
    return arms


def _branch_points_of(call: Call, scope: Scope) -> Iterator[BranchPoint]:
    if call.kind is CallKind.WHILE:
        yield BranchPoint((call.node,), call.functions[0].results[0], _LOOP, is_fixed=False)
    elif call.kind is CallKind.CASE:
        arms = {index: f"branch {index}" for index in range(len(call.functions))}
        yield BranchPoint((call.node,), call.selector, arms, _is_fixed(call.selector, scope))
    elif call.kind is CallKind.IF and not _guards_assertion(call):
        yield BranchPoint((call.node,), call.selector, _TRUTH, _is_fixed(call.selector, scope))


def _guards_assertion(call: Call) -> bool:
    used = {node.op for function in call.functions for node in function.nodes}
    return "Assert" in used and used <= _ASSERTION


def _predicate(switch: Node) -> tuple[Value, ...]:
    value = switch.inputs[1]
    return value.node.inputs if value.node.op == "Identity" else (value,)


def _is_fixed(selector: Value, scope: Scope) -> bool:
    origins = scope.origins(selector)
    return all(v.node.op in ("Const", "DeviceIndex") and v not in scope.fed for v in origins)


def _insert_probe(node: Node, number: int) -> None:
    call = Call.of(node)
    if call and call.kind is CallKind.WHILE:
        condition = call.functions[0]
        probe = _probe(condition, condition.results[0], number, is_index=False, after=[])
        # Nothing waits for the control outputs of a condition, so its result has to.
        result = condition.results[0]
        gated = condition.add("Identity", [result], control_inputs=[probe])
        next(each for each in result.consumers if each.op == RESULT).set_input(0, gated.outputs[0])
        return
    # The probe has to be dead when the node is, and to share its loop frame.
    after = []
    if node.graph.has_v1_control_flow:
        after = [*node.graph.control_edges_for(node.inputs), *node.control_inputs]
    selector = call.selector if call else node.inputs[1]
    is_index = call is not None and call.kind is CallKind.CASE
    node.add_control_inputs([_probe(node.graph, selector, number, is_index=is_index, after=after)])


def _probe(
    graph: Graph, selector: Value, number: int, *, is_index: bool, after: list[Node]
) -> Node:
    def add(op: str, *inputs: Value, **attrs: Any) -> Node:
        return graph.add(op, inputs, attrs=attrs, control_inputs=after)

    choice = selector if is_index else add("ToBool", selector).outputs[0]
    base = add("Const", value=np.int64(number * _STRIDE + _STRIDE // 2)).outputs[0]
    key = add("AddV2", base, add("Cast", choice, DstT=DType.INT64).outputs[0]).outputs[0]
    table = add("MutableHashTableV2", **probes.table_attrs(DType.INT64)).outputs[0]
    return add("LookupTableInsertV2", table, key, key)

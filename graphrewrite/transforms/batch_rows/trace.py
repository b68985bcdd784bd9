"""Follows the batch from the inputs through nodes, calls, branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from graphrewrite import ops
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.effects import Effects, may_write
from graphrewrite.analysis.shapes.rules import UNKNOWN, Fact, ShapeRules
from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.saved_model.resources import ResourceUse, resource_uses
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.transforms.batch_rows.op_rules import role_of, through_list
from graphrewrite.transforms.batch_rows.roles import BATCH, Rows, Shared, Traced, Unproven

_MAX_DEPTH = 16  # Of calls within calls.


def batch_of(dims: Sequence[int | None]) -> Traced:
    """An input with the batch on its first axis. The other sizes must be known."""
    return Traced(Rows(0), Fact(Shape([BATCH, *dims[1:]])))


def state_write(nodes: Iterable[Node], model: Model) -> ResourceUse | None:
    """An op by which some nodes of the top graph change a variable or a table, if there is one."""
    effects, state = Effects.of(model), ops.VARIABLES | ops.TABLES
    uses = (use for use in resource_uses(nodes) if use.resource.op in state)
    return next((u for u in uses if is_registered(u.node) and may_write(u.node, effects)), None)


class Tracer:
    """Shapes are inferred along the way, so each call of a function is judged on its own."""

    def __init__(self, model: Model) -> None:
        self._rules, self._effects = ShapeRules(trust_batch_size=True), Effects.of(model)
        self._recursive = CallGraph.of(model).recursive()
        self._results: dict[tuple[Function, tuple[Traced, ...]], list[Traced]] = {}
        self._depth = 0

    def trace(self, nodes: Iterable[Node], given: Mapping[Value, Traced]) -> dict[Value, Traced]:
        """The outputs of `nodes`, which come with their producers first."""
        traced = dict(given)
        for node in nodes:
            if not all(value in given for value in node.outputs):
                inputs = [traced.get(v) or Traced(Unproven(v.node)) for v in node.inputs]
                for value, found in zip(node.outputs, self._outputs(node, inputs), strict=True):
                    traced.setdefault(value, found)
        return traced

    def _outputs(self, node: Node, inputs: list[Traced]) -> Sequence[Traced]:
        count = len(node.outputs)
        if call := Call.of(node):
            return self._through_call(call, inputs)
        if (node.op in ops.PASS_THROUGH or node.op == "IdentityN") and len(inputs) == count:
            return inputs
        if causes := [each.role for each in inputs if isinstance(each.role, Unproven)]:
            return [Traced(max(causes, key=lambda cause: cause.mixes))] * count
        if any(each.role is Shared.COMPARISON for each in inputs):
            return [Traced(Unproven(node))] * count
        if node.op.startswith("TensorList") and count == 1:
            return [through_list(node, inputs)]
        if not self._is_followed(node):
            return [Traced(Unproven(node))] * count
        facts = [*self._rules.apply(node, [each.fact for each in inputs]), *[UNKNOWN] * count]
        if all(each.is_same_for_any_batch for each in inputs):
            is_fixed = all(each.role is Shared.FIXED for each in inputs)
            return [Traced(Shared.FIXED if is_fixed else Shared.STATIC, f) for f in facts[:count]]
        roles = [role_of(node, inputs, facts[:count], index) for index in range(count)]
        return [
            Traced(role) if isinstance(role, Unproven) else Traced(role, fact)
            for role, fact in zip(roles, facts, strict=False)
        ]

    def _is_followed(self, node: Node) -> bool:
        if node.op in ops.V1_CONTROL_FLOW or not node.is_well_formed:
            return False
        if any(value.dtype is DType.VARIANT for value in node.inputs):
            return False
        return node.op in ops.TABLES | ops.DEBUG_OPS or not may_write(node, self._effects)

    def _through_call(self, call: Call, inputs: list[Traced]) -> Sequence[Traced]:
        node, operands = call.node, inputs[call.first_operand :]
        unproven = [Traced(Unproven(node))] * len(node.outputs)
        is_odd = any(f in self._recursive or f.is_generic for f in call.functions)
        if is_odd or type_mismatch(call) or self._depth > _MAX_DEPTH:
            return unproven
        if call.kind is CallKind.WHILE:
            test, body = call.functions
            while (widened := _join(node, operands, self._run(body, operands))) != operands:
                operands = widened
            return operands if self._run(test, operands)[0].is_same_for_any_batch else unproven
        if node.attrs.get(ops.EQUAL_BRANCHES):
            return self._run(call.functions[0], operands)
        if call.first_operand and not inputs[0].is_same_for_any_batch:
            return unproven
        branches = (self._run(function, operands) for function in call.functions)
        return functools.reduce(functools.partial(_join, node), branches)

    def _run(self, function: Function, arguments: Sequence[Traced]) -> list[Traced]:
        if (key := (function, tuple(arguments))) not in self._results:
            self._depth += 1
            given = dict(zip(function.arguments, arguments, strict=True))
            traced = self.trace(sort_nodes(function)[0], given)
            self._depth -= 1
            self._results[key] = [
                traced.get(value) or Traced(Unproven(value.node)) for value in function.results
            ]
        return self._results[key]


def _join(node: Node, ours: Sequence[Traced], theirs: Sequence[Traced]) -> list[Traced]:
    """What holds for tensors that may be either, after a branch or some turns of a loop."""

    def either(a: Traced, b: Traced) -> Traced:
        if a == b or isinstance(a.role, Unproven):
            return a
        if isinstance(b.role, Unproven):
            return b
        if a.is_same_for_any_batch and b.is_same_for_any_batch:
            return Traced(a.role if a.role is b.role else Shared.STATIC, a.fact.join(b.fact))
        if (a.role is Shared.EMPTY_LIST) != (b.role is Shared.EMPTY_LIST) and (
            a.dims[:1] == b.dims[:1]
        ):
            return b if a.role is Shared.EMPTY_LIST else a
        return Traced(Unproven(node))

    return list(map(either, ours, theirs))

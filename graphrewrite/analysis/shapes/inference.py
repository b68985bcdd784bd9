"""The shapes that tensors have on every run, by TensorFlow's own shape functions.

Recorded shapes such as `_output_shapes` are ignored, since they may be stale.
Shapes start at placeholders, constants and variables, and flow into functions from their callers.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import TypeAlias

from graphrewrite import ops
from graphrewrite.analysis.shapes.rules import UNKNOWN, Fact, ShapeRules
from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.function import Function, holders_of
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.holds import Holder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import recorded_variable
from graphrewrite.ir.saved_model.resources import resource_id, resource_uses
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS
from graphrewrite.ir.types.shapes import Shape

_MAX_CONTEXTS = 8
"""How many different argument lists a function is analysed for. This keeps the work linear."""


class _Facts(dict[Value, Fact]):
    """The facts about one graph, for one list of arguments."""

    def __init__(self) -> None:
        super().__init__()
        # What went into each call, Merge and result. If that changes, other facts may too.
        self.crossings: dict[Node, Hashable] = {}


_Context: TypeAlias = tuple[Graph, tuple[Fact, ...]]
# An analysis yields the callees that it needs and is sent their facts, so calls can nest deeply.
_Analysis: TypeAlias = Generator[_Context, _Facts, _Facts]
_CallAnalysis: TypeAlias = Generator[_Context, _Facts, Sequence[Fact]]


class Shapes:
    """Answers for any graph of a model. Each graph is analysed when it is first asked about.

    A value that is added after that is unknown, until `follow` is told of the edits.
    `given` overrides what some values would have. TF Serving concatenates requests even where an
    input declares a batch of one, so that size counts as unknown without `trust_batch_size`.
    """

    def __init__(
        self,
        model: Model,
        *,
        given: Mapping[Value, Shape] | None = None,
        trust_batch_size: bool = False,
    ) -> None:
        self._given = {value: Fact(shape) for value, shape in (given or {}).items()}
        self._rules = ShapeRules(trust_batch_size=trust_batch_size)
        self._contexts: dict[Graph, dict[tuple[Fact, ...], _Facts]] = {}
        self._facts: dict[Graph, _Facts] = {}
        self._distrust_reshaped_variables(model)

    def of(self, value: Value) -> Shape:
        """The shape of `value`; in a function, what all of its calls have in common."""
        return self._fact(value).shape

    def elements(self, value: Value) -> tuple[int | None, ...] | None:
        """The elements of a small integer tensor, flat, with None for each that is not known."""
        return self._fact(value).elements

    def rejection(self, node: Node) -> str | None:
        """Why the shape function of `node` rejects its inputs, if it does."""
        inputs = [self._fact(value) for value in node.inputs]
        if not Call.of(node):
            self._rules.apply(node, inputs)
        return self._rules.rejections.get(node)

    def follow(self, changes: Changes[Node]) -> list[Node] | None:
        """Brings the facts up to date with some edits, at a cost that suits their size.

        Returns the nodes with new facts, or None if the edits reach across a call or a loop. A new
        instance is then needed.
        """
        if changes.other or changes.functions_added or changes.changed_unindexed:
            return None
        edited: dict[Graph, list[Node]] = {}
        for node in (*changes.added, *changes.changed):
            edited.setdefault(node.graph, []).append(node)
        revised: list[Node] = []
        is_followed = all(
            self._follow(nodes, facts, revised)
            for graph, nodes in edited.items()
            for facts in self._contexts.get(graph, {}).values()
        )
        return revised if is_followed else None

    def _distrust_reshaped_variables(self, model: Model) -> None:
        """An assignment without `validate_shape` can give a variable another shape."""
        graph = model.graph
        graphs = (
            [graph, *model.functions.reachable([graph])] if any(graph.find("VarHandleOp")) else []
        )
        suspects = {
            node
            for each in graphs
            for node in each.find("AssignVariableOp")
            if _is_unchecked_store(node) and node.inputs[1].source.node.op not in ops.RESTORES
        }
        stores = [use for use in resource_uses(graph if suspects else ()) if use.node in suspects]
        while reshaped := {
            resource_id(use.resource)
            for use in stores
            if resource_id(use.resource) not in self._rules.reshaped_variables
            and self.of(use.node.inputs[1]) != use.resource.attrs.get("shape")
        }:
            self._rules.reshaped_variables |= reshaped
            self._contexts, self._facts = {}, {}

    def _follow(self, nodes: list[Node], facts: _Facts, revised: list[Node]) -> bool:
        queue = OrderedDict.fromkeys(nodes)
        while queue:
            node, _ = queue.popitem(last=False)
            inputs = [facts.get(value, UNKNOWN) for value in node.inputs]
            if node not in node.graph or node.op in ops.MERGES or Call.of(node):
                if node.op == ops.ARGUMENT or facts.crossings.get(node) != _crossing(node, inputs):
                    return False
                continue
            if _is_unchecked_store(node):
                return False  # It changes what is known of the variable, which is upstream.
            found = self._rules.apply(node, inputs)
            for value, fact in itertools.zip_longest(node.outputs, found, fillvalue=UNKNOWN):
                if isinstance(value, Value) and facts.get(value) != fact:
                    facts[value] = fact
                    revised.append(node)
                    queue.update(dict.fromkeys(value.consumers))
        return True

    def _fact(self, value: Value) -> Fact:
        graph = value.node.graph
        if graph not in self._facts:
            self._analyse_from_callers(graph)
        return self._facts[graph].get(value, UNKNOWN)

    def _analyse_from_callers(self, graph: Graph) -> None:
        pending, entered = [(graph, False)], set()
        while pending:
            current, callers_are_done = pending.pop()
            if callers_are_done:
                self._facts[current] = self._solve((current, self._arguments(current)))
            elif current not in self._facts and current not in entered:
                entered.add(current)
                pending.append((current, True))
                if isinstance(current, Function):
                    pending += [(caller.graph, False) for caller in current.callers]

    def _arguments(self, graph: Graph) -> tuple[Fact, ...]:
        """The facts that hold for the arguments in every call."""
        if not isinstance(graph, Function):
            return ()
        unknown = (UNKNOWN,) * len(graph.arguments)
        if API_IMPLEMENTS in graph.attrs or set(holders_of(graph)) - {Holder.OBJECT_GRAPH}:
            return unknown
        passed: list[Sequence[Fact]] = []
        if graph.named_by:  # tf.saved_model.load enforces the recorded shapes.
            passed.append([Fact(a.shape, None, recorded_variable(a)) for a in graph.arguments])
        for caller in graph.callers:
            call, facts = Call.of(caller, batched=True), self._facts.get(caller.graph)
            if call is None or facts is None or graph not in call.functions:
                return unknown
            # What a loop returns is what holds before each iteration.
            values = caller.outputs if call.kind is CallKind.WHILE else call.operands
            own, count = [facts.get(value, UNKNOWN) for value in values], call.batched_operands
            passed.append([*map(_with_any_batch, own[:count]), *own[count:]])
        if not passed or any(len(facts) != len(unknown) for facts in passed):
            return unknown
        return functools.reduce(_join, passed, tuple(passed[0]))

    def _solve(self, context: _Context) -> _Facts:
        graph, arguments = context
        if arguments in self._contexts.get(graph, ()):
            return self._contexts[graph][arguments]
        stack = [(context, self._analyse(*context))]
        active = {graph}
        reply: _Facts | None = None
        while stack:
            (graph, arguments), analysis = stack[-1]
            try:
                callee, passed = next(analysis) if reply is None else analysis.send(reply)
            except StopIteration as done:
                reply = self._contexts.setdefault(graph, {})[arguments] = done.value
                active.remove(graph)
                stack.pop()
                continue
            known = self._contexts.get(callee, {})
            if passed not in known and len(known) >= _MAX_CONTEXTS:
                passed = (UNKNOWN,) * len(passed)
            reply = _Facts() if callee in active else known.get(passed)
            if reply is None:
                active.add(callee)
                stack.append(((callee, passed), self._analyse(callee, passed)))
        return _Facts() if reply is None else reply

    def _analyse(self, graph: Graph, arguments: Sequence[Fact]) -> _Analysis:
        """Goes through a graph in order, and again from each Merge that a back edge widens."""
        facts = _Facts()
        if isinstance(graph, Function):
            for value, fact in zip(graph.arguments, arguments, strict=False):
                facts[value] = self._given.get(value, fact)
        order, _ = sort_nodes(graph)
        position = {node: index for index, node in enumerate(order)}
        queue = list(range(len(order)))
        queued = set(queue)
        crossings: set[Node] = set()
        while queue:
            queued.remove(index := heapq.heappop(queue))
            node = order[index]
            inputs = [facts.get(value, UNKNOWN) for value in node.inputs]
            if node.op in ops.MERGES and not node.can_be_fed:
                found: Sequence[Fact] = _merge(node, facts, position)
                crossings.add(node)
            elif (call := Call.of(node)) and not node.can_be_fed:
                found = yield from _through_call(call, inputs[call.first_operand :])
                crossings.add(node)
            else:
                found = self._rules.apply(node, inputs)
            for slot, value in enumerate(node.outputs):
                fact = self._given.get(value, found[slot] if slot < len(found) else UNKNOWN)
                if facts.get(value) != fact:
                    facts[value] = fact
                    for reader in value.consumers:
                        if reader in position and position[reader] not in queued:
                            queued.add(position[reader])
                            heapq.heappush(queue, position[reader])
        results = graph.results if isinstance(graph, Function) else ()
        returns = [node for value in results for node in value.consumers if node not in graph]
        for node in (*crossings, *returns):
            facts.crossings[node] = _crossing(node, [facts.get(v, UNKNOWN) for v in node.inputs])
        return facts


def _is_unchecked_store(node: Node) -> bool:
    is_store = node.op in ops.ASSIGNMENTS and len(node.inputs) == 2
    return is_store and not node.attrs.get("validate_shape")


def _crossing(node: Node, inputs: list[Fact]) -> Hashable:
    call = Call.of(node)
    return node.op, tuple(call.functions if call else ()), tuple(inputs)


def _merge(node: Node, facts: _Facts, position: Mapping[Node, int]) -> list[Fact]:
    # A back edge that is still to come adds nothing yet. Joining with the Merge's own last
    # result makes it only ever widen, so the loop settles.
    values = [value for value in node.inputs if value in facts or value.node not in position]
    arrived = [facts.get(value, UNKNOWN) for value in values]
    arrived += [facts[value] for value in node.outputs[:1] if value in facts]
    return [functools.reduce(Fact.join, arrived or [UNKNOWN]), Fact(Shape(()))]


def _through_call(call: Call, operands: Sequence[Fact]) -> _CallAnalysis:
    functions, arguments = call.functions, tuple(operands)
    # Grappler may swap in another implementation, whose results can differ.
    if type_mismatch(call) or any(API_IMPLEMENTS in f.attrs or f.is_generic for f in functions):
        return ()
    if call.kind is CallKind.WHILE:
        while True:
            widened = _join(arguments, (yield from _results(functions[1], arguments)))
            if widened == arguments:
                return arguments
            arguments = widened
    results = yield from _results(functions[0], arguments)
    for function in functions[1:]:
        results = _join(results, (yield from _results(function, arguments)))
    return results


def _results(function: Function, arguments: tuple[Fact, ...]) -> _CallAnalysis:
    facts = yield function, arguments
    return [facts.get(value, UNKNOWN) for value in function.results]


def _join(ours: Sequence[Fact], theirs: Sequence[Fact]) -> tuple[Fact, ...]:
    return tuple(map(Fact.join, ours, theirs))


def _with_any_batch(fact: Fact) -> Fact:
    dims = fact.shape.dims
    return Fact(Shape((None, *dims[1:]))) if dims else UNKNOWN

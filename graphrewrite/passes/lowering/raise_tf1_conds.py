from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from graphrewrite import Builder, Context, Graph, GraphPass, Guarantee, Node, Value, ancestors, ops

_Guard: TypeAlias = tuple[Value, int]
"""A predicate, with the side of its Switch."""


@dataclass(frozen=True, kw_only=True)
class RaiseTf1Conds(GraphPass):
    """Turns the Switch and Merge nodes of TF1 conditionals into If nodes, which converters take.

    Each result of a conditional gets an If of its own, so fetching it needs the same inputs as
    before. What several results share is computed for each. A conditional stays if it has effects,
    other than drawing random numbers for one result. So does one that lies in a TF1 loop or
    holds one. Freeze the variables first.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if not any(graph.find("Merge")):
            return
        in_loops = ancestors(
            graph.find(*ops.ENTERS),
            lambda node: () if node.op in ops.EXITS else (*node.consumers, *node.control_consumers),
        )
        conditionals, released = _Conditionals(ctx), list[Node]()
        for node in graph.sorted():
            conditionals.visit(node)
            if node.op == "Merge" and node not in in_loops:
                released += node.producers
                with ctx.attempt(node):
                    conditionals.raise_merge(node)
                    ctx.count("conditionals raised")
        graph.remove_unused(released)


class _Conditionals:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._guards: dict[Node, frozenset[_Guard]] = {}

    def visit(self, node: Node) -> None:
        # A loop's back edges come from nodes that are yet to be visited.
        found = [self._guards_of(value) for value in node.inputs if value.node in self._guards]
        if node.op in ops.MERGES and found:
            self._guards[node] = frozenset.intersection(*found)
        else:
            controls = (self._guards.get(control, ()) for control in node.control_inputs)
            self._guards[node] = frozenset().union(*found, *controls)

    def raise_merge(self, merge: Node) -> None:
        ctx, outer = self._ctx, self._guards[merge]
        sides = {self._guards_of(value) - outer: value for value in merge.inputs}
        predicate = next((predicate for side in sides for predicate, _ in side), merge.outputs[0])
        true, false = (frozenset([(predicate, port)]) for port in (1, 0))
        is_regular = len(merge.inputs) == 2 and sides.keys() == {true, false}
        is_plain = not (merge.control_inputs or merge.outputs[1].use_count or merge.can_be_fed)
        ctx.require(is_regular and is_plain, "it is not built as tf.cond builds one")
        ctx.require(ctx.is_local(merge), "it is placed on an accelerator or on another task")
        switches = dict[Node, None]()
        then, otherwise = (
            functools.partial(self._branch, merge, sides[side], (predicate, port), switches)
            for side, port in ((true, 1), (false, 0))
        )
        shapes = [ctx.shape(merge.outputs[0])]
        (result,) = Builder(merge).cond(predicate, then, otherwise, output_shapes=shapes)
        result.node.add_control_inputs(node for each in switches for node in _awaited_by(each))
        merge.become("Identity", [result])
        self._guards[result.node] = outer

    def _guards_of(self, value: Value) -> frozenset[_Guard]:
        node = value.node
        if node.op == "Switch" and len(node.inputs) == 2 and node.inputs[1].node.op != "LoopCond":
            return self._guards[node] | {(node.inputs[1].source, value.index)}
        return self._guards[node]

    def _branch(
        self, merge: Node, result: Value, guard: _Guard, switches: dict[Node, None], b: Builder
    ) -> tuple[Value, ...]:
        """Adds the Switch nodes that lead into the branch to `switches`."""

        def is_inside(value: Value) -> bool:
            return guard in self._guards.get(value.node, ())  # A back edge may not be visited yet.

        def step(node: Node) -> list[Node]:
            return [*(v.node for v in node.inputs if is_inside(v)), *node.control_inputs]

        nodes = ancestors([result.node] if is_inside(result) else [], step)
        for node in nodes:
            self._ctx.require(node.op not in ops.V1_CONTROL_FLOW, "it holds a Switch that stays")
            if self._ctx.has_effects(node):
                readers = ancestors([node], lambda n: () if n is merge else n.consumers)
                is_own = all(n is merge or (n in nodes and not n.is_pinned) for n in readers)
                is_allowed = node.op.startswith("Random") and is_own
                self._ctx.require(is_allowed, f"its {node.op} has effects")
        used = [result, *(value for node in nodes for value in node.inputs)]
        entering = [v for v in used if v.node not in nodes]
        switches.update((v.node, None) for v in entering if guard in self._guards_of(v))
        return b.copy([result], inputs={v: self._operand(v, guard) for v in entering})

    def _operand(self, value: Value, guard: _Guard) -> object:
        """Converters need axes and shapes as constants of the branch itself."""
        if guard in self._guards_of(value):
            value = value.node.inputs[0]
        is_small = value.constant and value.literal is not None and not value.node.producers
        return value.constant if is_small else value


def _awaited_by(switch: Node) -> list[Node]:
    """What it waits for besides its data and the source of its predicate, such as an update."""
    predicate = switch.inputs[1]
    source = predicate.source
    is_direct = predicate is source or set(predicate.node.producers) == {source.node}
    edges = [] if is_direct else switch.graph.control_edges_for([predicate])
    return [*switch.control_inputs, *edges]

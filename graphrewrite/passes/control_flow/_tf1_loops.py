"""Reads the Enter, Merge, Switch and Exit nodes of a TF1 loop as variables and conditionals."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from graphrewrite import Context, Declined, Node, Value, ancestors, ops

Guards: TypeAlias = frozenset[tuple[Value, int]]
"""The predicates under which something runs, each with the side of its Switch."""

_IRREGULAR = "it is not built as tf.while_loop and tf.cond build them"


class Variable(NamedTuple):
    initial: Value  # Its Enter's.
    inside: list[Value]  # In the condition, and then in the body.
    next: Value
    exits: list[Node]


class Conditional(NamedTuple):
    """What the Merge nodes have in common that one If can stand for."""

    predicate: Value
    depth: int  # Merges of one depth do not depend on each other.


class Loop:
    """The loop of a LoopCond. Declines one that is irregular, holds another or has effects."""

    def __init__(self, condition: Node, ctx: Context) -> None:
        self._ctx, graph = ctx, condition.graph
        above = ancestors([condition], lambda n: () if n.op in ops.ENTERS else n.producers)
        frames = {node.attrs.get("frame_name") for node in above if node.op in ops.ENTERS}
        enters = [n for n in graph.find(*ops.ENTERS) if n.attrs.get("frame_name") in frames]
        self.nodes = dict.fromkeys(ancestors(enters, _users_in_loop))
        is_innermost = [node for node in self.nodes if node.op == "LoopCond"] == [condition]
        ctx.require(is_innermost, "it holds a loop that stays")
        ctx.require(all(node.is_well_formed for node in self.nodes), _IRREGULAR)
        self.exits = [node for node in self.nodes if node.op in ops.EXITS]
        ctx.require(bool(self.exits), "it has no result")
        self.predicate = condition.inputs[0]

        running = ancestors(self.exits, lambda n: () if n.op in ops.ENTERS else n.producers)
        ctx.require(all(node in self.nodes for node in running), _IRREGULAR)
        for node in running:
            is_routing = node.op in ops.V1_CONTROL_FLOW or node.op == "Identity"
            is_plain = is_routing or node.op.startswith("TensorArray") or not ctx.has_effects(node)
            ctx.require(
                is_plain and not any(value.is_ref for value in node.inputs),
                f"its {node.op} reads a variable or has other effects; freeze the variables first",
            )
        self.enters = [node for node in enters if node in running]
        firsts = [node for node in self.enters if not node.attrs["is_constant"]]
        self.variables = [self._variable(enter, condition) for enter in firsts]
        exits = [node for variable in self.variables for node in variable.exits]
        ctx.require(set(exits) == set(self.exits), _IRREGULAR)

        given = [*self.enters, *(v.node for each in self.variables for v in each.inside)]
        self.guards: dict[Node, Guards] = dict.fromkeys(given, frozenset())
        self.conditionals: dict[Node, Conditional] = {}
        self._depths = dict.fromkeys(given, 0)
        body = [node for node in graph.sorted() if node in running and node not in self.guards]
        for node in body:
            self._visit(node)
        ends = (node for node in body if node.op in ("LoopCond", "NextIteration", "Exit"))
        ctx.require(not any(self.guards[node] for node in ends), _IRREGULAR)
        self.order = sorted(body, key=lambda n: (self._depths[n], n not in self.conditionals))
        """Producers first, and all the Merges of a conditional after all their inputs."""

    def operands(self, node: Node) -> list[Value]:
        """What a node is computed from. A Merge needs the predicate too."""
        conditional = self.conditionals.get(node)
        return [*node.inputs, *([conditional.predicate] if conditional else [])]

    def branch_result(self, merge: Node, port: int) -> Value:
        guard = (self.conditionals[merge].predicate, port)
        return next(value for value in merge.inputs if guard in self._guards_of(value))

    def _variable(self, enter: Node, condition: Node) -> Variable:
        match enter.consumers:
            case [Node("Merge", inputs) as merge] if not merge.outputs[1].use_count:
                back = [value.node for value in inputs if value.node.op == "NextIteration"]
            case _:
                raise Declined(_IRREGULAR)
        self._ctx.require(len(back) == len(inputs) - 1 == 1, _IRREGULAR)
        value = merge.outputs[0]
        switches = [n for n in condition.consumers if n.op == "Switch" and n.inputs[0] is value]
        exits = [node for switch in switches for node in switch.outputs[0].consumers]
        inside = [value, *(switch.outputs[1] for switch in switches)]
        return Variable(enter.outputs[0], inside, back[0].inputs[0], exits)

    def _guards_of(self, value: Value) -> Guards:
        node = value.node
        if node.op == "Switch" and node.inputs[1].node.op != "LoopCond":
            return self.guards[node] | {(node.inputs[1].source, value.index)}
        return self.guards[node]

    def _visit(self, node: Node) -> None:
        is_regular = all(producer in self.guards for producer in node.producers)
        is_regular &= all(v.node.op != "LoopCond" for v in node.inputs) and node.op != "_SwitchN"
        self._ctx.require(is_regular, _IRREGULAR)
        found = [*map(self._guards_of, node.inputs)]
        self._depths[node] = max(self._depths[producer] for producer in node.producers)
        if node.op not in ops.MERGES:
            controls = (self.guards[control] for control in node.control_inputs)
            self.guards[node] = frozenset().union(*found, *controls)
            return
        match list(found[0] ^ found[-1]):
            case [(predicate, _), (same, _)] if predicate is same and len(found) == 2:
                is_plain = len(found[0]) == len(found[1]) and not node.outputs[1].use_count
                self._ctx.require(is_plain, _IRREGULAR)
            case _:
                raise Declined(_IRREGULAR)
        self._depths[node] += 1
        self.guards[node] = found[0] & found[1]
        self.conditionals[node] = Conditional(predicate, self._depths[node])


def _users_in_loop(node: Node) -> tuple[Node, ...]:
    return () if node.op in ops.EXITS else (*node.consumers, *node.control_consumers)

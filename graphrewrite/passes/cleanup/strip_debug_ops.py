from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Call,
    Context,
    Function,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Value,
    ancestors,
    ops,
)
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.effects import Effects, accesses_state, may_write
from graphrewrite.ir.core.node import producers
from graphrewrite.ir.metadata import tf1_cond_contexts
from graphrewrite.transforms.control_edges import move_waiters

_COMPUTE_NOTHING = frozenset({"Identity", "NoOp", "Const"})


@dataclass(frozen=True, kw_only=True)
class StripDebugOps(ModelPass):
    """Removes assertions, prints and numeric checks.

    Assert, Print, PrintV2, CheckNumerics and DebugIdentity go from the top graph and from all
    functions, with what only they needed: conditions, messages, and the conditional that guards an
    assertion. An op that returns its input becomes an Identity of the same name. Effects that ran
    because such an op read their result still run.

    The model no longer rejects the inputs that its assertions did.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, model: Model, ctx: Context) -> None:
        stripped = {graph: list(graph.find(*ops.DEBUG_OPS)) for graph in model.graphs}
        if not any(stripped.values()):
            return
        for node in (node for nodes in stripped.values() for node in nodes):
            ctx.count(node.op)
            _make_identity(node)
        calls, effects = CallGraph.of(model), Effects.of(model)
        for graph in dict.fromkeys([*calls.callees_first(), *model.graphs]):
            stripped[graph] += [node for node, f in calls.calls_in(graph) if stripped[f]]
            if stripped[graph]:
                _Cleanup(graph, effects).run(stripped[graph])


def _make_identity(node: Node) -> None:
    """Makes the node an Identity or NoOp, which for now waits for all that it read."""
    forwarded = node.inputs[: len(node.outputs)]
    node.add_control_inputs(node.graph.control_edges_for(node.inputs[len(forwarded) :]))
    node.become(ops.forwarding_op(len(forwarded)), forwarded)


class _Cleanup:
    """Removes what is left around stripped nodes, and around the calls that lead to one."""

    def __init__(self, graph: Graph, effects: Effects) -> None:
        self._graph, self._effects = graph, effects
        writers = [node for node in graph if may_write(node, effects)]
        # A read must stay ahead of a later write, which in a function may be the caller's.
        before_a_write = graph if isinstance(graph, Function) else ancestors(writers)
        roots = [*graph.find(*ops.V1_CONTROL_FLOW), *writers]
        roots += filter(accesses_state, before_a_write)
        self._worth_waiting_for = dict.fromkeys(ancestors(roots, lambda node: node.users))

    def run(self, stripped: list[Node]) -> None:
        guards = {merge: edges for merge in self._merges(stripped) if (edges := _guarded(merge))}
        pivots = [node for merge in guards for node in _branches(merge)]
        tf1_cond_contexts.dissolve_contexts(self._graph, pivots)
        for merge, edges in guards.items():
            self._replace_with_noop([merge], edges)
        for node in stripped:
            if node.is_removed:
                continue
            if (call := Call.of(node)) is None:
                self._drop_needless_waits(node)
            elif all(map(self._effects.is_pure_function, call.functions)) and (
                copies := _unread(node)
            ):
                self._replace_with_noop(copies, node.inputs)

    def _merges(self, stripped: list[Node]) -> Iterable[Node]:
        below = ancestors(stripped, lambda n: n.users if n.op in _COMPUTE_NOTHING else ())
        return (node for node in below if node.op in ops.MERGES and _unread(node) == [node])

    def _replace_with_noop(self, nodes: list[Node], needs: Iterable[Value]) -> None:
        """Puts one NoOp in the place of nodes that are only waited for."""
        graph = self._graph
        waits = [c for node in nodes for c in node.control_inputs if c not in nodes]
        waits += graph.control_edges_for(needs)
        noop = graph.add("NoOp", name=f"{nodes[0].name}/done", control_inputs=waits)
        self._worth_waiting_for.update({n: None for n in waits if self._matters(n)})
        for node in nodes:
            move_waiters(node, [noop])
        above = [producer for node in nodes for producer in producers(node)]
        graph.remove(*nodes)
        self._remove_unused(above)
        if self._matters(noop):
            self._worth_waiting_for[noop] = None
        self._drop_needless_waits(noop)

    def _drop_needless_waits(self, node: Node) -> None:
        """Makes `node` wait only for effects and for TF1 control flow, not for values."""
        pending = list(node.control_inputs)
        while pending:
            control = pending.pop()
            if control.is_removed:
                continue
            if not self._matters(control):
                node.remove_control_inputs([control])
                self._remove_unused([control])
            elif control.use_count == 1 and self._is_removable(control):
                if control.op in ops.V1_CONTROL_FLOW or _is_pivot(control):
                    continue
                waits = [*control.control_inputs, *self._graph.control_edges_for(control.inputs)]
                node.add_control_inputs(waits)
                node.remove_control_inputs([control])
                self._graph.remove(control)
                pending += waits
        if node.op == "NoOp" and not node.control_inputs and self._is_removable(node):
            move_waiters(node, [])
            self._graph.remove(node)

    def _matters(self, node: Node) -> bool:
        known = self._worth_waiting_for
        return node in known or any(producer in known for producer in producers(node))

    def _is_removable(self, node: Node) -> bool:
        if node not in self._graph or node.named_by or node.colocated_nodes or node.can_be_fed:
            return False
        return not may_write(node, self._effects)

    def _remove_unused(self, nodes: list[Node]) -> None:
        while nodes:
            node = nodes.pop()
            if not node.use_count and self._is_removable(node):
                nodes += producers(node)
                self._graph.remove(node)


def _is_pivot(node: Node) -> bool:
    sources = (value.node for value in node.inputs)
    return node.op == "Identity" and any(n.op in ops.SWITCHES or n.can_be_fed for n in sources)


def _unread(node: Node) -> list[Node]:
    """`node`, the Identity nodes behind it and all between, if nothing reads or names a value."""
    found = list(
        ancestors([node], lambda n: n.consumers if n is node or n.op == "Identity" else ())
    )
    is_read = any(other.op != "Identity" for other in found[1:])
    if not is_read and (awaited := {c for n in found[1:] for c in n.control_inputs} - {*found}):
        later, earlier = ancestors([node], lambda n: n.users), ancestors(awaited)
        between = [n for n in later if n in earlier and n not in found]
        is_read = any(n.op not in ("Const", "NoOp") or n.consumers for n in between)
        found += between
    return [] if is_read or any(n.named_by or n.colocated_nodes for n in found) else found


def _branches(merge: Node) -> list[Node]:
    """The nodes above `merge` that compute nothing, and the first others."""
    sources = (value.node for value in merge.inputs)
    return list(
        ancestors(sources, lambda node: producers(node) if node.op in _COMPUTE_NOTHING else ())
    )


def _guarded(merge: Node) -> list[Value]:
    """The inputs of the TF1 conditional that `merge` ends, if both its branches do nothing."""
    nodes = _branches(merge)
    switches = [node for node in nodes if node.op not in _COMPUTE_NOTHING]
    if any(node.op not in ("Switch", "RefSwitch") or node.control_consumers for node in switches):
        return []
    ports = {v.index for n in (merge, *nodes) for v in n.inputs if v.node in switches}
    predicates = {switch.inputs[1].source for switch in switches}
    if ports != {0, 1} or len(predicates) != 1:
        return []
    return list(dict.fromkeys(value for switch in switches for value in switch.inputs))

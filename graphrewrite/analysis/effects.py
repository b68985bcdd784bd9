"""Whether running a node can matter beyond its outputs, judged through the functions it calls."""

from __future__ import annotations

from collections.abc import Iterable

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value, is_handle
from graphrewrite.ir.query.node_facts import cached_analysis, is_pure_op, writes_in_place
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS

_READS = ops.VARIABLE_READS | ops.TABLE_READS | {"RestoreV2", "DeviceIndex"}
_ROUTES_VALUES = ops.PLACEHOLDERS | ops.V1_CONTROL_FLOW | {"Identity", "FakeParam"}


class Effects:
    """Reading state counts as an effect, and so does anything unknown or recursive.

    What a call's op and a function's signature declare is ignored: either may be wrong.
    """

    def __init__(self, model: Module) -> None:
        self._model = model
        self._pure: dict[Function, bool] = {}

    @classmethod
    def of(cls, model: Module) -> Effects:
        """The model's shared instance. It keeps its verdict on a function that is edited later."""
        return cached_analysis(model, cls)

    def is_free_of_effects(self, node: Node) -> bool:
        call = Call.of(node)
        if call is None:
            return node.is_pure
        return not _takes_state(node) and all(map(self.is_pure_function, call.functions))

    def is_pure_function(self, function: Function) -> bool:
        # Depth first without recursion. A function counts as impure while it is being judged,
        # which is also the verdict on any that leads back to it.
        pending = [(function, False)]
        while pending:
            current, callees_are_judged = pending.pop()
            if callees_are_judged:
                self._pure[current] = all(map(self._is_pure_in_body, current.nodes))
            elif current not in self._pure:
                self._pure[current] = False
                if API_IMPLEMENTS not in current.attrs or self._siblings_are_stateless(current):
                    pending.append((current, True))
                    calls = filter(None, map(Call.of, current.nodes))
                    pending += [(callee, False) for call in calls for callee in call.functions]
        return self._pure[function]

    def _is_pure_in_body(self, node: Node) -> bool:
        if call := Call.of(node):
            return not _takes_state(node) and all(self._pure[f] for f in call.functions)
        # A function's own conditionals and loops begin and end inside it.
        return node.is_pure or (node.op in ops.V1_CONTROL_FLOW and not _takes_state(node))

    def _siblings_are_stateless(self, function: Function) -> bool:
        interface = function.attrs[API_IMPLEMENTS]
        others = self._model.functions.values()
        return not any(f.is_stateful for f in others if f.attrs.get(API_IMPLEMENTS) == interface)


def loose_effects(function: Function, effects: Effects) -> list[Node]:
    """The nodes with effects that no result or control output waits for.

    Whether they run depends on how the function is called, so that must not change.
    """
    needed = ancestors([*(value.node for value in function.results), *function.control_outputs])
    loose = (node for node in function.nodes if node not in needed)
    return [
        node for node in loose if not effects.is_free_of_effects(node) and not _only_reads(node)
    ]


def may_write(node: Node, effects: Effects) -> bool:
    """Whether `node` may have a side effect other than reading state."""
    is_state = node.op in ops.VARIABLES or node.op in ops.IMMUTABLE_TABLES
    only_reads = _only_reads(node) or node.op in ("RefIdentity", "ControlTrigger")
    only_reads |= is_pure_op(node) and not writes_in_place(node)
    return not (is_state or only_reads or effects.is_free_of_effects(node))


def after_other_writes(old: Iterable[Value], new: Iterable[Value], effects: Effects) -> list[Value]:
    """Those of `old` that wait for a write which none of `new` waits for."""

    def producers(node: Node) -> Iterable[Node]:
        return () if node.can_be_fed else node.producers

    # Most edits drop no more than constants, and need not search the graph.
    dropped = [value for value in old if value.node.producers or not value.node.is_pure]
    kept = ancestors((value.node for value in new if dropped), producers)

    def loses_a_write(value: Value) -> bool:
        above = ancestors([value.node], lambda node: () if node in kept else producers(node))
        return any(n not in kept and n in n.graph and may_write(n, effects) for n in above)

    return list(filter(loses_a_write, dropped))


def accesses_state(node: Node) -> bool:
    """Whether `node` reads or writes through a handle, so that it matters when it runs."""
    is_alias = node.op == "Identity" and not any(value.is_ref for value in node.inputs)
    return _takes_state(node) and not (is_alias or node.op in ops.V1_CONTROL_FLOW)


def _takes_state(node: Node) -> bool:
    return any(map(is_handle, node.inputs))


def _only_reads(node: Node) -> bool:
    return node.op in _ROUTES_VALUES or node.op in _READS

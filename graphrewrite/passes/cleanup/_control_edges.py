"""Finds the control edges that change neither what runs nor in which order."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import Function, Graph, Node, ops
from graphrewrite.analysis.control_deps import ControlDeps, Dependency
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.query.node_facts import is_kernel
from graphrewrite.ir.tf_workarounds import is_guard
from graphrewrite.ops import ARGUMENT

_WINDOW = 8192
"""How many nodes back a second path is looked for. A bound keeps the search linear."""
_ALL_BITS = (1 << _WINDOW) - 1

_NEED_ONLY_SOME_INPUTS = ops.V1_CONTROL_FLOW | ops.IGNORE_DEADNESS


def redundant_control_edges(graph: Graph, deps: ControlDeps) -> Iterator[tuple[Node, list[Node]]]:
    """Nodes, each with control inputs that it can do without."""
    if isinstance(graph, Function):
        for node in graph.control_outputs:
            if orders_nothing(node, deps):
                yield from ((c, [node]) for c in node.control_consumers if c not in graph)
    order, _ = sort_nodes(graph)
    if not any(node.control_inputs for node in order):
        return
    paths = _Paths(order)
    for node in order:
        implied = paths.visit(node)
        if node.op not in ops.IGNORE_DEADNESS:
            redundant = [c for c in node.control_inputs if c in implied or orders_nothing(c, deps)]
            if redundant:
                yield node, redundant


def orders_nothing(node: Node, deps: ControlDeps) -> bool:
    # The caller may have effects behind an argument.
    is_signal = node.op in (ARGUMENT, "EnsureShape") or "_pivot_for_cluster" in node.attrs
    return not is_signal and deps.on(node) is Dependency.NOTHING


def is_plain(node: Node) -> bool:
    """Whether the node runs as one step, so that waiting for it and for its output are alike."""
    return is_kernel(node) and not node.can_be_fed


class _Paths:
    """For the latest nodes of a topological order, which earlier ones are sure to have run.

    Bit `k` of a node's mask stands for the node `k` places before it.
    """

    def __init__(self, order: list[Node]) -> None:
        self._order = order
        self._position = {node: index for index, node in enumerate(order)}
        self._masks: dict[Node, int] = {}

    def visit(self, node: Node) -> set[Node]:
        """Takes the next node, and gives those of its control inputs that another path implies."""
        here = self._position[node]
        if here >= _WINDOW:
            self._masks.pop(self._order[here - _WINDOW], None)
        is_strict = is_plain(node) and node.op not in _NEED_ONLY_SOME_INPUTS
        # Constant folding may compute these without running their input.
        reads = is_strict and node.op not in ops.SHAPE_ONLY_READERS
        sources = {value.node for value in node.inputs if reads and is_plain(value.node)}
        controls = node.control_inputs

        def distance(other: Node) -> int:
            return min(here - self._position.get(other, -_WINDOW), _WINDOW)

        mask = 0
        for other in (*sources, *controls):
            mask |= self._masks.get(other, 0) << distance(other)
        mask &= _ALL_BITS
        implied = {c for c in controls if c in sources or mask >> distance(c) & 1}
        # Guards are added after a pass, and must not give its next run anything to do.
        if is_strict and not is_guard(node):
            for other in (*sources, *controls):
                mask |= 1 << distance(other)
            self._masks[node] = mask & _ALL_BITS
        return implied

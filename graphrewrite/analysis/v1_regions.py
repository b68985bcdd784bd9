"""Which tensors lie inside a TF1 loop or conditional."""

from __future__ import annotations

from typing import TypeAlias

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

Region: TypeAlias = str | tuple[Value, int]
"""A loop's frame name, or a predicate with the side of the Switch that was taken."""


class V1Regions:
    def __init__(self, graph: Graph) -> None:
        self._around: dict[Node, frozenset[Region]] = {}
        for node in graph.sorted() if graph.has_v1_control_flow else ():
            self._around[node] = self._enclosing(node)

    def around(self, node: Node) -> frozenset[Region]:
        """The loops and branches that `node` is in."""
        return self._around.get(node, frozenset())

    def encloses(self, node: Node) -> bool:
        """Whether `node` may not run, or run many times."""
        return bool(self.around(node))

    def loop_around(self, value: Value) -> str | None:
        """The frame name of a loop that computes `value` anew in each iteration."""
        return max((region for region in self._of(value) if isinstance(region, str)), default=None)

    def is_conditional(self, value: Value) -> bool:
        """Whether `value` exists only when some Switch goes one way."""
        return any(isinstance(region, tuple) for region in self._of(value))

    def _of(self, value: Value) -> frozenset[Region]:
        node = value.node
        around = self._around.get(node, frozenset())
        if node.op in ops.SWITCHES and len(node.inputs) == 2:
            return around | {(node.inputs[1], value.index)}
        return around

    def _enclosing(self, node: Node) -> frozenset[Region]:
        found = [self._of(v) for v in node.inputs if v.node.op not in ops.NEXT_ITERATIONS]
        if node.op in ops.MERGES:
            return frozenset.intersection(*found) if found else frozenset()
        if node.op in ops.EXITS and node.inputs:
            return self._around_loop(node)
        found += [self._around.get(control, frozenset()) for control in node.control_inputs]
        if node.op in ops.ENTERS:
            found.append(frozenset([str(node.attrs.get("frame_name"))]))
        return found[0] if len(found) == 1 else frozenset().union(*found)

    def _around_loop(self, exit_node: Node) -> frozenset[Region]:
        """A loop variable goes Enter, Merge, Switch, Exit, and leaves where it came in."""
        node, seen = exit_node, set()
        while node.op not in ops.ENTERS and node not in seen:
            seen.add(node)
            sources = (v.node for v in node.inputs if v.node.op not in ops.NEXT_ITERATIONS)
            node = next(sources, node)
        return self._around.get(node, frozenset()) - {str(node.attrs.get("frame_name"))}

"""The TF1 loops that a node lies in. All that a node reads or waits for must lie in the same."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from graphrewrite import ops
from graphrewrite.ir.core.node import Node, forward_producers
from graphrewrite.ir.core.value import Value

Frame: TypeAlias = tuple[str, ...]
"""The names of the loops around a tensor, outermost first."""


class Frames:
    """Finds the frame of a node's outputs along one path, and remembers it: no edit may move it."""

    def __init__(self) -> None:
        self._known: dict[Node, Frame] = {}

    def of(self, node: Node) -> Frame:
        path: dict[Node, None] = {}
        current: Node | None = node
        while current is not None and current not in self._known and current not in path:
            path[current] = None
            current = next(iter(forward_producers(current)), None)
        frame = self._known.get(current, ()) if current else ()
        for current in reversed(path):
            if current._op in ops.ENTERS:
                frame = (*frame, current._text_attr("frame_name"))
            elif current._op in ops.EXITS:
                frame = frame[:-1]
            self._known[current] = frame
        return frame


def loop_pivots(beside: Value | Node) -> list[Node]:
    """What a node without inputs must wait for to be in the same TF1 loop as a value or a node.

    These are control flow nodes, or those that a constant nearby waits for: an edge from the node
    itself would keep it running after a rewrite has replaced it.
    """
    node = beside if isinstance(beside, Node) else beside._node
    graph = node._graph
    if not graph._has_v1_loops() or not graph._frames.of(node):
        return []
    value = beside if isinstance(beside, Value) else None
    seen = set()
    while node not in seen and node._op not in ops.V1_CONTROL_FLOW:
        seen.add(node)
        for source in (node, *(operand._node for operand in node._inputs)):
            if not source._inputs and source._control_inputs:
                return list(source._control_inputs)
        if not node._inputs:
            return []
        value = node._inputs[0]
        node = value._node
    if value is None and node._op in ops.SWITCHES:
        value = node._inputs[-1]  # Either output may be dead, but the predicate is not.
    return graph.control_edges_for([value]) if value else [node]


def is_pivot(node: Node) -> bool:
    """Whether a control edge from `node` only puts its consumer into a TF1 loop or branch."""
    if node._op == "Identity" and node._inputs and not node._control_inputs:
        return node._inputs[0]._node._op in ops.SWITCHES
    return node._op in ops.MERGES or node._op in ops.ENTERS


def straddling(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node, Node]]:
    """Each node that has producers in different frames, with two such."""
    frames = Frames()
    for node in nodes:
        sources = forward_producers(node)
        for other in sources[1:]:
            if frames.of(other) != frames.of(sources[0]):
                yield node, sources[0], other
                break


def enter_loops(value: Value, *, like: Node) -> Value:
    """A value from outside all loops, handed into each TF1 loop that `like` lies in."""
    graph = like._graph
    frame = graph._frames.of(like) if graph._has_v1_loops() else ()
    for name in frame:
        other = next(n for n in graph.find(*ops.ENTERS) if n.attrs["frame_name"] == name)
        attrs = {key: other.attrs[key] for key in ("frame_name", "parallel_iterations")}
        enter = graph.add(
            "Enter", [value], name=f"{like._name}/enter", attrs={**attrs, "is_constant": True}
        )
        value = enter.outputs[0]
    return value

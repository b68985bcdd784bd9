"""Where a node is sure to run."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import is_handle
from graphrewrite.ir.types.attr_names import CLUSTER_ATTRS, MUST_COMPILE
from graphrewrite.ir.types.devices import Device, parse_device


class Placement:
    """Colocation, or a handle among its inputs, overrides the device that a node requests."""

    def __init__(self) -> None:
        self._devices: dict[Node, Device | None] = {}

    def device(self, node: Node) -> Device | None:
        """The device of `node`, unless it has none or is tied to a node with another."""
        if not (own := parse_device(node.device)):
            return None
        if not anchors(node):
            return own
        pending: list[tuple[Node, list[Node]]] = [(node, [])]
        while pending:
            current, settled_anchors = pending.pop()
            if settled_anchors:
                own = self._devices[current]
                if any(self._devices[anchor] != own for anchor in settled_anchors):
                    self._devices[current] = None
            elif current not in self._devices:
                self._devices[current] = own = parse_device(current.device) or None
                if own is not None and (tied_to := anchors(current)):
                    pending += [(current, tied_to), *((anchor, []) for anchor in tied_to)]
        return self._devices[node]


def anchors(node: Node) -> list[Node]:
    """The nodes whose device TensorFlow's placer makes `node` share."""
    found = list(node.colocated_with)
    for value in filter(is_handle, node.inputs):
        found.append(value.node)
    return found


def is_local(node: Node) -> bool:
    """Whether nothing ties a node to another task, an accelerator or a compiler's cluster."""
    for other in (node, *node.colocated_with):
        device = parse_device(other.device)
        if device is None or device.is_accelerator or device.job not in (None, "localhost"):
            return False
    return not any(name in node.attrs for name in CLUSTER_ATTRS)


def is_compiled(node: Node) -> bool:
    """Whether XLA compiles the node, or any call that leads to it."""

    def callers(inner: Node) -> Sequence[Node]:
        return inner.graph.callers if isinstance(inner.graph, Function) else ()

    nodes = ancestors([node], callers)
    attrs = [each.attrs for each in nodes]
    attrs += [each.graph.attrs for each in nodes if isinstance(each.graph, Function)]
    return any(marks.get(name) for marks in attrs for name in (MUST_COMPILE, *CLUSTER_ATTRS))

"""Where a node is sure to run."""

from __future__ import annotations

from graphrewrite.ir.devices import Device, parse_device
from graphrewrite.ir.dtypes import DType
from graphrewrite.ir.node import Node


class Placement:
    """A node's own device is only a wish when colocation or state ties it to another."""

    def __init__(self) -> None:
        self._devices: dict[Node, Device | None] = {}

    def device(self, node: Node) -> Device | None:
        """The device of `node`, unless it has none or is tied to a node with another."""
        pending = [(node, False)]
        while pending:
            current, anchors_are_known = pending.pop()
            if anchors_are_known:
                own = self._devices[current]
                if any(self._devices[anchor] != own for anchor in anchors(current)):
                    self._devices[current] = None
            elif current not in self._devices:
                self._devices[current] = own = parse_device(current.device) or None
                if own:
                    pending.append((current, True))
                    pending += [(anchor, False) for anchor in anchors(current)]
        return self._devices[node]


def anchors(node: Node) -> list[Node]:
    """The nodes whose device TensorFlow's placer makes `node` share."""
    state = (value for value in node.inputs if value.is_ref or value.dtype is DType.RESOURCE)
    return [*node.colocated_with, *(value.node for value in state)]

"""Where a node will run, as far as that decides whether a fused form suits it."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.types.attr_names import CLUSTER_ATTRS, MUST_COMPILE
from graphrewrite.ir.types.devices import parse_device, parse_device_type


def is_cpu(device_type: str | None) -> bool:
    """Whether the `device` option of a pass names the CPU. Refuses one that names no type."""
    return device_type is not None and parse_device_type(device_type) == "CPU"


def is_local(node: Node) -> bool:
    """Whether nothing ties a node to another task, an accelerator or a compiler's cluster."""
    for other in (node, *node.colocated_with):
        device = parse_device(other.device)
        if device is None or device.is_accelerator or device.job not in (None, "localhost"):
            return False
    return not any(name in node.attrs for name in CLUSTER_ATTRS)


def may_run_on_first_cpu(node: Node) -> bool:
    device = parse_device(node.device)
    return device is not None and is_local(node) and not (device.index or device.task)


def is_compiled(node: Node) -> bool:
    """Whether XLA compiles the node, or any call that leads to it."""

    def callers(inner: Node) -> Sequence[Node]:
        return inner.graph.callers if isinstance(inner.graph, Function) else ()

    nodes = ancestors([node], callers)
    attrs = [each.attrs for each in nodes]
    attrs += [each.graph.attrs for each in nodes if isinstance(each.graph, Function)]
    return any(marks.get(name) for marks in attrs for name in (MUST_COMPILE, *CLUSTER_ATTRS))

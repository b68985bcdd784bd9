"""Where a node will run, as far as that decides whether a fused form suits it."""

from __future__ import annotations

from graphrewrite import Node
from graphrewrite.analysis.placement import is_local
from graphrewrite.ir.types.devices import parse_device, parse_device_type


def is_cpu(device_type: str | None) -> bool:
    """Whether the `device` option of a pass names the CPU. Refuses one that names no type."""
    return device_type is not None and parse_device_type(device_type) == "CPU"


def may_run_on_first_cpu(node: Node) -> bool:
    device = parse_device(node.device)
    return device is not None and is_local(node) and not (device.index or device.task)

"""Detects a DeviceIndex that B has folded for a device which this host lacks."""

from collections.abc import Collection, Iterator

from graphrewrite.execution.staging.scope import Scope, describe, stored_value
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.devices import parse_device


def folded_for_absent_devices(a: Scope, b: Scope, present: Collection[str]) -> Iterator[str]:
    """A would fall back to the branch for this host, while B would run that of another device."""
    remaining = [node.name for node in b.find("DeviceIndex")]
    indices = a.find("DeviceIndex")
    for node in indices if len(remaining) < len(indices) else ():
        if not _survives(node, b) and (wanted := _folded_type(node, a, b, present)):
            yield (
                f"The DeviceIndex {describe(node)} was folded for {wanted}, which this host "
                "lacks, so A and B would take different branches here"
            )


def _survives(node: Node, b: Scope) -> bool:
    return any(namesake.op == "DeviceIndex" for namesake in _namesakes(node, b))


def _namesakes(node: Node, b: Scope) -> list[Node]:
    return [n for n in b.nodes if n.name == node.name and n.graph.name == node.graph.name]


def _folded_type(node: Node, a: Scope, b: Scope, present: Collection[str]) -> str | None:
    """The absent device that the node asked for, or whose branch B has kept."""
    names = [*node.attrs.get("device_names", ()), "another device"]
    own = {names.index(name) if name in names else len(names) - 1 for name in present}
    kept = {
        int(v) for n in _namesakes(node, b) if (v := stored_value(n)) is not None and v.ndim == 0
    }
    if not kept:
        called = {function.name for function in b.functions}
        for reader, _ in a.readers(node.outputs[0]):
            if (call := Call.of(reader)) and call.kind is CallKind.CASE:
                kept |= {i for i, function in enumerate(call.functions) if function.name in called}
    if kept:
        return None if kept & own else names[min(*kept, len(names) - 1)]
    device = parse_device(node.device)
    return device.type if device and device.type not in present else None

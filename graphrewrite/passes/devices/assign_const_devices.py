from __future__ import annotations

from dataclasses import dataclass

from graphrewrite.analysis.placement import Placement
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.check import first_error
from graphrewrite.ir.types.devices import Device
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.pipeline.base import GraphPass
from graphrewrite.pipeline.context import Context

Uses = list[tuple[Node, int]]


@dataclass(frozen=True, kw_only=True)
class AssignConstDevices(GraphPass):
    """Puts each constant on the devices of the nodes that read it.

    A Const without a device gets its readers' device, with one clone for each further device, so
    that it is not sent across on every run. A reader's device is its assigned one, else its
    requested one, and is copied as the same kind. A reader that is colocated, or has a reference
    or resource input, counts as unplaced unless its anchor has the same device.

    The unplaced original stays while an unplaced reader, a function result or a name needs it.
    A Const that can be fed or is colocated is left alone, and strings stay on the CPU.

    Options:
        max_bytes: Leaves larger constants alone.
    """

    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.max_bytes is not None and self.max_bytes < 0:
            raise UsageError(f"max_bytes cannot be negative, as {self.max_bytes} is.")

    def run(self, graph: Graph, ctx: Context) -> None:
        placement = Placement()
        for const in graph.find("Const"):
            if const.device:
                continue
            value = const.outputs[0]
            readers: dict[Device, Uses] = {}
            for reader, slot in value.uses:
                if (device := placement.device(reader)) is not None:
                    readers.setdefault(device, []).append((reader, slot))
            if not readers:
                continue
            if reason := self._why_not(const):
                ctx.skip(const, reason)
                continue
            if any(d.is_accelerator for d in readers) and value.dtype in HOST_ONLY_DTYPES:
                ctx.skip(const, f"a {value.dtype} constant stays off accelerators")
                readers = {d: uses for d, uses in readers.items() if not d.is_accelerator}
            _distribute(const, readers, ctx)

    def _why_not(self, const: Node) -> str | None:
        if const.can_be_fed:
            return "it can be fed"
        if const.colocated_with or const.colocated_nodes:
            return "it is colocated"
        if (tensor := const.outputs[0].constant) is None:
            return "it has no value"
        if const.control_inputs and (error := first_error(const)):
            return error
        if self.max_bytes is not None and tensor.nbytes > self.max_bytes:
            return "it is larger than max_bytes"
        return None


def _distribute(const: Node, readers: dict[Device, Uses], ctx: Context) -> None:
    is_taken = const.is_pinned or const.outputs[0].use_count > sum(map(len, readers.values()))
    for device in sorted(readers, key=str):
        placed = const
        if is_taken:
            placed = const.graph.copy([const])[const]
            for reader, slot in readers[device]:
                reader.set_input(slot, placed.outputs[0])
            ctx.count("clones")
            ctx.count("bytes added", const.attrs["value"].nbytes)
        were_assigned = [bool(reader.assigned_device) for reader, _ in readers[device]]
        placed.assigned_device = str(device) if any(were_assigned) else ""
        placed.requested_device = "" if all(were_assigned) else str(device)
        is_taken = True

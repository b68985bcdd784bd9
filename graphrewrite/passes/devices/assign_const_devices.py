from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Graph, GraphPass, Node, Tensor, UsageError, Value
from graphrewrite.analysis.placement import Placement
from graphrewrite.ir.query.check import first_error
from graphrewrite.ir.types.devices import Device
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES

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
            for use in value.uses:
                if (device := placement.device(use[0])) is not None:
                    readers.setdefault(device, []).append(use)
            if not readers:
                continue
            tensor = value.constant
            if reason := self._why_not(const, tensor):
                ctx.skip(const, reason)
                continue
            if value.dtype in HOST_ONLY_DTYPES and any(d.is_accelerator for d in readers):
                ctx.skip(const, f"a {value.dtype} constant stays off accelerators")
                readers = {d: uses for d, uses in readers.items() if not d.is_accelerator}
            if tensor and (clones := _distribute(value, readers)):
                ctx.count("clones", clones)
                ctx.count("bytes added", clones * tensor.nbytes)

    def _why_not(self, const: Node, tensor: Tensor | None) -> str | None:
        if const.can_be_fed:
            return "it can be fed"
        if const.colocated_with or const.colocated_nodes:
            return "it is colocated"
        if tensor is None:
            return "it has no value"
        if const.control_inputs and (error := first_error(const)):
            return error
        if self.max_bytes is not None and tensor.nbytes > self.max_bytes:
            return "it is larger than max_bytes"
        return None


def _distribute(value: Value, readers: dict[Device, Uses]) -> int:
    """Gives each device a constant, and returns how many of these are clones."""
    const, devices = value.node, sorted(readers, key=str)
    stays_unplaced = const.is_pinned or value.use_count > sum(map(len, readers.values()))
    with_clones = devices if stays_unplaced else devices[1:]
    for device in with_clones:
        clone = const.graph.copy([const])[const]
        [output] = clone.outputs
        for reader, slot in readers[device]:
            reader.set_input(slot, output)
        _place(clone, device, readers[device])
    if devices and not stays_unplaced:
        _place(const, devices[0], readers[devices[0]])
    return len(with_clones)


def _place(const: Node, device: Device, uses: Uses) -> None:
    assigned = [reader for reader, _ in uses if reader.assigned_device]
    if assigned:
        const.assigned_device = str(device)
    if len(assigned) < len(uses):
        const.requested_device = str(device)

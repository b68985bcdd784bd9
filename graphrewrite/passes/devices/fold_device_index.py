from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, DType, Model, ModelPass, Node, Rules, rule
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.placement import Placement
from graphrewrite.ir.types.devices import parse_device, parse_device_type


@dataclass(frozen=True, kw_only=True)
class FoldDeviceIndex(ModelPass):
    """Turns a DeviceIndex whose device type is known into a constant.

    The constant is the position of that type in `device_names`, or the length of the list if it
    is absent. It keeps the node's name, device and control edges, and lets `fold_branches` pick
    the implementation for that device. Folding to a type other than CPU takes away the model's
    fallback for hosts without such a device, and is reported with a warning.

    A DeviceIndex stays where its own device can be overridden: in a function that is called by
    op name or compiled by XLA, and when it is colocated with a node on another device.

    Options:
        device: The type, such as 'CPU', on which a DeviceIndex that names none will run.
    """

    device: str | None = None

    def __post_init__(self) -> None:
        if self.device is not None:
            parse_device_type(self.device)

    def run(self, model: Model, ctx: Context) -> None:
        graphs = [graph for graph in model.graphs if any(graph.find("DeviceIndex"))]
        if not graphs:
            return
        calls = CallGraph.of(model)
        on_callers_device, compiled = calls.on_callers_device(), calls.compiled_by_xla()

        @rule("DeviceIndex")
        def fold_device_index(node: Node, ctx: Context) -> None:
            ctx.require(
                node.graph not in on_callers_device,
                "its function is called by op name, so the caller's device wins",
            )
            ctx.require(node.graph not in compiled, "XLA compiles it for no particular device")
            self._fold(node, ctx)

        for graph in graphs:
            Rules([fold_device_index]).run(graph, ctx)

    def _fold(self, node: Node, ctx: Context) -> None:
        device = ctx.require(parse_device(node.device), "its device does not parse")
        if any(anchor.device for anchor in node.colocated_with):
            ctx.require(Placement().device(node), "it is colocated with a node on another device")
        given = parse_device_type(self.device) if self.device else None
        device_type = ctx.require(
            device.type or given, "it names no device type; say which with device='CPU'"
        )
        names = [*node.attrs.get("device_names", []), device_type]
        index = node.graph.add_constant(names.index(device_type), dtype=DType.INT32)
        node.graph.replace(node, index)
        if device_type != "CPU":
            ctx.warn(f"A DeviceIndex is folded to {device_type}, so the model has no CPU fallback.")

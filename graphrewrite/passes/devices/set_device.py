from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Call,
    CallKind,
    Context,
    DType,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Node,
    UsageError,
    Value,
    ancestors,
)
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.kernels import missing_kernel
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.interprocedural.rewrite_devices import place_variable_objects
from graphrewrite.ir.query.node_facts import called_functions
from graphrewrite.ir.types.attr_names import MUST_COMPILE
from graphrewrite.ir.types.devices import Device, parse_device
from graphrewrite.ops import ARGUMENT
from graphrewrite.passes.devices._device_option import given_device
from graphrewrite.runtime import kernels


@dataclass(frozen=True, kw_only=True)
class SetDevice(ModelPass):
    """Places the nodes that have no device yet.

    Nodes that must share a device, by colocation or because they use one variable, table or list,
    are placed together or not at all: each needs a kernel there, by the registry of the installed
    TensorFlow, and none may be placed elsewhere. A variable that is placed is also placed in the
    object graph. Nodes that get a resource as an argument follow it when the model runs.

    Calls, conditionals and loops stay unplaced, since every unplaced node in them would inherit
    their device; their bodies are placed instead. Functions are left alone if their caller has a
    device or an executor of its own, or if XLA or a dataset runs them. So are the variables that
    XLA uses. To move placed nodes, run `clear_devices` first.

    Options:
        device: Such as 'GPU:0' or '/job:worker/device:CPU:0'.
    """

    device: str

    guarantee: ClassVar[Guarantee] = "edit"

    def __post_init__(self) -> None:
        if not given_device(self.device):
            raise UsageError(f"'{self.device}' names no device. Remove devices with clear_devices.")

    def run(self, model: Model, ctx: Context) -> None:
        device = given_device(self.device)
        if device.type and not kernels.has_kernels_for(device.type):
            raise UsageError(
                f"The installed TensorFlow has no kernels for {device.type}, so it cannot tell "
                "which nodes would run there."
            )
        inheriting = _functions_placed_by_their_callers(model)
        for graph in model.graphs:
            if graph in inheriting:
                ctx.skip(graph, "it runs on its caller's device")
        variables = set()
        for group in _groups(model):
            # In a function that receives the group's resource, TensorFlow does the placing.
            following = {node.graph for node in group if node.op == ARGUMENT}
            free = [n for n in group if n.graph not in inheriting and n.graph not in following]
            free = [node for node in free if not node.device and not called_functions(node)]
            if free and (reason := _why_not(group, device, inheriting, following)):
                for node in free:
                    ctx.skip(node, reason)
                continue
            for node in free:
                node.requested_device = str(device)
                if node.op == "VarHandleOp":
                    variables.add(node.attrs.get("shared_name") or node.name)
        place_variable_objects(model, variables, str(device))


def _functions_placed_by_their_callers(model: Model) -> set[Graph]:
    calls = CallGraph.of(model)
    placed = [
        function
        for graph in model.graphs
        for node, function in calls.calls_in(graph)
        # The single-threaded executor can deadlock on a function that spans two devices.
        if node.device or Call.of(node) is None or node.attrs.get("executor_type")
    ]
    return calls.reached_from(placed) | calls.compiled_by_xla()


def _why_not(
    group: list[Node], device: Device, inheriting: set[Graph], following: set[Graph]
) -> str | None:
    for node in group:
        if node.op == ARGUMENT:
            continue
        # The saver's functions pin to the CPU what TensorFlow then moves to the variable.
        is_moved = node.graph in following and any(v.dtype is DType.RESOURCE for v in node.inputs)
        if node.device and (not is_moved or _needs_local_resources(node)):
            reason = None if parse_device(node.device) == device else f"is on {node.device}"
        elif _needs_local_resources(node):
            # Placing both would not do: `tf.saved_model.load` ignores a variable's device.
            reason = "XLA compiles, so that it cannot follow"
        elif node.graph in inheriting and node.attrs.get("shared_name"):
            reason = "runs on its caller's device"
        else:
            lack = device.type and not Call.of(node) and missing_kernel(node, device.type)
            if lack and len(group) == 1:
                return lack
            reason = f"cannot run there: {lack}" if lack else None
        if reason:
            return f"it must share a device with '{node.name}', which {reason}"
    return None


def _groups(model: Model) -> Iterator[list[Node]]:
    """The sets of nodes that must share a device, across functions."""
    ties: dict[Node, list[Node]] = {node: [] for graph in model.graphs for node in graph}
    for one, other in _ties(model):
        ties.setdefault(one, []).append(other)
        ties.setdefault(other, []).append(one)
    grouped: set[Node] = set()
    for node in ties:
        if node not in grouped:
            group = ancestors([node], ties.__getitem__)
            grouped.update(group)
            yield list(group)


def _ties(model: Model) -> Iterator[tuple[Node, Node]]:
    owners: dict[Hashable, Node] = {}
    for node in (node for graph in model.graphs for node in graph):
        yield from ((node, anchor) for anchor in node.colocated_with)
        if isinstance(name := node.attrs.get("shared_name"), str) and name:
            # On two devices, one name would mean two resources.
            yield node, owners.setdefault((str(node.attrs.get("container")), name), node)
        call = Call.of(node)
        if call is None or _needs_local_resources(node):
            yield from ((node, value.node) for value in node.inputs if _is_handle(value))
        if call is None:
            continue
        for index, function in enumerate(call.functions):
            pairs = list(zip(call.operands, function.arguments, strict=False))
            if index or call.kind is not CallKind.WHILE:
                pairs += zip(node.outputs, function.results, strict=False)
            for outer, inner in pairs:
                if _is_handle(outer):
                    yield outer.node, inner.node


def _needs_local_resources(node: Node) -> bool:
    """Whether it is a call that XLA compiles, whose code reaches only its device's resources."""
    if (call := plain_call(node)) is None:
        return False
    is_compiled = node.attrs.get(MUST_COMPILE) or call.functions[0].attrs.get(MUST_COMPILE)
    return bool(is_compiled) and any(value.dtype is DType.RESOURCE for value in node.inputs)


def _is_handle(value: Value) -> bool:
    return value.is_ref or value.dtype in (DType.RESOURCE, DType.VARIANT)

"""Replaces an If or Case that has a constant selector with a call of its branch."""

from __future__ import annotations

from collections.abc import Container, Iterable

from graphrewrite import ops
from graphrewrite.analysis.effects import Effects, loose_effects
from graphrewrite.errors import Declined
from graphrewrite.ir.core.calls import Call, CallKind, function_refs, plain_call
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.check import first_error
from graphrewrite.ir.types.attr_names import (
    COLOCATION,
    GRADIENT_OP_TYPE,
    KEPT_BY_GRAPPLER,
    OUTPUT_SHAPES,
    READ_ONLY_INPUTS,
)
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.call_ordering import Fencer
from graphrewrite.transforms.inline_call import HOST, in_control_flow

_NOT_FOR_CALLS = (COLOCATION, ops.LOWERED, KEPT_BY_GRAPPLER, "_xla_propagate_compile_time_consts")
# The types of scalar that If's kernel can test.
_TESTABLE = frozenset(
    {DType.BOOL, DType.STRING, DType.FLOAT32, DType.FLOAT64}
    | {DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64}
)


def fold_conditionals(
    nodes: Iterable[Node], overriding_devices: Container[Graph], effects: Effects, ctx: Context
) -> None:
    """`overriding_devices` are the functions that may work only while their devices are ignored."""
    fencer = Fencer(effects)
    for call in filter(None, map(Call.of, nodes)):
        if selector := call.selector.constant:
            with ctx.attempt(call.node):
                _fold(call, selector, overriding_devices, effects, fencer, ctx)


def _fold(
    call: Call,
    selector: Tensor,
    overriding_devices: Container[Graph],
    effects: Effects,
    fencer: Fencer,
    ctx: Context,
) -> None:
    node = call.node
    index = ctx.require(_chosen_branch(call, selector), "TensorFlow rejects its selector")
    branch = call.functions[index]
    if error := first_error(node):
        raise Declined(error)
    ctx.require(GRADIENT_OP_TYPE not in node.attrs, "it has a custom gradient")
    if loose_effects(branch, effects):
        raise Declined("its branch has an effect that nothing waits for, which a call drops")
    if branch in overriding_devices and not node.attrs.get(ops.LOWERED):
        raise Declined("it overrides the device of an XLA call that takes a variable")
    is_stateless = node.op.startswith("Stateless") and not branch.is_stateful
    attrs = {"f": function_refs(call)[index], "Tout": node.attrs["Tout"], **_carried_attrs(node)}
    op = "PartitionedCall" if is_stateless else "StatefulPartitionedCall"
    is_lowered = node.attrs.get(ops.LOWERED)
    folded = node.graph.add(op, call.operands, attrs=attrs)
    node.graph.replace(node, folded)
    if not is_lowered:
        _clear_ignored_devices(Call(folded, CallKind.PARTITIONED))
        fencer.fence(folded)


def _clear_ignored_devices(folded: Call) -> None:
    """A conditional that is not lowered runs on one device, but a call obeys its function's."""
    own, pending = parse_device(folded.node.device), [(folded, 0)]

    def is_ignored(node: Node) -> bool:
        device = parse_device(node.device)
        return bool(device and device != own and device.completed_by(HOST) != HOST)

    for call, position in pending:
        function = call.functions[position]
        if any(map(is_ignored, (*function, *in_control_flow(list(function))))):
            call.retarget(position, function := function.model.functions.copy(function))
            for node in function:
                node.device = "" if is_ignored(node) else node.device
                if (inner := Call.of(node)) and not plain_call(node):
                    pending += [(inner, each) for each in range(len(inner.functions))]


def _chosen_branch(call: Call, selector: Tensor) -> int | None:
    if call.kind is CallKind.CASE:
        if selector.shape or selector.dtype is not DType.INT32:
            return None
        index, count = int(selector.numpy()), len(call.functions)
        return index if 0 <= index < count else count - 1
    if selector.shape:
        return 0 if selector.size else 1
    return (0 if selector.numpy().item() else 1) if selector.dtype in _TESTABLE else None


def _carried_attrs(node: Node) -> dict[str, object]:
    stored = node.attrs.stored()
    attrs = {k: v for k, v in stored.items() if k.startswith("_") and k not in _NOT_FOR_CALLS}
    attrs = {name: value for name, value in attrs.items() if value is not None}
    if isinstance(read_only := attrs.get(READ_ONLY_INPUTS), list):  # These counted the selector.
        attrs[READ_ONLY_INPUTS] = [index - 1 for index in read_only if index]
    if stored.get("output_shapes"):
        attrs.setdefault(OUTPUT_SHAPES, stored["output_shapes"])
    return attrs

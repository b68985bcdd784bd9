"""Which nodes can move into a function that XLA compiles, and still do what they did."""

from __future__ import annotations

from collections.abc import Collection

from graphrewrite import Call, DType, Function, Node, Value, ancestors, ops
from graphrewrite.analysis.aliases import aliases_of
from graphrewrite.ir.types.attr_names import CLUSTER_ATTRS, MUST_COMPILE
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.passes.xla._differences import difference
from graphrewrite.runtime.xla_kernels import xla_kernels_for
from graphrewrite.transforms.regions import can_move

# XLA needs every shape while it compiles.
_SHAPED_BY_DATA = frozenset(
    {"Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff", "Bincount", "DenseBincount"}
    | {"SegmentSum", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "SparseToDense"}
    | {"EmptyTensorList", "TensorListPushBack", "TensorListPopBack"}
)
_INDEX_ARITHMETIC = ops.ADDS | {"Const", "Identity", "Sub", "Mul", "Pack", ops.ARGUMENT}


class Compilable:
    """Judges nodes, and remembers its verdict on each function."""

    def __init__(self, except_ops: Collection[str] = ()) -> None:
        self._except_ops = except_ops
        self._obstacles: dict[Function, str | None] = {}

    def obstacle(self, node: Node, *, is_output: bool) -> str | None:
        """Why a node has to stay outside, if it does."""
        if not can_move(node, is_output=is_output):
            return "it is named outside the graph, or colocated"
        if any(_is_on_second_device(x) for x in node.inputs if x.dtype is DType.RESOURCE):
            return "it takes a variable from another device, which XLA cannot reach"
        return self._obstacle(node, may_read=False)

    def _obstacle(self, node: Node, *, may_read: bool) -> str | None:
        if node.op in self._except_ops:
            return f"except_ops has {node.op}"
        if (reason := difference(node)) and not _is_indexed_by_step(node):
            return reason
        if any(node.attrs.get(mark) for mark in (MUST_COMPILE, *CLUSTER_ATTRS)):
            return "it is marked for a compiler already"
        if any(value.dtype in (DType.STRING, None) for value in (*node.inputs, *node.outputs)):
            return f"XLA takes no strings, nor the unknown types of a {node.op}"
        if node.op in ops.IFS and node.inputs[0].dtype is not DType.BOOL:
            return "XLA takes only a boolean as the condition of an If"
        if node.op in ops.CASES and any(x.dtype is DType.RESOURCE for x in node.inputs):
            return "XLA can abort on a Case that takes a variable"
        if call := Call.of(node):
            if node.op in ops.WHILES and _has_stride(*call.functions):
                return "XLA can miscount a loop whose counter grows by more than 1"
            return next(filter(None, map(self._in_function, call.functions)), None)
        reads = may_read and node.op in ("ReadVariableOp", "Identity")
        if not (node.is_pure or reads or node.op == "NoOp"):
            return f"{node.op} has effects"
        if node.op in _SHAPED_BY_DATA:
            return f"the shape of a {node.op} depends on its data"
        return None if _has_kernel(node) else f"XLA has no kernel for this {node.op}"

    def _in_function(self, function: Function) -> str | None:
        if function not in self._obstacles:
            self._obstacles[function] = "it is recursive"
            if function.attrs.get(MUST_COMPILE):
                self._obstacles[function] = "it is marked for a compiler already"
            else:
                found = (self._obstacle(node, may_read=True) for node in function)
                self._obstacles[function] = next(filter(None, found), None) or _spans_devices(
                    function
                )
        return self._obstacles[function]


def _is_indexed_by_step(node: Node) -> bool:
    """Whether a loop's body indexes with its own counter, as an RNN does, and not with data."""
    body = node.graph
    if node.op not in ("GatherV2", "Slice") or not isinstance(body, Function):
        return False
    if not all(caller.op in ops.WHILES for caller in body.callers):
        return False
    index = ancestors([node.inputs[1].node], lambda n: (value.node for value in n.inputs))
    return all(n.op in _INDEX_ARITHMETIC for n in index) and any(
        argument.node in index and _increments(result.source.node, argument)
        for argument, result in zip(body.arguments, body.results, strict=False)
    )


def _has_stride(condition: Function, body: Function) -> bool:
    """Whether the condition reads an integer to which the body adds anything but 1 or -1."""
    variables = zip(condition.arguments, body.arguments, body.results, strict=False)
    for tested, counter, result in variables:
        update = result.source.node
        is_integer = counter.dtype is not None and counter.dtype.is_integer
        if tested.use_count and is_integer and update.op in ops.ADDS | {"Sub"}:
            others = [x for x in update.inputs if x.source is not counter]
            if len(others) == 1 and others[0].literal not in (1, -1):
                return True
    return False


def _increments(node: Node, counter: Value) -> bool:
    is_sum = node.op in ops.ADDS
    return is_sum and node.inputs[0].source is counter and bool(node.inputs[1].constant)


def _is_on_second_device(handle: Value) -> bool:
    sources = (value.node for value in aliases_of(handle, "backward").values)
    devices = (parse_device(n.device) for node in sources for n in (node, *node.colocated_with))
    return any(device and device.index for device in devices)


def _spans_devices(function: Function) -> str | None:
    devices = {parse_device(node.device) for node in function if node.device}
    is_one_cpu = all(d and not (d.is_accelerator or d.index) for d in devices)
    return None if is_one_cpu else "it places nodes on other devices, and a cluster has only one"


def _has_kernel(node: Node) -> bool:
    def dtypes(name: str) -> list[DType]:
        attr = node.attrs.get(name)
        return [x for x in (attr if isinstance(attr, list) else [attr]) if isinstance(x, DType)]

    kernels = xla_kernels_for(node.op) if node.op not in ops.V1_CONTROL_FLOW else []
    return any(k.accepts({name: dtypes(name) for name in k.dtypes}) for k in kernels)

"""Infers the shape of an input backwards, from the ops and weights that it meets.

The shared analysis of axes cannot do this, since it needs the ranks, and those are the unknowns.
"""

import contextlib

from graphrewrite import ops
from graphrewrite.execution.staging.interface import RankedDims, narrowed
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

_MAX_DEPTH = 32
# Input 0 has the shape of the result, and any other is a parameter.
_SAME_SHAPE = frozenset({"Softmax", "ClipByValue", "ReverseV2"})
_BROADCASTING = (ops.ELEMENTWISE | ops.BIAS_ADDS) - _SAME_SHAPE
_IMAGE_OPS = ops.FUSED_BATCH_NORMS | ops.RESIZES | {"MaxPool", "AvgPool"}


class ShapeDemands:
    """The shapes that the readers of values in a scope would accept."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._known: dict[Value, RankedDims | None] = {}

    def of(self, value: Value) -> RankedDims | None:
        """Where the rank is known, only direct readers count; trials find the other sizes."""
        self._known.clear()
        return self._demand(value, _MAX_DEPTH if value.shape.rank is None else 0)

    def _demand(self, value: Value, depth: int) -> RankedDims | None:
        if value not in self._known:
            self._known[value] = shape = None  # A loop may lead back here.
            for node, index in self._scope.readers(value):
                # These are only hints, so a malformed node is left for TensorFlow to reject.
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    shape = narrowed(shape, self._by_weights(node, index))
                    if depth and (result := self._demand_on_result(node, depth - 1)) is not None:
                        shape = narrowed(shape, self._by_result(node, index, result))
                    if depth and index == 0 and node.op in _IMAGE_OPS:
                        shape = narrowed(shape, (None,) * 4)
            self._known[value] = shape
        return self._known[value]

    def _demand_on_result(self, node: Node, depth: int) -> RankedDims | None:
        is_followed = node.op in ("ExpandDims", "Squeeze", "Transpose", "ConcatV2", "Pad")
        is_followed |= node.op in _SAME_SHAPE | _BROADCASTING | ops.REDUCTIONS | _IMAGE_OPS
        return self._demand(node.outputs[0], depth) if is_followed else None

    def _by_weights(self, node: Node, index: int) -> RankedDims | None:
        """The shape that an op's other operands fix."""
        dims = self._scope.static_dims
        match node.op, index:
            case "MatMul", 0 if not node.attrs["transpose_a"]:
                return None, dims(node.inputs[1])[int(node.attrs["transpose_b"])]
            case "Conv2D" | "Conv3D" | "DepthwiseConv2dNative", 0:
                *window, channels, _ = dims(node.inputs[1])
                extents = (None,) * len(window)
                is_first = node.is_channels_first
                return (None, channels, *extents) if is_first else (None, *extents, channels)
            case "Reshape", 0 if (shape := self._scope.constant(node.inputs[1])) is not None:
                return tuple(size if size >= 0 else None for size in shape.tolist())
        return None

    def _by_result(self, node: Node, index: int, result: RankedDims) -> RankedDims | None:
        """The shape of an operand for which the op's result has the shape `result`."""
        dims = list(result)
        match node.op, index:
            case op, 0 if op in _SAME_SHAPE or (op in _BROADCASTING and len(node.inputs) == 1):
                return result
            case op, _ if op in _BROADCASTING and len(node.inputs) == 2:
                return self._broadcast(result, node.inputs[1 - index])
            case "ExpandDims", 0:
                del dims[self._integers(node.inputs[1])[0]]
            case "Squeeze", 0 if node.attrs["squeeze_dims"]:
                return _with_axes(result, node.attrs["squeeze_dims"], 1)
            case "Transpose", 0:
                order = self._integers(node.inputs[1])
                dims = [result[order.index(axis)] for axis in range(len(order))]
            case "ConcatV2", _ if index < len(node.inputs) - 1:
                dims[self._integers(node.inputs[-1])[0]] = None
            case "Pad", 0:
                pads = self._integers(node.inputs[1])
                dims = [None if any(pads[2 * i : 2 * i + 2]) else d for i, d in enumerate(dims)]
            case op, 0 if op in ops.REDUCTIONS and not node.attrs["keep_dims"]:
                return _with_axes(result, self._integers(node.inputs[1]), None)
            case op, 0 if op in _IMAGE_OPS and len(result) == 4:
                channels = 1 if node.is_channels_first else 3
                dims = [size if axis == channels else None for axis, size in enumerate(dims)]
            case _:
                return None
        return tuple(dims)

    def _broadcast(self, result: RankedDims, other: Value) -> RankedDims | None:
        """Beside a weight, an operand has the result's shape. Beside data, it may be a scalar."""
        sources = {origin.node.op for origin in self._scope.origins(other)}
        if not sources <= {"Const", "ReadVariableOp", *ops.REF_VARIABLES}:
            return None
        sizes = [None if size == 1 else size for size in self._scope.static_dims(other)]
        return narrowed(result, (*[None] * (len(result) - len(sizes)), *sizes))

    def _integers(self, value: Value) -> list[int]:
        constant = self._scope.constant(value)
        if constant is None:
            raise LookupError(value.name)
        return list(map(int, constant.flat))


def _with_axes(shape: RankedDims, axes: list[int], size: int | None) -> RankedDims:
    """`shape` before these axes were removed from it."""
    dims = list(shape)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        dims.insert(axis, size)
    return tuple(dims)

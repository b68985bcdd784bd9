"""Finds the constants at which a model treats a longer input differently from a shorter one."""

import contextlib
from collections.abc import Iterator

from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import COMPARISONS

# On integers, these bound a length, a position or a loop's counter, or pad up to a length.
_BOUNDS = COMPARISONS | {"Minimum", "Maximum", "ClipByValue", "Sub", "FloorMod", "Range"}
_SIZE_OPERANDS = {
    "TopKV2": slice(1, 2),
    "RaggedTensorToTensor": slice(1),
    "MatrixBandPart": slice(1, 3),
}
_MAX_RANK = 8
_MAX_LENGTH = 2**20  # A larger constant stands for "no limit", or is no length.


def cut_lengths(scope: Scope) -> set[int]:
    """The lengths that a slice of an open axis, a clamp or a comparison of integers names."""
    lengths: set[int] = set()
    for node in scope.nodes:
        # These are only hints, so a malformed node is left for TensorFlow to reject.
        with contextlib.suppress(LookupError, TypeError, ValueError):
            lengths.update(abs(each) for each in _named_by(node, scope) if each)
    return {length for length in lengths if 1 < length < _MAX_LENGTH}


def _named_by(node: Node, scope: Scope) -> Iterator[int | None]:
    if node.op in ("Slice", "StridedSlice"):
        for operand in node.inputs[1:3]:
            bounds = _integers(operand, scope)
            for position, bound in enumerate(bounds):
                if bound and _slices_open_axis(node, position, len(bounds), scope):
                    yield bound
    elif node.op in _BOUNDS or node.op in _SIZE_OPERANDS:
        for operand in node.inputs[_SIZE_OPERANDS.get(node.op, slice(None))]:
            yield from _integers(operand, scope)


def _integers(value: Value, scope: Scope) -> list[int | None]:
    """The elements of a scalar or a short vector, with None for those that are computed."""
    if value.dtype not in (DType.INT32, DType.INT64):
        return []
    match scope.origins(value):
        case [origin] if origin.node.op == "Pack":
            constants = map(scope.constant, origin.node.inputs)
            return [None if each is None or each.ndim else int(each) for each in constants]
    constant = scope.constant(value)
    return [] if constant is None or constant.size > _MAX_RANK else constant.ravel().tolist()


def _slices_open_axis(node: Node, position: int, count: int, scope: Scope) -> bool:
    """Whether the size of the axis may depend on the input. That of split channels does not."""
    if node.attrs.get("new_axis_mask"):
        return True
    follows_ellipsis = 0 < node.attrs.get("ellipsis_mask", 0) < 1 << position
    try:
        return scope.static_dims(node.inputs[0])[position - count * follows_ellipsis] is None
    except LookupError:
        return True

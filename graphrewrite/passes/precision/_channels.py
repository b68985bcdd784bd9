"""Finds the axis along which a weight gets its int8 scales, from the ops that read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from graphrewrite import Call, EditError, Node, Value, ops

_MIN_ELEMENTS_PER_SCALE = 8
_KEEP_THE_SHAPE = ops.PASS_THROUGH | ops.V1_ROUTERS | {"Cast"}


class ChannelAxis(NamedTuple):
    """The slices of a weight along one axis."""

    axis: int
    are_summed: bool = False  # Whether each output is a weighted sum over one of them.


def channels_of(weight: Node) -> ChannelAxis:
    """The output channels if they are large enough, or else other slices that are."""
    shape = weight.attrs["value"].shape
    rank, size = len(shape), math.prod(shape)
    by_readers = (output_channels(node, slot) for node, slot in uses_of(weight.outputs[0]))
    wanted = next(filter(None, by_readers), ChannelAxis(-1, are_summed=True))
    choices = [wanted._replace(axis=wanted.axis % rank), *map(ChannelAxis, reversed(range(rank)))]
    for choice in choices if max(shape) < size else ():
        if 1 < shape[choice.axis] <= size // _MIN_ELEMENTS_PER_SCALE:
            return choice
    raise EditError("it is a vector, or too small for int8 with a scale for each channel")


def uses_of(weight: Value) -> Iterator[tuple[Node, int]]:
    """The inputs that get a weight, also inside functions and loops."""
    pending, seen = [weight], {weight}
    for value in pending:
        for node, slot in value.uses:
            yield node, slot
            following: list[Value] = []
            if node.op in _KEEP_THE_SHAPE:
                following += node.outputs
            elif (call := Call.of(node)) and slot >= call.first_operand:
                index = slot - call.first_operand
                following += [a for f in call.functions for a in f.arguments[index : index + 1]]
            pending += [new for new in dict.fromkeys(following) if new not in seen]
            seen.update(following)


def output_channels(node: Node, slot: int) -> ChannelAxis | None:
    if node.op in ops.MATMULS:
        flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        is_transposed = bool(node.attrs.get(flags[slot == 1]))
        return ChannelAxis(-1 if is_transposed != (slot == 1) else -2, are_summed=True)
    if node.op in ops.CONVOLUTIONS and slot == 1:
        is_second_last = node.op in {*ops.TRANSPOSED_CONVOLUTIONS, "DepthwiseConv2dNative"}
        return ChannelAxis(-2 if is_second_last else -1, are_summed=True)
    is_lookup = node.op in ("Gather", "GatherV2") or node.op.startswith("SparseSegment")
    return ChannelAxis(0) if is_lookup and slot == 0 else None

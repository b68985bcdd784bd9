"""Finds the axis along which a weight gets its int8 scales, from the ops that read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from graphrewrite import Declined, Node, Value, ops
from graphrewrite.analysis.aliases import aliases_of
from graphrewrite.transforms.weight_readers import output_channel_axis

_MIN_ELEMENTS_PER_SCALE = 8


class ChannelAxis(NamedTuple):
    """The slices of a weight along one axis."""

    axis: int
    are_summed: bool = False  # Whether each output is a weighted sum over one of them.


def channels_of(weight: Node) -> ChannelAxis:
    """The output channels if they are large enough, or else other slices that are."""
    shape = weight.attrs["value"].shape
    rank, size = len(shape), math.prod(shape)
    by_readers = (_channels_for(node, slot) for node, slot in uses_of(weight.outputs[0]))
    wanted = next(filter(None, by_readers), ChannelAxis(-1, are_summed=True))
    choices = [wanted._replace(axis=wanted.axis % rank), *map(ChannelAxis, reversed(range(rank)))]
    for choice in choices if max(shape) < size else ():
        if 1 < shape[choice.axis] <= size // _MIN_ELEMENTS_PER_SCALE:
            return choice
    raise Declined("it is a vector, or too small for int8 with a scale for each channel")


def uses_of(weight: Value) -> Iterator[tuple[Node, int]]:
    """The inputs that get a weight or a Cast of it, also inside functions and loops."""
    starts = [weight]
    for start in starts:
        for node, slot in (use for v in aliases_of(start, "forward").values for use in v.uses):
            yield node, slot
            if node.op == "Cast" and node.outputs[0] not in starts:
                starts += node.outputs


def _channels_for(node: Node, slot: int) -> ChannelAxis | None:
    if axis := output_channel_axis(node, slot):
        return ChannelAxis(axis, are_summed=True)
    is_lookup = node.op in ops.GATHERS or node.op.startswith("SparseSegment")
    return ChannelAxis(0) if is_lookup and slot == 0 else None

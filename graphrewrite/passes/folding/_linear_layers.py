"""Convolutions and matrix products, seen as weights with one slice for each output channel."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphrewrite import Builder, Context, Declined, Node, Tensor, Value
from graphrewrite.ir.types.tensors import Array
from graphrewrite.ops import CONVOLUTION_RANKS
from graphrewrite.passes.folding._channel_steps import Channels
from graphrewrite.transforms.weight_readers import output_channel_axis

# The rank of each op's weights, which is also the least rank of its result.
_RANKS = {"MatMul": 2, "BatchMatMulV2": 2, **CONVOLUTION_RANKS}
LINEAR_OPS = frozenset(_RANKS)
REARRANGEMENTS = frozenset({"Squeeze", "BatchToSpaceND", "ConcatV2", "Reshape"})
"""What 1-D, dilated and grouped convolutions end with, and dense layers on more than two axes."""
WEIGHTS = 1  # The position among the inputs.

ScaledWeights: TypeAlias = dict[tuple[Node, tuple[int, ...], bytes], Tensor]
"""Results by Const and scale, since each signature of a model has its own copy of a layer."""


@dataclass(frozen=True)
class Layer:
    """Linear ops whose channels, side by side, make up the output of `last`."""

    ops: tuple[Node, ...]
    last: Node
    channels: Channels

    @staticmethod
    def of(node: Node) -> Layer:
        """The layer of one of `LINEAR_OPS`. Declines weights that are not constant."""
        weights, rank = _weights(node), _RANKS[node.op]
        if len(weights.shape) != rank or not weights.size:
            raise Declined("the weights before it have an unusual shape")
        count = int(np.prod(_channel_shape(node)))
        return Layer((node,), node, Channels(rank, not node.is_channels_first, count))

    def followed_by(self, node: Node, ctx: Context) -> Layer | None:
        """This layer with a node that moves elements about, if each stays in its channel."""
        channels, rank = self.channels, self.channels.rank
        if node.inputs[0].node is not self.last or not channels.are_last:
            return None
        if node.op == "Reshape":  # Its last size tells as much as `ctx.axes`, at less cost.
            dims = ctx.shape(node.outputs[0]).dims or () if self.last.op == "MatMul" else ()
            if len(dims) > 1 and dims[-1] == channels.count:
                return Layer(self.ops, node, dataclasses.replace(channels, rank=len(dims)))
        if node.op == "Reshape" or rank < 4:
            return None
        if node.op == "BatchToSpaceND":
            block = node.inputs[1].constant
            return Layer(self.ops, node, channels) if block and block.size <= rank - 2 else None
        axes = ctx.axes(node)
        if axes and (last := axes.forward(0, -1)) and last == len(axes.outputs[0]) - 1:
            return Layer(self.ops, node, dataclasses.replace(channels, rank=last + 1))
        return None

    @staticmethod
    def joined(concat: Node, parts: list[Layer]) -> Layer | None:
        """The layers that a ConcatV2 reads as one, if it joins their channels."""
        first, axis = parts[0].channels, concat.inputs[-1].literal
        layouts = {(part.channels.rank, part.channels.are_last) for part in parts}
        if not isinstance(axis, int) or len(layouts) > 1 or first.rank < 4:
            return None
        if axis % first.rank != (first.rank - 1 if first.are_last else 1):
            return None
        count = sum(part.channels.count for part in parts)
        ops = tuple(op for part in parts for op in part.ops)
        return Layer(ops, concat, dataclasses.replace(first, count=count))

    def with_scaled_weights(self, scale: Array, made: ScaledWeights) -> dict[Node, Value]:
        """Adds, for each op, one whose weights multiply the channels by `scale`."""
        scale = np.broadcast_to(scale, self.channels.count)
        shapes = [_channel_shape(op) for op in self.ops]
        parts = np.split(scale, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        scaled = {}
        for op, part, shape in zip(self.ops, parts, shapes, strict=True):
            b, inputs = Builder(op), list(op.inputs)
            key = (inputs[WEIGHTS].source.node, shape, part.tobytes())
            weights = made.get(key) or scaled_weights(_weights(op).numpy(), part.reshape(shape))
            inputs[WEIGHTS] = b.constant(weights, name="weights")
            made[key] = inputs[WEIGHTS].node.attrs["value"]
            scaled[op] = getattr(b, op.op)(*inputs, **op.attrs)
        return scaled


def _weights(node: Node) -> Tensor:
    tensor = node.inputs[WEIGHTS].constant
    if tensor is None:
        raise Declined("the weights before it are not constant")
    return tensor


def _channel_shape(node: Node) -> tuple[int, ...]:
    """The shape in which one value for each channel lines up with the weights."""
    shape = _weights(node).shape
    if node.op == "DepthwiseConv2dNative":
        return shape[-2:]
    return (shape[-2], 1) if output_channel_axis(node, WEIGHTS) == -2 else shape[-1:]


def scaled_weights(weights: Array, scale: Array) -> Array:
    scale = scale.astype(weights.dtype)
    scaled = weights * scale
    if not np.isfinite(scaled).all():
        raise Declined("the folded weights would not be finite")
    # A weight that became zero would turn an infinite input into NaN.
    tiny = np.finfo(weights.dtype).tiny
    if (lost := np.abs(scaled) < tiny).any():
        lost &= (np.abs(weights) >= tiny) & (np.abs(scale) >= tiny)
        scaled[lost] = np.copysign(tiny, scaled[lost])
    return scaled

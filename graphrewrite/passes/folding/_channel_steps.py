"""Reads nodes as a scale and a shift of each channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphrewrite import Declined, Node, Value
from graphrewrite.ir.types.tensors import Array
from graphrewrite.ops import ADDS, BATCH_NORMS, BIAS_ADDS, FUSED_BATCH_NORMS

SCALES = BATCH_NORMS | {"Mul", "RealDiv", "Div"}
STEPS = SCALES | BIAS_ADDS | ADDS | {"Sub", "Identity"}


@dataclass(frozen=True)
class Channels:
    """Where a tensor has its channels, and how many."""

    rank: int  # The least that it can be.
    are_last: bool  # Otherwise they come right after the batch.
    count: int


@dataclass(frozen=True)
class AffineOp:
    """`node` computes `x * scale + shift`. A scalar among these has no dimensions."""

    node: Node
    scale: Array | None = None
    shift: Array | None = None


def read_step(node: Node, x: Value, channels: Channels) -> AffineOp:
    """What `node`, one of `STEPS`, does to `x`. Declines what varies within a channel."""
    if node.op == "Identity":
        return AffineOp(node)
    if node.op in BATCH_NORMS | BIAS_ADDS:
        return _read_layer(node, x, channels)
    left, right = node.inputs
    other = _per_channel(right if left is x else left, channels)
    if node.op == "Mul":
        return AffineOp(node, scale=other)
    if node.op in ADDS:
        return AffineOp(node, shift=other)
    if left is not x:
        raise Declined("it subtracts from a constant, or divides one")
    return AffineOp(node, shift=-other) if node.op == "Sub" else AffineOp(node, scale=1 / other)


def compose(steps: list[AffineOp]) -> tuple[Array | None, Array | None]:
    """The scale and the shift of steps that follow each other."""
    scale = shift = None
    for step in steps:
        if step.scale is not None:
            scale = step.scale if scale is None else scale * step.scale
            shift = None if shift is None else shift * step.scale
        if step.shift is not None:
            shift = step.shift if shift is None else shift + step.shift
    return scale, shift


def _read_layer(node: Node, x: Value, channels: Channels) -> AffineOp:
    attrs = node.attrs
    if node.op in FUSED_BATCH_NORMS and attrs["is_training"]:
        raise Declined("it is in training mode, and takes its statistics from the batch")
    is_last = not node.is_channels_first
    is_matrix = channels.rank == 2 and x.node.op == "MatMul"
    if node.inputs[0] is not x or (is_last != channels.are_last and not is_matrix):
        raise Declined("it works along another axis than the channels")
    vectors = [_constant(value) for value in node.inputs[1:]]
    if any(vector.shape != (channels.count,) for vector in vectors):
        raise Declined("its parameters are not one for each channel")
    if node.op in BIAS_ADDS:
        return AffineOp(node, shift=vectors[0])
    if node.op in FUSED_BATCH_NORMS:
        gamma, beta, mean, variance = vectors
        scale = gamma / np.sqrt(variance + attrs["epsilon"])
    else:
        mean, variance, beta, gamma = vectors
        factor = gamma if attrs["scale_after_normalization"] else 1
        scale = factor / np.sqrt(variance + attrs["variance_epsilon"])
    return AffineOp(node, scale, beta - mean * scale)


def _per_channel(value: Value, channels: Channels) -> Array:
    tensor = value.constant
    if tensor is not None:
        shape = (1,) * (channels.rank - len(tensor.shape)) + tensor.shape
        along = shape[-1 if channels.are_last else 1]
        if len(shape) > channels.rank or tensor.size != along or along not in (1, channels.count):
            raise Declined("its constant is not one value for each channel")
    array = _constant(value)
    return array.reshape(() if array.size == 1 else -1)


def _constant(value: Value) -> Array:
    if (tensor := value.constant) is None:
        raise Declined("its parameters are not constant")
    return tensor.numpy().astype(np.float64)

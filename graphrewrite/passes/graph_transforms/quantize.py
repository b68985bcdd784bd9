"""The Graph Transform Tool's two ways to shrink weights. They give its values, or skip a tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Declined,
    DType,
    EditError,
    Graph,
    GraphPass,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Tensor,
    UsageError,
)
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.ir.types.attr_names import CLUSTER_ATTRS
from graphrewrite.ir.types.tensors import Array, stored_bytes
from graphrewrite.transforms.rounding_error import RoundingError
from graphrewrite.transforms.weight_readers import needs_of

_MIN_ROUNDED_SIZE = 16
_MAX_GROWTH_BYTES = 2**16
_STEPS = 256
_SLACK = 2  # One range for a whole tensor is known to be coarse.
_TINY = np.finfo(np.float32).tiny


@dataclass(frozen=True, kw_only=True)
class RoundWeights(GraphPass):
    """Rounds float32 constants to a few values, so that the file compresses well in an archive.

    The range of each constant with 16 elements or more is cut into equal steps, and an element
    moves to the middle of its step. The file itself keeps its size; `compress_weights` shrinks it.
    A constant whose readers would notice the error, such as a mask, stays as it is.

    Options:
        num_steps: How many steps.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    num_steps: int = 256

    def __post_init__(self) -> None:
        if self.num_steps < 1:
            raise UsageError("num_steps must be at least 1.")

    def run(self, graph: Graph, ctx: Context) -> None:
        for node, weights in _weights(graph, _MIN_ROUNDED_SIZE, ctx):
            low, high = _widened(weights.min(), max(weights.max(), _TINY))
            width = (high - low) / np.float32(self.num_steps)
            with np.errstate(all="ignore"):
                rounded = low + width * (np.floor((weights - low) / width) + np.float32(0.5))
            with ctx.attempt(node):
                error = _accepted_error(node, weights, rounded, self.num_steps)
                node.attrs["value"] = rounded
                ctx.record_error(node.name, error)


@dataclass(frozen=True, kw_only=True)
class QuantizeWeights(ModelPass):
    """Stores large float32 constants in eight bits, each behind a Dequantize.

    A tensor has one range, which includes zero. `compress_weights` has one for each channel, and so
    loses less; prefer it unless a consumer of the graph expects Dequantize. A constant whose
    readers would notice the error, such as a mask, stays as it is.

    Options:
        minimum_size: Constants with fewer elements stay as they are.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    minimum_size: int = 1024

    def run(self, model: Model, ctx: Context) -> None:
        compiled = CallGraph.of(model).compiled_by_xla()
        for graph in model.graphs:
            self._quantize(graph, ctx, is_compiled=graph in compiled)

    def _quantize(self, graph: Graph, ctx: Context, *, is_compiled: bool) -> None:
        for node, weights in _weights(graph, max(self.minimum_size, 2), ctx):
            if is_compiled or any(name in node.attrs for name in CLUSTER_ATTRS):
                ctx.skip(node, "XLA compiles it, and lacks this mode of Dequantize")
                continue
            low, high = _widened(
                min(weights.min(), np.float32(0)), max(weights.max(), np.float32(0))
            )
            with np.errstate(all="ignore"):
                scale = 255 / np.float64(high - low)
                offset = _round(np.float64(low) * scale)
                levels = np.clip(_round(weights.astype(np.float64) * scale) - offset, 0, 255)
                restored = (levels + offset) / scale
            with ctx.attempt(node):
                error = _accepted_error(node, weights, restored, _STEPS)
                b, quantized = Builder(node), Tensor(levels.astype(np.uint8), DType.QUINT8)
                parts = {"const": quantized, "min": low, "max": high}
                stem = node.name.rpartition("/")[2]
                inputs = [b.constant(v, name=f"{stem}_quantized_{k}") for k, v in parts.items()]
                node.become("Dequantize", inputs, attrs={"mode": "MIN_FIRST"})
                ctx.record_error(node.name, error)


def _weights(graph: Graph, minimum_size: int, ctx: Context) -> Iterator[tuple[Node, Array]]:
    for node in graph.find("Const"):
        tensor = node.outputs[0].constant
        if tensor is None or tensor.dtype is not DType.FLOAT32 or tensor.size < minimum_size:
            continue
        if tensor.size - stored_bytes(tensor) > _MAX_GROWTH_BYTES:
            ctx.skip(node, "it is stored as one repeated element, and would grow")
            continue
        try:
            yield node, tensor.numpy()
        except EditError as refusal:
            ctx.skip(node, str(refusal))


def _widened(low: np.float32, high: np.float32) -> tuple[np.float32, np.float32]:
    """A range that is not empty."""
    if low == high:
        high = low + np.float32(1) if abs(low) < 1e-6 else low * np.float32(2)
    return low, high


def _round(values: Array | np.float64) -> Array:
    """Halves go away from zero, as in TensorFlow's quantized kernels."""
    return np.trunc(values + np.copysign(0.5, values))


def _accepted_error(node: Node, exact: Array, rounded: Array, steps: int) -> float:
    """The error to report. Refuses one that is far above what that many steps should cost."""
    if not np.isfinite(rounded).all():
        raise Declined("its range is not finite")
    error = RoundingError(needs_of(node.outputs[0]), slack=_SLACK * max(1, _STEPS / steps))
    error.add(exact, rounded)
    if objection := error.objection():
        raise Declined(objection)
    return error.largest

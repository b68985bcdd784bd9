"""The pass that rewrites layer and RMS normalization."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Match,
    Node,
    Rules,
    Value,
    ops,
    parse_device_type,
    rule,
)
from graphrewrite.formulas import Expr, mean, rsqrt
from graphrewrite.passes.fusion._formulas import ALREADY_FASTEST, followers, is_spelled

_MAX_DISTANCE = 16
_BETWEEN_REDUCTION_AND_ROOT = ops.ADDS | ops.PASS_THROUGH | ops.RESHAPES
_BETWEEN_REDUCTION_AND_ROOT |= {"Div", "Maximum", "Mul", "RealDiv", "Relu", "Sub"}
_BETWEEN_REDUCTION_AND_ROOT |= {"Pow", "Square", "StridedSlice"}


@dataclass(frozen=True, kw_only=True)
class SimplifyLayerNorms(GraphPass):
    """Writes layer normalization in at most nine kernels, and RMS normalization in six.

    It finds the normalization of a float32 tensor along its last axis by its formula, with any
    constant scale and offset. The variance is then the mean square of the centered input.

    Options:
        device: The type that the model will run on. With 'CPU', the FusedBatchNorm that Keras 2
            uses for a layer norm is rewritten too, even over several axes.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    device: str | None = None

    def __post_init__(self) -> None:
        if self.device is not None:
            parse_device_type(self.device)

    def run(self, graph: Graph, ctx: Context) -> None:
        for_cpu = self.device is not None and parse_device_type(self.device) == "CPU"
        Rules([_from_moments, _from_batch_norm] if for_cpu else [_from_moments]).run(graph, ctx)


def layer_norm(x: Expr, *, epsilon: Expr, scale: Expr, offset: Expr) -> Expr:
    return (x - mean(x)) * rsqrt(mean((x - mean(x)) ** 2) + epsilon) * scale + offset


def _rms_norm(x: Expr, *, epsilon: Expr, scale: Expr, offset: Expr) -> Expr:
    return x * rsqrt(mean(x * x) + epsilon) * scale + offset


def _variance(x: Expr, *, factor: Expr, epsilon: Expr) -> Expr:
    return factor * mean((x - mean(x)) ** 2) + epsilon


def _mean_square(x: Expr, *, factor: Expr, epsilon: Expr) -> Expr:
    return factor * mean(x * x) + epsilon


def _scaled(x: Expr, *, scale: Expr, offset: Expr) -> Expr:
    return x * scale + offset


@rule("Rsqrt", "Sqrt", "Pow", guarantee="inference")
def _from_moments(root: Node, ctx: Context) -> None:
    if not is_root_of_reduction(root):
        return
    variance = ctx.formula(root.inputs[0], _variance)
    moment = ctx.require(
        variance or ctx.formula(root.inputs[0], _mean_square),
        "it is not the root of a variance or mean square along known axes, plus a constant",
    )
    is_centered = variance is not None
    name = "layer norm" if is_centered else "RMS norm"
    ctx.require(moment.axes == (-1,), "it normalizes along other axes than the last")
    norm = ctx.require(
        last_match(root, layer_norm if is_centered else _rms_norm, ctx),
        f"it is not part of a {name} with a constant scale",
    )
    ctx.require(norm.is_exclusive, f"other nodes read the statistics of this {name}")
    ctx.require(isinstance(norm["epsilon"], float), "its epsilon is not one number")
    _rewrite(norm, norm["x"], norm["epsilon"], is_centered, ctx)
    ctx.count(f"{name}s")


def is_root_of_reduction(root: Node) -> bool:
    if not root.is_well_formed or (root.op == "Pow" and root.inputs[1].literal not in (0.5, -0.5)):
        return False
    near = [root.inputs[0].node]
    for node in itertools.islice(near, _MAX_DISTANCE):
        if node.op in _BETWEEN_REDUCTION_AND_ROOT:
            near += [value.node for value in node.inputs]
    return any(node.op in ("Mean", "Sum") for node in near)


def last_match(
    start: Node, pattern: Callable[..., Expr], ctx: Context, **given: Value
) -> Match | None:
    """The largest match after a node; of those, one that saves its intermediate results."""
    values = list(followers(start))
    ctx.require(
        not any(map(_may_round, values)), "a large constant is added to it, perhaps to round"
    )
    matches = filter(None, (ctx.formula(value, pattern, rtol=1e-5, **given) for value in values))
    around = (m for m in matches if given or start in m.nodes)
    by_channel = (m for m in around if all(_is_row(m[name]) for name in ("scale", "offset")))
    ends = (match for match in by_channel if match.value.node.op not in ops.PASS_THROUGH)
    return max(ends, key=lambda match: (match.is_exclusive, len(match.nodes)), default=None)


def _may_round(value: Value) -> bool:
    """Grappler reassociates such a sum, so its result depends on how all its terms are spelled."""
    addends = [x.constant for x in value.node.inputs if value.node.op in ops.ADDS | {"Sub"}]
    return any(np.any(abs(tensor.numpy()) >= ops.MAX_ADDEND) for tensor in addends if tensor)


def _is_row(constant: Any) -> bool:
    return np.size(constant) == math.prod(np.shape(constant)[-1:])


@rule(*ops.FUSED_BATCH_NORMS, guarantee="inference")
def _from_batch_norm(norm: Node, ctx: Context) -> None:
    """Keras 2 reshapes to [1, rows, width, 1], and normalizes each row as a channel."""
    match norm:
        case Node(
            _,
            [Value(Node("Reshape", [x, _])) as rows, ones, zeros, *_],
            attrs={"is_training": True, "data_format": "NCHW", "T": DType.FLOAT32},
        ) if ones.is_filled_with(1) and zeros.is_filled_with(0):
            as_rows = ctx.shape(rows).dims or ()
        case _:
            return
    ctx.require(len(norm.consumers) == 1, "other nodes read the statistics of this layer norm")
    (back,) = norm.consumers
    ctx.require(back.op == "Reshape" and back.inputs[0].index == 0, "its result is not reshaped")
    dims = ctx.shape(back.outputs[0]).dims or (None,)
    width = ctx.require(
        len(as_rows) == 4 and as_rows[0] == as_rows[3] == 1 and (as_rows[2] or None),
        "it does not normalize rows of a known width",
    )
    if width != dims[-1]:  # Several axes make up a row.
        b = Builder(back)
        result = _normalize(b, b.Reshape(x, [-1, width]), norm.attrs["epsilon"], True)
        back.graph.replace(back, b.Reshape(result, back.inputs[1]))
        ctx.count("layer norms")
        return
    if ctx.dims(x) != ctx.dims(back.outputs[0]):
        x = Builder(back).Reshape(x, back.inputs[1])
    scaled = last_match(back, _scaled, ctx, x=back.outputs[0])
    plain = Match(back.outputs[0], {"scale": 1.0, "offset": 0.0}, ())
    _rewrite(scaled or plain, x, norm.attrs["epsilon"], True, ctx)
    ctx.count("layer norms")


def _normalize(b: Builder, x: Value, epsilon: float, is_centered: bool) -> Value:
    centered = b.Sub(x, b.Mean(x, [-1], keep_dims=True)) if is_centered else x
    square = b.Mean(b.Square(centered), [-1], keep_dims=True)
    result: Value = b.Mul(centered, b.Rsqrt(b.AddV2(square, epsilon)))
    return result


def _rewrite(norm: Match, x: Value, epsilon: float, is_centered: bool, ctx: Context) -> None:
    y, dims = norm.value, ctx.dims(x) or ()
    ctx.require(y.dtype is DType.FLOAT32, "it is not in float32")
    width = ctx.require((ctx.shape(x).dims or [0])[-1] or None, "its width is not known")
    gamma, beta = (
        np.broadcast_to(np.ravel(norm[n]), width).astype(np.float32) for n in ("scale", "offset")
    )

    def write(b: Builder) -> Value:
        result = _normalize(b, x, epsilon, is_centered)
        result = b.Mul(result, gamma) if (gamma != 1).any() else result
        return (b.BiasAdd if len(dims) > 1 else b.AddV2)(result, beta) if beta.any() else result

    ctx.require(not is_spelled(y, write), ALREADY_FASTEST)
    y.node.graph.replace(y.node, write(Builder(y.node)))

"""The pass that rewrites layer normalization."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.fusion._placement import is_cpu
from graphrewrite.passes.fusion._polynomials import (
    PASS_THROUGH,
    Expansion,
    Polynomial,
    is_self_contained,
    nodes_between,
)
from graphrewrite.pipeline.base import GraphPass, Guarantee
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import Rules, rule

_KERNEL_COUNT = 9  # Of each form that this pass writes.
_MAX_DISTANCE = 12  # From the Rsqrt up to the Mean of x.
# From this many elements on, oneDNN's fused kernel makes up for the time that it needs to start.
_LARGE = 2**16

# The symbols are x, its mean m, the mean q of its square, and r for rsqrt(variance + epsilon).
_VARIANCE = Polynomial.of(q=1, mm=-1)
_NORMALIZED = Polynomial.of(rx=1, mr=-1)


@dataclass(frozen=True, kw_only=True)
class SimplifyLayerNorms(GraphPass):
    """Writes layer normalization in nine kernels.

    It finds the normalization of a float32 tensor along its last axis, with constant scale and
    offset, in any spelling: those of Keras 3 and `tf.nn.moments` among them. The variance is then
    the mean square of the centered input. A tensor known to have 65,536 elements or more gets the
    spelling that TensorFlow runs as one kernel where it uses oneDNN.

    Options:
        device: The type that the model will run on. With 'CPU', the FusedBatchNorm that Keras 2
            uses for a layer norm is rewritten too.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    device: str | None = None

    def __post_init__(self) -> None:
        is_cpu(self.device)

    def run(self, graph: Graph, ctx: Context) -> None:
        for_cpu = is_cpu(self.device)
        Rules([_from_moments, _from_batch_norm] if for_cpu else [_from_moments]).run(graph, ctx)


@rule("Rsqrt", guarantee="inference")
def _from_moments(rsqrt: Node, ctx: Context) -> None:
    for x in _averaged_values(rsqrt):
        dims = ctx.shape(x).dims
        if not dims or not (width := dims[-1]):
            continue
        symbols = {x: Polynomial.of(x=1), rsqrt.outputs[0]: Polynomial.of(r=1)}
        expand = Expansion(symbols, rank=len(dims), width=width, other=_Moments(len(dims)))
        if not (radicand := expand(rsqrt.inputs[0])):
            continue
        epsilon = radicand.terms.get("", np.zeros(()))
        if epsilon.ndim or not radicand.is_close_to(_VARIANCE + Polynomial.of(epsilon)):
            continue
        if found := _last_scaled(expand, rsqrt.outputs[0], _NORMALIZED):
            y, scale, offset = found
            nodes = nodes_between(x, y)
            if sum(node.op not in PASS_THROUGH for node in nodes) <= _KERNEL_COUNT:
                return None
            if not is_self_contained(nodes):
                return ctx.skip(rsqrt, "other nodes read the statistics of this layer norm")
            return _rewrite(x, y, float(epsilon), scale, offset, ctx)
        return ctx.skip(rsqrt, "the scale of this layer norm is not a constant for the last axis")
    return None


def _averaged_values(rsqrt: Node) -> list[Value]:
    """The inputs of the nearby Mean nodes above a node, the farthest first."""
    found: list[Value] = []
    nodes = [rsqrt]
    for _ in range(_MAX_DISTANCE):
        nodes = list(dict.fromkeys(value.node for node in nodes for value in node.inputs[:2]))
        found += [node.inputs[0] for node in nodes if node.op == "Mean"]
    return list(dict.fromkeys(reversed(found)))


@dataclass(frozen=True)
class _Moments:
    """Expands a Mean along the last axis, and the clipping of a variance at zero."""

    rank: int

    def __call__(self, node: Node, expand: Expansion) -> Polynomial | None:
        match node:
            case Node("Mean", [x, axis], attrs={"keep_dims": True}) if axis.constant:
                is_last = axis.constant.numpy().ravel().tolist() in ([-1], [self.rank - 1])
                return self._mean(found) if is_last and (found := expand(x)) else None
            case Node("Maximum", [x, floor]) if (found := expand(x)) and (zero := expand(floor)):
                return found if found.is_close_to(_VARIANCE) and not zero.terms else None
        return None

    def _mean(self, polynomial: Polynomial) -> Polynomial | None:
        mean = Polynomial.of()
        for monomial, coefficient in polynomial.terms.items():
            if coefficient.ndim or (power := monomial.count("x")) > 2:
                return None
            symbols = monomial.replace("x", "") + ("", "m", "q")[power]
            mean += Polynomial({"".join(sorted(symbols)): coefficient})
        return mean


@rule(*op_families.FUSED_BATCH_NORMS, guarantee="inference")
def _from_batch_norm(norm: Node, ctx: Context) -> None:
    """Keras 2 reshapes to [1, rows, width, 1], and normalizes each row as a channel."""
    match norm:
        case Node(
            _,
            [Value(Node("Reshape", [x, _])) as rows, ones, zeros, *_],
            attrs={"is_training": True, "data_format": "NCHW", "T": DType.FLOAT32},
        ) if _is_filled(ones, 1) and _is_filled(zeros, 0):
            dims, as_rows = ctx.shape(x).dims, ctx.shape(rows).dims
        case _:
            return None
    if (
        not dims
        or not (width := dims[-1])
        or not as_rows
        or as_rows[:1] + as_rows[2:] != (1, width, 1)
    ):
        return None
    if any(statistic.use_count for statistic in norm.outputs[1:]):
        return ctx.skip(norm, "other nodes read the statistics of this layer norm")
    match norm.consumers:
        case [Node("Reshape", [_, shape]) as back] if _is_shape_of(shape, x, ctx):
            normalized, symbol = back.outputs[0], Polynomial.of(n=1)
            expand = Expansion({normalized: symbol}, rank=len(dims), width=width)
            found = _last_scaled(expand, normalized, symbol)
            if not found or not is_self_contained(nodes_between(normalized, found[0])):
                found = normalized, np.ones(()), np.zeros(())
            y, scale, offset = found
            _rewrite(x, y, norm.attrs["epsilon"], scale, offset, ctx)
    return None


def _is_filled(value: Value, number: int) -> bool:
    element = value.node.inputs[1] if value.node.op == "Fill" else value
    return element.constant is not None and bool((element.constant.numpy() == number).all())


def _is_shape_of(shape: Value, x: Value, ctx: Context) -> bool:
    if shape.node.op == "Shape":
        return shape.node.inputs[0].source is x.source
    dims = ctx.shape(x).dims or ()
    wanted = tuple(-1 if size is None else size for size in dims)
    return shape.constant is not None and ctx.elements(shape) == wanted


def _last_scaled(
    expand: Expansion, start: Value, normalized: Polynomial
) -> tuple[Value, Array, Array] | None:
    """The last value after `start` that is `normalized * scale + offset`, with those two."""
    found = None
    for value, polynomial in expand.following(start):
        scale = polynomial.terms.get(next(iter(normalized.terms)), np.zeros(()))
        offset = polynomial.terms.get("", np.zeros(()))
        is_scaled = polynomial.is_close_to(
            normalized * Polynomial.of(scale) + Polynomial.of(offset)
        )
        # A value that several nodes read has to stay, so the norm ends there.
        if is_scaled and (found is None or found[0].is_exclusive):
            found = value, scale, offset
    return found


def _rewrite(x: Value, y: Value, epsilon: float, scale: Array, offset: Array, ctx: Context) -> None:
    b, dims = Builder(y.node), ctx.shape(x).dims or ()
    gamma, beta = (np.broadcast_to(v, dims[-1] or 0).astype(np.float32) for v in (scale, offset))
    if np.prod([size or 1 for size in dims]) >= _LARGE:
        rows = b.Reshape(x, [-1, dims[-1]])
        mean = b.Mean(rows, [1], keep_dims=True)
        variance = b.Mean(b.SquaredDifference(rows, mean), [1], keep_dims=True)
        normalized = b.Mul(b.Sub(rows, mean), b.Rsqrt(b.AddV2(variance, epsilon)))
        result = b.Reshape(b.AddV2(b.Mul(normalized, gamma), beta), b.Shape(x))
    else:
        centered = b.Sub(x, b.Mean(x, [-1], keep_dims=True))
        variance = b.Mean(b.Square(centered), [-1], keep_dims=True)
        normalized = b.Mul(centered, b.Rsqrt(b.AddV2(variance, epsilon)))
        result = (b.BiasAdd if len(dims) > 1 else b.AddV2)(b.Mul(normalized, gamma), beta)
    y.node.graph.replace(y.node, result)
    ctx.count("layer norms")

"""The pass that rewrites GELU activations."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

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
    rule,
)
from graphrewrite.formulas import Expr, erf, tanh
from graphrewrite.passes.fusion._formulas import ALREADY_FASTEST, followers, is_spelled

_ERF_SCALE = math.sqrt(1 / 2)
_TANH_SCALE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715
_NEAR_MISS = 0.02


@dataclass(frozen=True, kw_only=True)
class SimplifyGelus(GraphPass):
    """Writes GELU in the form that TensorFlow fuses with the MatMul before it.

    It finds a float32 GELU by its formula, exact or approximated with tanh, if its constants have
    six digits. One that follows a reshaped MatMul and BiasAdd moves before the Reshape. An exact
    GELU stays exact.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_simplify_gelu]).run(graph, ctx)


def _exact(x: Expr, *, scale: Expr) -> Expr:
    return scale * x * (1 + erf(x * _ERF_SCALE)) / 2


def _approximate(x: Expr, *, scale: Expr) -> Expr:
    return scale * x * (1 + tanh(_TANH_SCALE * (x + _CUBIC * x**3))) / 2


def _cubic(x: Expr, *, scale: Expr) -> Expr:
    return scale * (x + _CUBIC * x**3)


@rule("Erf", "Erfc", "Tanh", "Sigmoid", guarantee="inference")
def _simplify_gelu(node: Node, ctx: Context) -> None:
    is_exact = node.op in ("Erf", "Erfc")
    if not node.is_well_formed or not (is_exact or is_cubic(node.inputs[0], ctx)):
        return
    ctx.require(find_gelu(node, ctx, _NEAR_MISS), "it is not part of a GELU")
    gelu = ctx.require(find_gelu(node, ctx, 1e-5), "the constants of this GELU have too few digits")
    x, y, scale = gelu["x"], gelu.value, gelu["scale"]
    ctx.require(y.dtype is DType.FLOAT32, "TensorFlow fuses only a float32 GELU")
    ctx.require(gelu.is_exclusive, "other nodes read the intermediate results of this GELU")
    rows = _before_reshape(x) if set(x.consumers) <= set(gelu.nodes) else None
    write = functools.partial(_gelu, x=rows or x, is_exact=is_exact)
    ctx.require(not is_spelled(y, write), ALREADY_FASTEST)

    b = Builder(y.node)
    result = b.Reshape(write(b), x.node.inputs[1]) if rows else write(b)
    y.node.graph.replace(y.node, result if is_unscaled(gelu) else b.Mul(result, scale))
    ctx.count("GELUs")


def is_cubic(value: Value, ctx: Context) -> bool:
    # Most are activations of a layer, which need no search.
    is_arithmetic = value.source.node.op in ("Mul", "RealDiv", "Div", "Add", "AddV2", "AddN")
    return is_arithmetic and ctx.formula(value, _cubic, rtol=_NEAR_MISS) is not None


def find_gelu(node: Node, ctx: Context, rtol: float) -> Match | None:
    """The GELU around a node; or else the first multiple of one, which may lack its factor."""
    pattern = _exact if node.op in ("Erf", "Erfc") else _approximate
    matches = (ctx.formula(value, pattern, rtol=rtol) for value in followers(node))
    found = [match for match in matches if match and node in match.nodes]
    return next(filter(is_unscaled, found), found[0] if found else None)


def is_unscaled(gelu: Match) -> bool:
    return isinstance(gelu["scale"], float) and math.isclose(gelu["scale"], 1, rel_tol=1e-6)


def _before_reshape(x: Value) -> Value | None:
    match x.node:
        case Node(
            "Reshape",
            [Value(Node("BiasAdd", [Value(Node("MatMul")), _]), is_exclusive=True) as rows, _],
            named_by=(),
        ):
            return rows
    return None


def _gelu(b: Builder, x: Value, *, is_exact: bool) -> Value:
    # Grappler recognizes just these spellings.
    if is_exact:
        s = b.Erf(b.Mul(x, _ERF_SCALE))
    else:
        s = b.Tanh(b.Mul(b.AddV2(x, b.Mul(b.Mul(x, _CUBIC), b.Square(x))), _TANH_SCALE))
    gelu: Value = b.Mul(b.Mul(x, 0.5), b.AddV2(s, 1.0))
    return gelu

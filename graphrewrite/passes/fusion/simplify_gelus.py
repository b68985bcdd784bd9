"""The pass that rewrites GELU activations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.passes.fusion._polynomials import (
    Expansion,
    Polynomial,
    is_self_contained,
    nodes_between,
)
from graphrewrite.pipeline.base import GraphPass, Guarantee
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import Rules, rule

_ERF_SCALE = math.sqrt(1 / 2)
_TANH_SCALE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715
_MAX_DISTANCE = 6  # From x to the Erf or Tanh.

# In terms of x, and of s for erf(x / sqrt(2)) or the tanh that approximates it.
_GELU = Polynomial.of(x=0.5, sx=0.5)
_FORMS = {  # For each op: its argument, and its result.
    "Erf": (Polynomial.of(x=_ERF_SCALE), Polynomial.of(s=1)),
    "Erfc": (Polynomial.of(x=-_ERF_SCALE), Polynomial.of(1, s=1)),
    "Tanh": (Polynomial.of(x=_TANH_SCALE, xxx=_TANH_SCALE * _CUBIC), Polynomial.of(s=1)),
}


@dataclass(frozen=True, kw_only=True)
class SimplifyGelus(GraphPass):
    """Writes GELU in the form that TensorFlow fuses with the MatMul before it.

    It finds a float32 GELU in any spelling, exact or approximated with tanh. One that uses Erfc is
    written with Erf, and one that follows a reshaped MatMul and BiasAdd moves before the Reshape.
    An exact GELU stays exact.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_simplify_gelu]).run(graph, ctx)


@rule(*_FORMS, guarantee="inference")
def _simplify_gelu(node: Node, ctx: Context) -> None:
    argument, result = _FORMS[node.op]
    if (x := _solve(node.inputs[0], argument)) is None:
        return None
    expand = Expansion({x: Polynomial.of(x=1), node.outputs[0]: result})
    gelus = (y for y, found in expand.following(node.outputs[0]) if found.is_close_to(_GELU))
    if (y := next(gelus, None)) is None:
        return None
    nodes = nodes_between(x, y)
    rows = _before_reshape(x) if set(x.consumers) <= set(nodes) else None
    if rows is None and node.op != "Erfc":
        return None
    if not is_self_contained(nodes):
        return ctx.skip(node, "other nodes read the intermediate results of this GELU")

    b = Builder(y.node)
    gelu = _gelu(b, rows or x, is_exact=node.op != "Tanh")
    y.node.graph.replace(y.node, b.Reshape(gelu, x.node.inputs[1]) if rows else gelu)
    return ctx.count("GELUs")


def _solve(argument: Value, wanted: Polynomial) -> Value | None:
    """The value x for which `argument` is that polynomial."""
    candidates = [argument]
    for _ in range(_MAX_DISTANCE):
        inputs = (x for value in candidates for x in value.node.inputs[:2] if not x.constant)
        candidates = list(dict.fromkeys(inputs))
        for x in candidates:
            found = Expansion({x: Polynomial.of(x=1)})(argument)
            if found and found.is_close_to(wanted):
                return x
    return None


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
        s = b.Tanh(b.Mul(_TANH_SCALE, b.AddV2(x, b.Mul(_CUBIC, b.Pow(x, 3.0)))))
    gelu: Value = b.Mul(b.Mul(0.5, x), b.AddV2(s, 1.0))
    return gelu

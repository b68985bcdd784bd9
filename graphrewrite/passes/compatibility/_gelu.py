"""Finds an exact GELU by its formula, and writes it in the one that converters fuse.

TFLite has Erf only inside `(x * 0.5) * (Erf(x * sqrt(1/2)) + 1)`, and only in float32.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, ops
from graphrewrite.formulas import Expr, erf
from graphrewrite.ir.types.dtypes import HALF_EPSILONS
from graphrewrite.transforms.weight_readers import final_readers

_SQRT_HALF = math.sqrt(0.5)
# The relative rounding of a constant in each type. No converter fuses a GELU in float64.
_PRECISIONS = {DType.FLOAT32: 2.0**-22, **HALF_EPSILONS}
_PRODUCTS = ("Mul", "Neg", "RealDiv")
_ABSORBS_THE_TAIL = re.compile(
    r".*(MatMul|Conv|Pool|Resize|BatchNorm|Gather|Shape).*|Einsum|(Bias)?Add.*|Sub|Mul|Mean|Sum|Max"
    rf"|Square(dDifference)?|Softmax|Sigmoid|Tanh|{ops.RESULT}"
)


def is_fused_gelu(node: Node) -> bool:
    """Whether an Erf is part of a GELU that is spelled as TFLite needs it."""
    cdf = node.outputs[0].sole_reader
    match cdf and cdf.op == "AddV2" and cdf.outputs[0].sole_reader:
        case Node(
            "Mul",
            [
                Value(Node("Mul", [x, half]), is_exclusive=True),
                Value(Node("AddV2", [Value(Node("Erf", [scaled])), one])),
            ],
        ) if scaled.node.op == "Mul" and scaled.is_exclusive and scaled.node.inputs[0] is x:
            constants = [value.literal for value in (half, one, scaled.node.inputs[1])]
            return x.dtype is DType.FLOAT32 and constants == [0.5, 1, np.float32(_SQRT_HALF)]
    return False


def respell_gelu(node: Node, ctx: Context) -> bool:
    """Rewrites `a * x * Erfc(b * x)` or `a * x * (1 + Erf(b * x))` around `node`, if it is one."""
    dtype = node.outputs[0].dtype
    if dtype not in _PRECISIONS or node.can_be_fed:
        return False
    matches = (
        (match, sign)
        for y in _products(node)
        for pattern, sign in ((_rising, 1), (_falling, -1))
        if (match := ctx.formula(y, pattern)) and node in match.nodes
    )
    found, sign = next(matches, (None, 0))
    if not found or not all(isinstance(found[name], float) for name in ("a", "b")):
        return False
    x, result = found["x"], found.value
    # It is `factor * u * (1 + Erf(u / sqrt(2))) / 2`, where u is `stretch * x`.
    stretch = _snapped(sign * found["b"] / _SQRT_HALF, dtype)
    factor = _snapped(2 * found["a"] / stretch, dtype)
    if node.op == "Erfc" and (abs(factor) > 1 or _is_tail_read(result)):
        return False
    b, is_narrow = Builder(result.node), dtype is not DType.FLOAT32
    u = _times(b, b.Cast(x, DstT=DType.FLOAT32) if is_narrow else x, stretch)
    gelu = b.Mul(b.Mul(u, 0.5), b.AddV2(b.Erf(b.Mul(u, _SQRT_HALF)), 1))
    y = _times(b, gelu, factor)
    node.graph.replace(result.node, b.Cast(y, DstT=dtype) if is_narrow else y)
    return True


def _rising(x: Expr, *, a: Expr, b: Expr) -> Expr:
    return a * x * (1 + erf(b * x))


def _falling(x: Expr, *, a: Expr, b: Expr) -> Expr:
    return a * x * (1 - erf(b * x))


def _products(node: Node) -> Iterator[Value]:
    """The products that take in an Erfc, or the sum after an Erf, one by one; the last first."""
    chain = [node.outputs[0]]
    while reader := chain[-1].sole_reader:
        is_cdf = chain[-1].node.op == "Erf" and reader.op in ops.ADDS
        if not (is_cdf or reader.op in _PRODUCTS) or reader.outputs[0] in chain:
            break
        chain += reader.outputs
    return reversed(chain[1:])


def _is_tail_read(gelu: Value) -> bool:
    """Whether a reader could tell the tail, which is under 2e-7, from the 0 that 1 + Erf gives."""
    return not all(_ABSORBS_THE_TAIL.fullmatch(node.op) for node, _, _ in final_readers(gelu))


def _snapped(factor: float, dtype: DType) -> float:
    return 1.0 if abs(factor - 1) <= _PRECISIONS[dtype] else factor


def _times(b: Builder, value: Value, factor: float) -> Value:
    return value if factor == 1 else b.Mul(value, factor)

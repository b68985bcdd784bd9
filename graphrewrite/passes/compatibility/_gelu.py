"""Finds a GELU in any spelling, and writes it in the one that converters fuse.

TFLite has Erf only inside `(x * 0.5) * (Erf(x * sqrt(1/2)) + 1)`, and only in float32.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from graphrewrite import Builder, DType, Node, Value, ops
from graphrewrite.transforms.weight_readers import final_readers

_SQRT_HALF = math.sqrt(0.5)
# The relative rounding of a constant in each type. No converter fuses a GELU in float64.
_PRECISIONS = {DType.FLOAT32: 2.0**-22, DType.FLOAT16: 2.0**-10, DType.BFLOAT16: 2.0**-7}
_ABSORBS_THE_TAIL = re.compile(
    r".*(MatMul|Conv|Pool|Resize|BatchNorm|Gather|Shape).*|Einsum|(Bias)?Add.*|Sub|Mul|Mean|Sum|Max"
    rf"|Square(dDifference)?|Softmax|Sigmoid|Tanh|{ops.RESULT}"
)


class _Multiple(NamedTuple):
    """`factor * base`."""

    base: Value
    factor: float


def is_fused_gelu(erf: Node) -> bool:
    """Whether an Erf is part of a GELU that is spelled as TFLite needs it."""
    result = _sole_reader(_sole_reader(erf))
    match result:
        case Node(
            "Mul",
            [
                Value(Node("Mul", [x, half]), is_exclusive=True),
                Value(Node("AddV2", [Value(Node("Erf", [scaled])), one])),
            ],
        ) if scaled.node.op == "Mul" and scaled.is_exclusive and scaled.node.inputs[0] is x:
            constants = [_scalar(value) for value in (half, one, scaled.node.inputs[1])]
            return x.dtype is DType.FLOAT32 and constants == [0.5, 1, np.float32(_SQRT_HALF)]
    return False


def respell_gelu(node: Node) -> bool:
    """Rewrites `a * x * Erfc(b * x)` or `a * x * (1 + Erf(b * x))` around `node`, if it is one."""
    dtype = node.outputs[0].dtype
    if dtype not in _PRECISIONS or node.can_be_fed:
        return False
    x, scale = _as_multiple(node.inputs[0])
    cdf = node if node.op == "Erfc" else _plus_one(node)
    if cdf is None or not scale or (product := _product_with(cdf, x)) is None:
        return False
    # Both are `factor * x * (1 + Erf(stretch * x / sqrt(2)))`.
    stretch = _snapped((-scale if node.op == "Erfc" else scale) / _SQRT_HALF, dtype)
    factor = _snapped(2 * product.factor / stretch, dtype)
    if node.op == "Erfc" and (abs(factor) > 1 or _is_tail_read(product.base)):
        return False
    b, is_narrow = Builder(product.base.node), dtype is not DType.FLOAT32
    u = _times(b, b.Cast(x, DstT=DType.FLOAT32) if is_narrow else x, stretch)
    gelu = b.Mul(b.Mul(u, 0.5), b.AddV2(b.Erf(b.Mul(u, _SQRT_HALF)), 1))
    y = _times(b, gelu, factor)
    node.graph.replace(product.base.node, b.Cast(y, DstT=dtype) if is_narrow else y)
    return True


def _is_tail_read(gelu: Value) -> bool:
    """Whether a reader could tell the tail, which is under 2e-7, from the 0 that 1 + Erf gives."""
    return not all(_ABSORBS_THE_TAIL.fullmatch(node.op) for node, _, _ in final_readers(gelu))


def _plus_one(erf: Node) -> Node | None:
    reader = _sole_reader(erf)
    is_sum = reader and reader.op in ops.ADDS and 1 in map(_scalar, reader.inputs)
    return reader if is_sum else None


def _product_with(cdf: Node, x: Value) -> _Multiple | None:
    """The last of the products that take `cdf` times `x` and constants, with those constants."""
    value, factor, has_x = cdf.outputs[0], 1.0, False
    while reader := _sole_reader(value.node):
        if step := _scaling(reader):
            factor *= step.factor
        elif reader.op == "Mul" and not has_x:
            other = _as_multiple(reader.inputs[reader.inputs[0] is value])
            if other.base is not x:
                break
            factor, has_x = factor * other.factor, True
        else:
            break
        value = reader.outputs[0]
    return _Multiple(value, factor) if has_x else None


def _as_multiple(value: Value) -> _Multiple:
    factor = 1.0
    while step := _scaling(value.node):
        value, factor = step.base, factor * step.factor
    return _Multiple(value, factor)


def _scaling(node: Node) -> _Multiple | None:
    """The node as a constant times its other input."""
    match node:
        case _ if node.can_be_fed:
            return None
        case Node("Neg", [x]):
            return _Multiple(x, -1.0)
        case Node("Mul", [x, y]) if factor := _scalar(y):
            return _Multiple(x, factor)
        case Node("Mul", [y, x]) if factor := _scalar(y):
            return _Multiple(x, factor)
        case Node("RealDiv", [x, y]) if divisor := _scalar(y):
            return _Multiple(x, 1 / divisor)
    return None


def _sole_reader(node: Node | None) -> Node | None:
    is_absorbable = node and node.outputs[0].is_exclusive and node.outputs[0].use_count == 1
    return (
        node.consumers[0] if node and is_absorbable and not node.consumers[0].can_be_fed else None
    )


def _scalar(value: Value) -> float | None:
    match value.source:
        case Value(Node("Cast", [wide]) as cast) if not cast.can_be_fed:
            value = wide if wide.dtype and wide.dtype.is_floating else value
    if not value.constant or value.constant.shape != ():
        return None
    number = float(value.constant.numpy())
    return number if math.isfinite(number) else None


def _snapped(factor: float, dtype: DType) -> float:
    return 1.0 if abs(factor - 1) <= _PRECISIONS[dtype] else factor


def _times(b: Builder, value: Value, factor: float) -> Value:
    return value if factor == 1 else b.Mul(value, factor)

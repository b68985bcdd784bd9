"""With oneDNN, a formula that resembles an activation runs as that activation.

The constants of a GELU or a hard swish need only be within 0.01, which includes a GELU times 1.02
once Grappler has merged the factors. And `max(a * x, x)` becomes a leaky ReLU for any `a`.
"""

from __future__ import annotations

import math

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.ir.types.dtypes import HALF_EPSILONS, DType
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.workarounds.chains import SCALES, only_uses

_TOLERANCE = 0.01
_ROUNDING = 3e-5  # Of a constant with four or five digits.
_INNER_SCALES = {"Erf": math.sqrt(1 / 2), "Erfc": math.sqrt(1 / 2), "Tanh": math.sqrt(2 / math.pi)}
_CUBIC = 0.044715

_Candidates = dict[float, list[float]]
"""For each constant of an activation, the numbers that may be in its place."""


def separate_lookalike_activations(graph: Graph, ctx: Context) -> None:
    for curve in graph.find(*_INNER_SCALES, "Relu6"):
        value = curve.outputs[0]
        if (reader := value.sole_reader) and _is_mistaken(curve, reader, ctx):
            reader.set_input(reader.inputs.index(value), opaque(value, f"{curve.name}/inexact"))
    for maximum in graph.find("Maximum"):
        for slot, value in enumerate(maximum.inputs):
            if _is_steeper(value, maximum.inputs[slot - 1]):
                maximum.set_input(slot, opaque(value, f"{maximum.name}/steep"))


def _is_steeper(product: Value, x: Value) -> bool:
    node = product.source.node
    if node.op not in SCALES or product.node.attrs.get(KEPT_BY_GRAPPLER):
        return False
    scale, factors = _factored(product.source)
    return scale > 1 and [factor.source for factor in factors] == [x.source]


def _is_mistaken(curve: Node, reader: Node, ctx: Context) -> bool:
    errors = [
        [abs(value / wanted - 1) for value in values if abs(value - wanted) <= _TOLERANCE]
        for wanted, values in _constants_around(curve, reader).items()
    ]
    if not (errors and all(errors)):
        return False
    products = _products_after(reader if reader.op in ops.ADDS else curve)
    rounding = HALF_EPSILONS.get(curve.outputs[0].dtype or DType.INVALID, _ROUNDING)
    return max(map(max, errors)) > rounding or any(_adds_axes(p, ctx) for p in products)


def _adds_axes(product: Value, ctx: Context) -> bool:
    """A fused MatMul gives a matrix, even if the constants have more axes."""
    ranks = [ctx.shape(factor).rank for factor in _factored(product)[1]]
    return 2 in ranks and (ctx.shape(product).rank or 0) > 2


def _constants_around(curve: Node, reader: Node) -> _Candidates:
    """Empty unless the reader is the one that the activation has."""
    if reader.op not in (SCALES if curve.op in ("Erfc", "Relu6") else ops.ADDS):
        return {}
    if curve.op == "Relu6":
        return {3.0: _addends(curve.inputs[0].source.node), 1 / 6: _scales_after(curve)}
    scale, factors = _factored(curve.inputs[0])
    found = {_INNER_SCALES[curve.op]: [abs(scale)]}
    if curve.op == "Erfc":
        return found | {0.5: _scales_after(curve)}
    if curve.op == "Tanh":
        sums = [value.node for value in factors if value.node.op in ops.ADDS]
        found[_CUBIC] = [_factored(term)[0] for total in sums for term in total.inputs]
    return found | {1.0: _addends(reader), 0.5: _scales_after(reader)}


def _addends(node: Node) -> list[float]:
    return list(filter(None, map(_number, node.inputs))) if node.op in ops.ADDS else []


def _products_after(node: Node) -> list[Value]:
    readers = (reader for reader, _ in only_uses(node.outputs[0], SCALES))
    return [reader.outputs[0] for reader in readers if reader.op in SCALES]


def _scales_after(node: Node) -> list[float]:
    return [_factored(product)[0] for product in _products_after(node)]


def _number(value: Value) -> float | None:
    if (tensor := value.constant) and tensor.size == 1 and tensor.dtype.is_floating:
        return float(tensor.numpy().item())
    return None


def _factored(product: Value) -> tuple[float, list[Value]]:
    """The product of the scalar constants in a product, and its other factors."""
    scale, others, pending = 1.0, [], [(product, 1)]
    while pending:
        value, power = pending.pop()
        node = value.node
        if number := _number(value):
            scale *= number if power > 0 else 1 / number
        elif node.op in SCALES and (value is product or value.sole_reader):
            pending += zip(
                node.inputs, (power, power if node.op == "Mul" else -power), strict=False
            )
        else:
            others.append(value)
    return scale, others

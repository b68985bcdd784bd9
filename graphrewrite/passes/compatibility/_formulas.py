"""Uncommon ops, spelled out in common ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType

# The degree that reaches a type's precision, and about where Erfc underflows in it.
_ERFC_FITS = {DType.FLOAT32: (9, 10.0), DType.FLOAT64: (22, 26.5)}


def spell_out(node: Node) -> Value:
    """Adds the nodes that compute what `node` does, whose op is among `FORMULAS`."""
    dtype = node.attrs.get("T")
    if not isinstance(dtype, DType) or not dtype.is_floating:
        raise EditError("it does not compute on real floating-point numbers")
    return FORMULAS[node.op](_Builder(node, dtype), *node.inputs)


class _Builder:
    """Adds the nodes that take the place of one: `add("Mul", x, 0.5)`."""

    def __init__(self, node: Node, dtype: DType) -> None:
        self.node, self.dtype = node, dtype

    def __call__(self, op: str, *operands: Value | float, **attrs: Any) -> Value:
        inputs = [x if isinstance(x, Value) else self.constant(x, self.dtype) for x in operands]
        name = f"{self.node.name}/{op}"
        return self.node.graph.add(op, inputs, name=name, attrs=attrs).outputs[0]

    def constant(self, value: Any, dtype: DType) -> Value:
        graph = self.node.graph
        constant = graph.add_constant(value, dtype=dtype, name=f"{self.node.name}/Const")
        if graph.has_v1_control_flow:  # Only an edge puts it into the loop or branch.
            constant.add_control_inputs(graph.control_edges_for(self.node.inputs[:1]))
        return constant.outputs[0]


def _erfc(add: _Builder, x: Value) -> Value:
    if gelu := _gelu_operands(add.node):
        return add("AddV2", add("Erf", add("Mul", *gelu)), 1)
    if add.dtype in _ERFC_FITS:
        return _erfc_with_its_tail(add, x)
    wide = _Builder(add.node, DType.FLOAT32)
    result = _erfc_with_its_tail(wide, add("Cast", x, DstT=wide.dtype))
    return add("Cast", result, DstT=add.dtype)


def _gelu_operands(erfc: Node) -> tuple[Value, Value] | None:
    """`x` and `scale`, if `erfc(-x * scale)` is only ever multiplied by `x` or a multiple of it."""
    match erfc:
        case Node(_, [Value(Node("Mul", [Value(Node("Neg", [x]) as minus), scale]) as product)]):
            if product.can_be_fed or minus.can_be_fed or erfc.named_by:
                return None
        case _:
            return None

    def has_factor_x(value: Value) -> bool:
        return value is x or (value.node.op == "Mul" and x in value.node.inputs)

    is_gelu = all(n.op == "Mul" and any(map(has_factor_x, n.inputs)) for n in erfc.consumers)
    # No converter fuses it in float64, where the kernel of Erf makes NaN of infinity.
    return (x, scale) if is_gelu and x.dtype is not DType.FLOAT64 else None


def _erfc_with_its_tail(add: _Builder, x: Value) -> Value:
    """exp(-x * x) * t * p(t - 1/2), where t = 2 / (2 + |x|). 1 - Erf would round the tail to 0."""
    t = add("RealDiv", 2, add("AddV2", add("Abs", x), 2))
    factor = add("Mul", t, _polynomial(add, _erfc_coefficients(add.dtype), add("Sub", t, 0.5)))
    tail = add("Mul", add("Exp", add("Neg", add("Square", x))), factor)
    return add("SelectV2", add("Less", x, 0), add("Sub", 2, tail), tail)


@functools.cache
def _erfc_coefficients(dtype: DType) -> list[float]:
    """Those of `p` above, fitted to Python's own erfc."""
    degree, largest = _ERFC_FITS[dtype]
    least = 2 / (2 + largest)
    points = least + (1 - least) * (np.polynomial.chebyshev.chebpts2(8 * degree) + 1) / 2
    x = (2 / points - 2).astype(np.float32).astype(np.float64)  # So that x * x is exact.
    t = 2 / (2 + x)
    wanted = np.array([math.erfc(each) * math.exp(each * each) for each in x]) / t
    found = np.polynomial.Polynomial([0])
    for _ in range(2):  # The second round fits the rounding errors of the first.
        rest = np.polynomial.Chebyshev.fit(t - 0.5, wanted - found(t - 0.5), degree)
        found += rest.convert(kind=np.polynomial.Polynomial)
    return found.coef.astype(np.float64).tolist()


def _polynomial(add: _Builder, coefficients: Sequence[float], x: Value) -> Value:
    """The constant term comes first."""
    *others, second, highest = coefficients
    result = add("AddV2", add("Mul", x, highest), second)
    for coefficient in reversed(others):
        result = add("AddV2", add("Mul", x, result), coefficient)
    return result


def _expm1(add: _Builder, x: Value) -> Value:
    return add("Mul", add("Tanh", add("Mul", x, 0.5)), add("AddV2", add("Exp", x), 1))


def _log1p(add: _Builder, x: Value) -> Value:
    """Near zero, where 1 + x would round x away, the series of 2 atanh(x / (2 + x))."""
    z = add("RealDiv", x, add("AddV2", x, 2))
    terms = 10 if add.dtype is DType.FLOAT64 else 4
    series = _polynomial(add, [2 / (2 * k + 1) for k in range(terms)], add("Mul", z, z))
    is_small = add("Less", add("Abs", x), 0.25)
    return add("SelectV2", is_small, add("Mul", z, series), add("Log", add("AddV2", x, 1)))


def _cosh(add: _Builder, x: Value) -> Value:
    root = add("Exp", add("Mul", add("Abs", x), 0.5))  # Exp(x) overflows before Cosh does.
    rising = add("Mul", add("Mul", root, 0.5), root)
    return add("AddV2", rising, add("RealDiv", 0.25, rising))


def _l2_loss(add: _Builder, x: Value) -> Value:
    flat = add("Reshape", x, add.constant([-1], DType.INT32))
    return add("Mul", add("Sum", add("Square", flat), add.constant(0, DType.INT32)), 0.5)


def _unless_zero(add: _Builder, test: Value, value: Value) -> Value:
    return add("SelectV2", add("Equal", test, 0), 0, value)


FORMULAS: dict[str, Callable[..., Value]] = {
    "ApproximateEqual": lambda add, x, y: add(
        "Less", add("Abs", add("Sub", x, y)), add.node.attrs["tolerance"]
    ),
    "Cosh": _cosh,
    "Erfc": _erfc,
    "EuclideanNorm": lambda add, x, axes: add(
        "Sqrt", add("Sum", add("Square", x), axes, keep_dims=add.node.attrs["keep_dims"])
    ),
    "Expm1": _expm1,
    "L2Loss": _l2_loss,
    "Log1p": _log1p,
    "MulNoNan": lambda add, x, y: _unless_zero(add, y, add("Mul", x, y)),
    "Sinh": lambda add, x: add("Mul", add("Tanh", x), _cosh(add, x)),
    "Tan": lambda add, x: add("RealDiv", add("Sin", x), add("Cos", x)),
    "Xdivy": lambda add, x, y: _unless_zero(add, x, add("RealDiv", x, y)),
    "Xlog1py": lambda add, x, y: _unless_zero(add, x, add("Mul", x, _log1p(add, y))),
    "Xlogy": lambda add, x, y: _unless_zero(add, x, add("Mul", x, add("Log", y))),
}

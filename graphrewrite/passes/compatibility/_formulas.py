"""Uncommon ops, spelled out in common ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from graphrewrite import Builder, Declined, DType, Node, Value

# The degree that reaches a type's precision, and about where Erfc underflows in it.
_ERFC_FITS = {DType.FLOAT32: (9, 10.0), DType.FLOAT64: (22, 26.5)}
# In half precision their kernels compute in float32, and round only the result.
_ROUNDED_ONCE = frozenset({"Cosh", "Erf", "Erfc", "Expm1", "Log1p", "Sinh", "Tan"})


def spell_out(node: Node) -> Value:
    """Adds the nodes that compute what `node` does, whose op is among `FORMULAS`."""
    dtype = node.attrs.get("T")
    if not isinstance(dtype, DType) or not dtype.is_floating:
        raise Declined("it does not compute on real floating-point numbers")
    b, formula = Builder(node), FORMULAS[node.op]
    if node.op in _ROUNDED_ONCE and dtype not in (DType.FLOAT32, DType.FLOAT64):
        wide = [b.Cast(value, DstT=DType.FLOAT32) for value in node.inputs]
        return b.Cast(formula(b, *wide), DstT=dtype)
    options = {name: node.attrs[name] for name in ("keep_dims", "tolerance") if name in node.attrs}
    return formula(b, *node.inputs, **options)


def _erfc(b: Builder, x: Value) -> Value:
    """exp(-x * x) * t * p(t - 1/2), where t = 2 / (2 + |x|). 1 - Erf would round the tail to 0."""
    t = b.RealDiv(2, b.AddV2(b.Abs(x), 2))
    factor = b.Mul(t, _polynomial(b, _erfc_coefficients(x.dtype), b.Sub(t, 0.5)))
    tail = b.Mul(b.Exp(b.Neg(b.Square(x))), factor)
    return b.SelectV2(b.Less(x, 0), b.Sub(2, tail), tail)


def _erf(b: Builder, x: Value) -> Value:
    """Near zero, where 1 - Erfc would round x away, Taylor's series."""
    terms = range(13 if x.dtype is DType.FLOAT64 else 7)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in terms]
    series = b.Mul(x, _polynomial(b, taylor, b.Square(x)))
    return b.SelectV2(b.Less(b.Abs(x), 0.5), series, b.Sub(1, _erfc(b, x)))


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


def _polynomial(b: Builder, coefficients: Sequence[float], x: Value) -> Value:
    """The constant term comes first."""
    *others, second, highest = coefficients
    result = b.AddV2(b.Mul(x, highest), second)
    for coefficient in reversed(others):
        result = b.AddV2(b.Mul(x, result), coefficient)
    return result


def _expm1(b: Builder, x: Value) -> Value:
    return b.Mul(b.Tanh(b.Mul(x, 0.5)), b.AddV2(b.Exp(x), 1))


def _log1p(b: Builder, x: Value) -> Value:
    """Near zero, where 1 + x would round x away, the series of 2 atanh(x / (2 + x))."""
    z = b.RealDiv(x, b.AddV2(x, 2))
    terms = 10 if x.dtype is DType.FLOAT64 else 4
    series = _polynomial(b, [2 / (2 * k + 1) for k in range(terms)], b.Mul(z, z))
    is_small = b.Less(b.Abs(x), 0.25)
    return b.SelectV2(is_small, b.Mul(z, series), b.Log(b.AddV2(x, 1)))


def _cosh(b: Builder, x: Value) -> Value:
    root = b.Exp(b.Mul(b.Abs(x), 0.5))  # Exp(x) overflows before Cosh does.
    rising = b.Mul(b.Mul(root, 0.5), root)
    return b.AddV2(rising, b.RealDiv(0.25, rising))


def _unless_zero(b: Builder, test: Value, value: Value) -> Value:
    return b.SelectV2(b.Equal(test, 0), 0, value)


FORMULAS: dict[str, Callable[..., Value]] = {
    "ApproximateEqual": lambda b, x, y, tolerance: b.LessEqual(b.Abs(b.Sub(x, y)), tolerance),
    "Cosh": _cosh,
    "Erf": _erf,
    "Erfc": _erfc,
    "EuclideanNorm": lambda b, x, axes, **attrs: b.Sqrt(b.Sum(b.Square(x), axes, **attrs)),
    "Expm1": _expm1,
    "L2Loss": lambda b, x: b.Sum(b.Mul(b.Square(b.Reshape(x, [-1])), 0.5), 0),
    "Log1p": _log1p,
    "MulNoNan": lambda b, x, y: _unless_zero(b, y, b.Mul(x, y)),
    "Sinh": lambda b, x: b.Mul(b.Tanh(x), _cosh(b, x)),
    "Tan": lambda b, x: b.RealDiv(b.Sin(x), b.Cos(x)),
    "Xdivy": lambda b, x, y: _unless_zero(b, x, b.RealDiv(x, y)),
    "Xlog1py": lambda b, x, y: _unless_zero(b, x, b.Mul(x, _log1p(b, y))),
    "Xlogy": lambda b, x, y: _unless_zero(b, x, b.Mul(x, b.Log(y))),
}

"""The functions that a pattern of `Context.formula` may call."""

from graphrewrite.analysis.algebra.expressions import Expr, erf, mean, rsqrt, sigmoid, sqrt, tanh

__all__ = ["Expr", "erf", "mean", "rsqrt", "sigmoid", "sqrt", "tanh"]

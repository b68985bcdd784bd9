"""Gives an activation its own op, where a graph spells it out in arithmetic, as JAX's do."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, ancestors, ops, rule

# A spelling is the variable "x", a number, or a tuple of an op and its operands.
_SIGMOID = ("RealDiv", 1, ("AddV2", ("Exp", ("Neg", "x")), 1))
_EXPM1 = ("Expm1", ("SelectV2", ("Greater", "x", 0), 0, "x"))
_ELU = ("SelectV2", ("Greater", "x", 0), "x", _EXPM1)
_LAYER_ENDS = ops.CONTRACTIONS | ops.SUMS | ops.BATCH_NORMS | ops.RESHAPES | {"Mul", "Minimum"}
_KEEPS_NAN = "the model uses NaN here, and oneDNN's kernel would make 0 of it"


def _polynomial(x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda rest, c: ("AddV2", ("Mul", rest, x), c), coefficients)


def _erfc() -> Any:
    """StableHLO has no erfc, and JAX writes it as Cephes's three polynomials."""
    square, size = ("Mul", "x", "x"), ("Abs", "x")
    inverse = ("RealDiv", 1, square)
    near = _polynomial(
        square,
        *(7.85386146e-5, -8.0101937e-4, 0.00518832775, -0.0268538129, 0.112835854, -0.37612626),
        1.12837911,
    )
    middle = _polynomial(
        inverse,
        *(0.0232682, -0.138703942, 0.368742466, -0.582473278, 0.621000468, -0.494451523),
        *(0.340488, -0.274112701, 0.563825965),
    )
    far = _polynomial(
        inverse,
        *(-10.477664, 12.9772, -7.49551868, 2.92101908, -1.01526523, 0.42184633, -0.282076746),
        0.564189494,
    )
    decay = ("Mul", ("Exp", ("Neg", square)), ("RealDiv", 1, size))
    tail: Any = ("Mul", decay, ("SelectV2", ("Less", size, 2), middle, far))
    tail = ("SelectV2", ("Less", ("Neg", square), -88.7228394), 0, tail)
    mirrored = ("SelectV2", ("Less", "x", 0), ("Sub", 2, tail), tail)
    return ("SelectV2", ("Less", size, 1), ("Sub", 1, ("Mul", "x", near)), mirrored)


_SPELLINGS: list[tuple[str, Any]] = [
    ("Relu", ("Maximum", "x", 0)),
    ("Relu6", ("Minimum", ("Relu", "x"), 6)),
    ("Relu6", ("Relu", ("Minimum", "x", 6))),
    ("Sigmoid", _SIGMOID),
    ("Elu", _ELU),
    ("Elu", (*_ELU[:3], ("Mul", _EXPM1, 1))),
    ("Erfc", _erfc()),
]


def _is_float32(node: Node) -> bool:
    return node.is_well_formed and not node.can_be_fed and node.outputs[0].dtype is DType.FLOAT32


def _bind(value: Value, spelling: Any, x: Value | None) -> tuple[bool, Value | None]:
    """Whether a value has a spelling, and what `x` then stands for."""
    if isinstance(spelling, str):
        return x in (None, value), value
    if not isinstance(spelling, tuple):
        return isinstance(value.literal, float) and value.literal == float(np.float32(spelling)), x
    node = value.node
    if node.op != spelling[0] or node.can_be_fed or len(node.inputs) != len(spelling) - 1:
        return False, x
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ops.COMMUTATIVE)]:
        fits, found = True, x
        for operand, wanted in zip(inputs, spelling[1:], strict=True):
            fits, found = _bind(operand, wanted, found) if fits else (False, x)
        if fits:
            return True, found
    return False, x


@rule(*{spelling[0]: None for _, spelling in _SPELLINGS}, guarantee="inference")
def _as_activation(node: Node, ctx: Context) -> None:
    for op, spelling in _SPELLINGS if _is_float32(node) else ():
        fits, x = _bind(node.outputs[0], spelling, None)
        if fits and x and not (op == "Relu" and _stays_maximum(node, x)):
            ctx.require(not _may_get_intended_nan(node), _KEEPS_NAN)
            node.graph.replace(node, getattr(Builder(node), op)(x))
            return


def _may_get_intended_nan(node: Node) -> bool:
    """Whether the graph fills something before a node with NaN, or tests for it afterwards."""
    selections = node.graph.find("Select", "SelectV2")
    fills = (n for n in selections if any(_is_nan(value) for value in n.inputs[1:]))
    comparisons = (n for n in node.graph.find("Equal", "NotEqual") if len(set(n.inputs)) == 1)
    tests = [*node.graph.find("IsNan", "IsFinite", "CheckNumerics"), *comparisons]
    return node in ancestors(fills, lambda each: each.consumers) or node in ancestors(tests)


def _is_nan(value: Value) -> bool:
    while value.node.op in ("BroadcastTo", "Fill") and value.node.is_well_formed:
        value = value.node.inputs[value.node.op == "Fill"]
    return isinstance(value.literal, float) and math.isnan(value.literal)


def _stays_maximum(maximum: Node, x: Value) -> bool:
    """A Relu gains only behind a layer. Converters and cells know a clip by its two halves."""
    if x.source.node.op not in _LAYER_ENDS:
        return True
    minima = (node for node in (x.node, *maximum.consumers) if node.op == "Minimum")
    return any(6 not in (value.literal for value in node.inputs) for node in minima)


@rule("Maximum")
def _drop_infinite_bound(node: Node, ctx: Context) -> None:
    for x, bound in (node.inputs, node.inputs[::-1]) if _is_float32(node) else ():
        if bound.literal == -math.inf and not x.is_ref:
            node.forward(x)
            return


@rule("RealDiv", "Sub", guarantee="inference")
def _as_softmax(node: Node, ctx: Context) -> None:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    if not _is_float32(node):
        return
    first, statistic = node.inputs
    total = _before_reshapes(statistic)
    if is_log := node.op == "Sub":
        total = _before_reshapes(total.node.inputs[0]) if _is_op(total, "Log") else first
    powers = _reduced_rows(total, "Sum", statistic, ctx)
    if not powers or not _is_op(powers, "Exp"):
        return
    (shifted,) = powers.node.inputs
    if first is (shifted if is_log else powers) and _is_op(shifted, "Sub"):
        x, largest = shifted.node.inputs
        if _reduced_rows(_before_reshapes(largest), "Max", largest, ctx) is x:
            # In attention, NaN also reaches the result by way of the values.
            is_attention = any(reader.op in ops.CONTRACTIONS for reader in node.consumers)
            ctx.require(is_attention or not _may_get_intended_nan(node), _KEEPS_NAN)
            b = Builder(node)
            node.graph.replace(node, b.LogSoftmax(x) if is_log else b.Softmax(x))


def _is_op(value: Value, *names: str) -> bool:
    return value.node.op in names and _is_float32(value.node)


def _before_reshapes(value: Value) -> Value:
    while _is_op(value, *ops.RESHAPES, *ops.IDENTITIES):
        value = value.node.inputs[0]
    return value


def _reduced_rows(value: Value, op: str, column: Value, ctx: Context) -> Value | None:
    """The operand of a reduction along the last axis, if `column` has the shape that keeps it."""
    if not _is_op(value, op):
        return None
    x, axes = value.node.inputs
    dims = ctx.dims(x)
    is_last = dims and ctx.elements(axes) in ((-1,), (len(dims) - 1,))
    return x if dims and is_last and ctx.dims(column) == (*dims[:-1], 1) else None


@rule("RealDiv", guarantee="inference")
def _as_average(node: Node, ctx: Context) -> None:
    """A sum over windows is an AvgPool times their size, by which an average divides again."""
    match node.inputs:
        case [Value(Node("Mul", [pooled, factor], can_be_fed=False)), divisor] if _is_float32(node):
            is_size = isinstance(factor.literal, float) and 1 <= factor.literal < math.inf
            is_pooled = _is_op(pooled, "AvgPool", "AvgPool3D")
            if is_pooled and is_size and factor.literal == divisor.literal:
                node.forward(pooled)


ACTIVATION_RULES = (_as_activation, _drop_infinite_bound, _as_softmax, _as_average)

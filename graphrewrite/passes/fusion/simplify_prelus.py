"""The pass that rewrites PReLU and leaky ReLU activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ops,
    rule,
)

_MAX_NODES = 10
_KERAS_NODES = 5  # Grappler runs two of them as one kernel.
_SELECTS = frozenset({"Select", "SelectV2"})
_SIGN_TESTS = {"Greater": True, "GreaterEqual": True, "Less": False, "LessEqual": False}
_NONLINEAR = _SELECTS | {"Abs", "Maximum", "Minimum", "Relu"}
_PARTS = _NONLINEAR | ops.ADDS | {"Mul", "Neg", "RealDiv", "Sub", "ZerosLike", *_SIGN_TESTS}


@dataclass(frozen=True, kw_only=True)
class SimplifyPrelus(GraphPass):
    """Writes a PReLU as `Maximum(x, x * slopes)`, and one with a scalar slope as a LeakyRelu.

    It finds any float32 function of Relu, Abs, Maximum, Minimum, Select and arithmetic that keeps
    positive values and multiplies negative ones by constants. With a slope of 0 or above 1 it takes
    four kernels, and is rewritten only if it ran in more. A spelling that subtracts an infinite
    input from itself gave NaN, and now gives the limit.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if any(graph.find(*_NONLINEAR)):
            Rules([_simplify_prelu]).run(graph, ctx)


class _Slopes(NamedTuple):
    """A value is `x * right` where x is positive, and `x * left` where it is negative."""

    right: Any
    left: Any


@rule(*ops.ADDS, *_SELECTS, "Sub", guarantee="inference")
def _simplify_prelu(root: Node, ctx: Context) -> None:
    if root.outputs[0].dtype is not DType.FLOAT32 or not (found := _expression(root)):
        return
    x, nodes = found
    with np.errstate(all="ignore"):
        slopes = _slopes(root.outputs[0], x)
    if slopes is None or not np.allclose(slopes.right, 1, rtol=2e-7, atol=0):
        return
    alpha = np.broadcast_arrays(*slopes)[1].astype(np.float32)
    ctx.require(np.isfinite(alpha).all(), "a slope of this PReLU is not finite")
    b = Builder(root)
    # A slope of 0 would turn an infinite input into NaN.
    if ((abs(alpha) < np.finfo(np.float32).tiny) | (alpha > 1)).any():
        ctx.require(len(nodes) > _KERAS_NODES, "this PReLU has a slope of 0 or above 1")
        result = b.AddV2(b.Relu(x), b.Mul(b.Minimum(x, 0.0), alpha))
    elif alpha.ndim:
        result = b.Maximum(x, b.Mul(x, alpha))
    else:
        result = b.LeakyRelu(x, alpha=float(alpha))
    root.graph.replace(root, result)
    ctx.count("PReLUs")


def _expression(root: Node) -> tuple[Value, list[Node]] | None:
    """The one variable of the nonlinear expression that ends in `root`, and its nodes."""
    nodes = [root]
    variables: set[Value] = set()
    for node in nodes:
        if len(nodes) > _MAX_NODES or len(variables) > 1 or not node.is_well_formed:
            return None
        for value in node.inputs:
            if value.node.op in _PARTS and value.sole_reader:
                nodes.append(value.node)
            elif not value.constant:
                variables.add(value)
    is_nonlinear = any(node.op in _NONLINEAR for node in nodes)
    return (variables.pop(), nodes) if is_nonlinear and len(variables) == 1 else None


def _slopes(value: Value, x: Value) -> _Slopes | None:
    if value is x:
        return _Slopes(np.float64(1), np.float64(1))
    if value.constant:
        array = value.constant.numpy()
        return None if array.any() else _Slopes(array, array)
    node = value.node
    operands = [_slopes(each, x) for each in node.inputs]
    match node.op, operands, [each.constant for each in node.inputs]:
        case "Mul", [_Slopes(right, left), _], [None, factor] if factor:
            return _Slopes(right * factor.numpy(), left * factor.numpy())
        case "Mul", [_, _Slopes(right, left)], [factor, None] if factor:
            return _Slopes(right * factor.numpy(), left * factor.numpy())
        case "RealDiv", [_Slopes(right, left), _], [None, divisor] if divisor:
            return _Slopes(right / divisor.numpy(), left / divisor.numpy())
        case "Select" | "SelectV2", [_, _Slopes() as then, _Slopes() as otherwise], _:
            return _selected(node.inputs[0], x, then, otherwise)
        case op, _, _ if op in _ON_SLOPES and None not in operands:
            return _Slopes(*_ON_SLOPES[op](*operands))
    return None


def _selected(condition: Value, x: Value, then: _Slopes, otherwise: _Slopes) -> _Slopes | None:
    match condition.node:
        case Node(op, [tested, zero]) if op in _SIGN_TESTS and tested is x and zero.literal == 0:
            right, left = (then, otherwise) if _SIGN_TESTS[op] else (otherwise, then)
            # A branch that ignores x would give a number for NaN.
            if np.all(right.right) and np.all(left.left):
                return _Slopes(right.right + 0 * left.right, left.left + 0 * right.left)
    return None


_ON_SLOPES: dict[str, Any] = {
    **dict.fromkeys(ops.ADDS, lambda a, b: (a.right + b.right, a.left + b.left)),
    "Sub": lambda a, b: (a.right - b.right, a.left - b.left),
    "Neg": lambda a: (-a.right, -a.left),
    "Abs": lambda a: (abs(a.right), -abs(a.left)),
    "Relu": lambda a: (np.maximum(a.right, 0), np.minimum(a.left, 0)),
    "Maximum": lambda a, b: (np.maximum(a.right, b.right), np.minimum(a.left, b.left)),
    "Minimum": lambda a, b: (np.minimum(a.right, b.right), np.maximum(a.left, b.left)),
    "ZerosLike": lambda a: (0 * a.right, 0 * a.left),
}

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from graphrewrite.errors import EditError
from graphrewrite.ir.dtypes import DType
from graphrewrite.ir.model import Model
from graphrewrite.ir.node import Node
from graphrewrite.ir.value import Value
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.passes import Guarantee, ModelPass

_COPIES = ("DeepCopy", "GuaranteeConst", "PreventGradient", "Snapshot")
_RENAMED = {"AccumulateNV2": "AddN", "Inv": "Reciprocal", **dict.fromkeys(_COPIES, "Identity")}


@dataclass(frozen=True, kw_only=True)
class LowerUncommonOps(ModelPass):
    """Rewrites ops that converters lack in terms of ops that they have.

    It knows AccumulateNV2, ApproximateEqual, Cosh, DeepCopy, Erfc, EuclideanNorm, Expm1,
    GuaranteeConst, Inv, L2Loss, Log1p, MulNoNan, PreventGradient, Sinh, Snapshot, Tan, Xdivy,
    Xlog1py and Xlogy, on real numbers. Infinity and NaN come out as before, and Expm1, Log1p and
    Sinh stay accurate near zero.

    Erfc becomes 1 - Erf, and in a GELU takes the form that TFLite fuses. That is as accurate in
    absolute terms, but gives 0 where a float32 Erfc is below 1e-7, so any use other than as a
    factor is reported with a warning.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        has_writers = any("Inplace" in node.op for graph in model.graphs for node in graph)
        for graph in model.graphs:
            for node in graph.find(*LOWERED_OPS):
                op = node.op
                if op in _COPIES and has_writers:
                    ctx.skip(node, "an in-place op may need this copy")
                    continue
                if op == "Erfc" and {reader.op for reader in node.consumers} != {"Mul"}:
                    ctx.warn(f"Erfc '{node.name}' is now 1 - Erf, which loses its tail past 4.")
                with ctx.attempt(node):
                    _lower(node)
                    ctx.count(op)


def _lower(node: Node) -> None:
    if node.op in _RENAMED:
        node.op = _RENAMED[node.op]
        return
    dtype = node.attrs.get("T")
    if not isinstance(dtype, DType) or not dtype.is_floating:
        raise EditError("it does not compute on real floating-point numbers")
    result = _FORMULAS[node.op](_Builder(node, dtype), *node.inputs)
    node.graph.replace(node, result.node)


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
    if add.dtype is DType.FLOAT64:  # That kernel of Erf makes NaN of infinity.
        x = add("Maximum", add("Minimum", x, 30), -30)
    match x.node:
        case Node("Mul", [Value(Node("Neg", [inner]) as negation), scale]) if not (
            x.node.can_be_fed or negation.can_be_fed
        ):
            return add("AddV2", add("Erf", add("Mul", inner, scale)), 1)
    return add("Sub", 1, add("Erf", x))


def _expm1(add: _Builder, x: Value) -> Value:
    return add("Mul", add("Tanh", add("Mul", x, 0.5)), add("AddV2", add("Exp", x), 1))


def _log1p(add: _Builder, x: Value) -> Value:
    """Near zero, where 1 + x would round x away, the series of 2 atanh(x / (2 + x))."""
    z = add("RealDiv", x, add("AddV2", x, 2))
    square = add("Mul", z, z)
    last, *others = (
        2 / (2 * k + 1) for k in reversed(range(10 if add.dtype is DType.FLOAT64 else 4))
    )
    series: Value | float = last
    for coefficient in others:
        series = add("AddV2", add("Mul", square, series), coefficient)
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


_FORMULAS: dict[str, Callable[..., Value]] = {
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
LOWERED_OPS = frozenset({*_RENAMED, *_FORMULAS})

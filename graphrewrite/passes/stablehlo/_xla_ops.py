"""Reads XlaDotV2, XlaGather and their like, which older exports hold, as StableHLO ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrewrite import Context, Declined, Dim, Function, Node, Value, ancestors, ops
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._layout import fixed
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator
from graphrewrite.passes.stablehlo._views import MAX_ARRAY_SIZE, View
from graphrewrite.runtime.stablehlo.artifacts import dimension_numbers
from graphrewrite.runtime.stablehlo.program import Operation, Region, Type

_NAMES = {
    **dict.fromkeys(("XlaConv", "XlaConvV2"), "dynamic_conv"),
    **dict.fromkeys(("XlaDot", "XlaDotV2"), "dot_general"),
    **dict.fromkeys(("XlaKeyValueSort", "XlaSort", "XlaVariadicSort"), "sort"),
    **dict.fromkeys(("XlaReduce", "XlaVariadicReduce", "XlaVariadicReduceV2"), "reduce"),
    **dict.fromkeys(("XlaOptimizationBarrier", "XlaSharding"), "optimization_barrier"),
    "XlaDynamicSlice": "dynamic_slice",
    "XlaDynamicUpdateSlice": "dynamic_update_slice",
    "XlaGather": "dynamic_gather",
    "XlaPad": "dynamic_pad",
    "XlaReducePrecision": "reduce_precision",
    "XlaReduceWindow": "custom_call @stablehlo.dynamic_reduce_window",
    "XlaScatter": "scatter",
    "XlaSelectAndScatter": "select_and_scatter",
}
XLA_OPS = frozenset(_NAMES)

_FUNCTION_ATTRS = (
    "reducer",
    "computation",
    "comparator",
    "update_computation",
    "select",
    "scatter",
)
_FIELDS = {
    "lhs_batch_dimensions": "lhs_batching_dimensions",
    "rhs_batch_dimensions": "rhs_batching_dimensions",
    "scatter_dims_to_operand_dims": "scattered_dims_to_operand_dims",
}
_NEWER_FIELDS = (
    *("operand_batching_dims", "start_indices_batching_dims"),
    *("input_batching_dims", "scatter_indices_batching_dims"),
)
_DIRECTIONS = {
    "Equal": "EQ",
    "NotEqual": "NE",
    "Less": "LT",
    "LessEqual": "LE",
    "Greater": "GT",
    "GreaterEqual": "GE",
}
_SCALAR_OPS = {
    **dict.fromkeys(_DIRECTIONS, "compare"),
    **dict.fromkeys(ops.ADDS, "add"),
    **dict.fromkeys(("BitwiseAnd", "LogicalAnd"), "and"),
    **dict.fromkeys(("BitwiseOr", "LogicalOr"), "or"),
    **dict.fromkeys(("Invert", "LogicalNot"), "not"),
    **dict.fromkeys(("Select", "SelectV2"), "select"),
    "Abs": "abs",
    "Bitcast": "bitcast_convert",
    "BitwiseXor": "xor",
    "Cast": "convert",
    "Const": "constant",
    "Exp": "exponential",
    "Log1p": "log_plus_one",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mul": "multiply",
    "Neg": "negate",
    "Sub": "subtract",
}


def translate_xla_op(t: Translator, node: Node, ctx: Context) -> list[View]:
    operands, attrs = _views(t, node.inputs, ctx), dict(node.attrs)
    name = _NAMES[node.op]
    regions = [
        _region(ctx.model.functions[attrs[key].name]) for key in _FUNCTION_ATTRS if key in attrs
    ]
    if "dimension_numbers" in attrs:
        kind = {"dynamic_conv": "Convolution", "dot_general": "Dot", "scatter": "Scatter"}
        message = attrs["dimension_numbers"].encode(errors="surrogateescape")
        fields = dimension_numbers(kind.get(name, "Gather"), message)
        attrs |= dict.fromkeys(_NEWER_FIELDS, ()) | {
            _FIELDS.get(k, k): v for k, v in fields.items()
        }

    def numbers(x: View) -> list[int]:
        return fixed(t.elements(x), "the operands that configure it")

    def scalars(x: View) -> list[View]:
        return [View.of_array(n, x.dtype) for n in t.elements(x)]

    match name, operands:
        case "dynamic_conv", [x, w, strides, amounts, spacings, dilations, groups]:
            operands = [x, w, amounts]
            attrs |= {
                "window_strides": numbers(strides),
                "lhs_dilation": numbers(spacings) or 1,
                "rhs_dilation": numbers(dilations) or 1,
                "feature_group_count": numbers(groups)[0],
                "batch_group_count": attrs.get("batch_group_count", 1),
            }
        case "dynamic_slice", [x, starts, lengths]:
            operands, attrs["slice_sizes"] = [x, *scalars(starts)], t.elements(lengths)
        case "dynamic_update_slice", [x, new, starts]:
            operands = [x, new, *scalars(starts)]
        case "reduce", _:
            attrs["dimensions"] = attrs["dimensions_to_reduce"]
        case "select_and_scatter", [x, lengths, strides, amounts, source, initial]:
            operands, given = [x, source, initial], map(numbers, (lengths, strides, amounts))
            attrs |= zip(("window_dimensions", "window_strides", "padding"), given, strict=True)
        case "sort", [*xs, axis] if regions:
            operands, attrs["dimension"] = xs, numbers(axis)[0]
        case "sort", _:
            regions = [_ascending(operands)]
    types = tuple(Type(str(value.dtype)) for value in node.outputs)
    try:
        return t.translate(Operation(name, (), (), types, attrs, tuple(regions)), operands)
    except (LookupError, ValueError):  # Only XLA checks them, when it compiles the node.
        raise Declined("its dimension numbers do not fit its operands") from None


def _views(t: Translator, values: Sequence[Value], ctx: Context) -> list[View]:
    known: dict[int | Dim, Size] = {}
    views = []
    for value in values:
        dims = ctx.require(ctx.dims(value), "the rank of an operand is not known")
        assert value.dtype
        if (tensor := value.constant) and tensor.size <= MAX_ARRAY_SIZE:
            views.append(t.constant(tensor.numpy(), value.dtype))
            continue
        for axis, size in enumerate(dims):
            known.setdefault(size, size if isinstance(size, int) else sizes.size_along(value, axis))
        x = View.of(value, [known[size] for size in dims])
        if value.dtype in sizes.DTYPES and (found := ctx.sizes(value)) and x.rank == 1:
            own = (known.get(n, n) for n in found)
            pairs = zip(own, t.elements(x), strict=True)
            elements = [read if isinstance(size, Dim) else size for size, read in pairs]
            x = View.of_array(elements, value.dtype)
        elif value.dtype in sizes.DTYPES and (flat := ctx.elements(value)) and None not in flat:
            x = View.of_array(
                np.array(flat).reshape(fixed(x.dims, "its sizes")).tolist(), value.dtype
            )
        views.append(x)
    return views


def _region(function: Function) -> Region:
    """A function of scalars."""
    numbers: dict[Value, int] = {}
    counter = itertools.count(-1, -1)

    def number(value: Value) -> int:
        value = value.source
        return numbers[value] if value in numbers else numbers.setdefault(value, next(counter))

    def typed(values: Sequence[Value]) -> tuple[Type, ...]:
        return tuple(Type(str(value.dtype), ()) for value in values)

    needed = ancestors(
        (v.source.node for v in function.results), lambda n: (v.source.node for v in n.inputs)
    )
    operations = []
    for node in (node for node in function.sorted() if node in needed):
        if node.op not in _SCALAR_OPS or (node.op == "Const" and node.attrs["value"].shape):
            raise Declined(f"its function of scalars has a {node.op}")
        attrs: dict[str, Any] = {}
        if node.op in _DIRECTIONS:
            attrs["comparison_direction"] = _DIRECTIONS[node.op]
        elif node.op == "Const":
            attrs["value"] = node.attrs["value"].numpy()
        operands, results = (tuple(map(number, side)) for side in (node.inputs, node.outputs))
        operations.append(
            Operation(_SCALAR_OPS[node.op], operands, results, typed(node.outputs), attrs)
        )
    arguments, results = (
        tuple(map(number, side)) for side in (function.arguments, function.results)
    )
    return Region(arguments, typed(function.arguments), tuple(operations), results)


def _ascending(operands: Sequence[View]) -> Region:
    """The comparator that XlaSort and XlaKeyValueSort imply."""
    types = tuple(Type(str(x.dtype), ()) for x in operands for _ in range(2))
    attrs = {"comparison_direction": "LT", "compare_type": "TOTALORDER"}
    less = Operation("compare", (0, 1), (-1,), (Type("bool", ()),), attrs)
    return Region(tuple(range(len(types))), types, (less,), (-1,))

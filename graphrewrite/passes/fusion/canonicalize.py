"""The pass that gives common computations one spelling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Dim,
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
from graphrewrite.passes.fusion._activations import ACTIVATION_RULES

_SYNONYMS = {
    "Add": "AddV2",
    "Div": "RealDiv",
    "BatchMatMul": "BatchMatMulV2",
    "BiasAddV1": "BiasAdd",
}
_FLOATS = (DType.FLOAT32, DType.FLOAT64)


@dataclass(frozen=True, kw_only=True)
class Canonicalize(GraphPass):
    """Gives common computations one spelling, which is never the slower one.

    On floats, Add, Div, BatchMatMul and BiasAddV1 become their current synonyms, a constant becomes
    the second operand, `x / Sqrt(y)` becomes `x * Rsqrt(y)`, and a Sum over its count a Mean. A
    slice that only adds an axis becomes an ExpandDims. A chain of Reshape, Squeeze and ExpandDims
    becomes one node or none, or the `keep_dims` of a reduction. A Pack of all that an Unpack makes
    goes. A chain of Transposes becomes one, and a matrix product takes over the swap of an
    operand's last two axes, and reads a stack of one constant matrix as that matrix.

    A float32 Relu, Relu6, Elu, Sigmoid, Softmax, LogSoftmax or Erfc that is spelled out in
    arithmetic, as JAX does, becomes that op; a Relu only behind a layer. oneDNN's kernels make 0 of
    NaN, so it stays where the graph fills in NaN before it, or tests for NaN after it.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        arithmetic = [_use_synonym, _put_constant_last, _multiply_by_rsqrt, _sum_as_mean]
        layout = [_slice_as_expand_dims, _join_reshapes, _join_transposes, _absorb_transpose]
        Rules([*arithmetic, *layout, *ACTIVATION_RULES, _repack, _unstack_weights]).run(graph, ctx)


def _is_float(node: Node) -> bool:
    return node.is_well_formed and not node.can_be_fed and node.outputs[0].dtype in _FLOATS


@rule(*_SYNONYMS)
def _use_synonym(node: Node, ctx: Context) -> None:
    if _is_float(node):
        node.op = _SYNONYMS[node.op]


@rule("AddV2", "Mul")
def _put_constant_last(node: Node, ctx: Context) -> None:
    match node.inputs:
        case [x, y] if x.constant and not y.constant and _is_float(node):
            node.inputs = (y, x)


@rule("RealDiv", guarantee="inference")
def _multiply_by_rsqrt(node: Node, ctx: Context) -> None:
    match node.inputs:
        case [x, Value(Node("Sqrt", [y])) as root] if root.sole_reader and _is_float(node):
            b = Builder(node)
            node.graph.replace(node, b.Mul(x, b.Rsqrt(y)))


@rule("Mul", "RealDiv", guarantee="inference")
def _sum_as_mean(node: Node, ctx: Context) -> None:
    match node.inputs:
        case [Value(Node("Sum", [x, axes]) as total) as value, factor] if value.sole_reader:
            dims, listed, number = ctx.shape(x).dims, ctx.elements(axes), factor.literal
        case _:
            return
    if _is_float(node) and dims and listed and None not in listed and isinstance(number, float):
        count = math.prod(dims[axis] or 0 for axis in {(a or 0) % len(dims) for a in listed})
        if count and math.isclose(number, 1 / count if node.op == "Mul" else count, rel_tol=1e-7):
            node.graph.replace(node, Builder(node).Mean(x, axes, **total.attrs))


@rule("StridedSlice")
def _slice_as_expand_dims(node: Node, ctx: Context) -> None:
    if node.attrs.get("new_axis_mask") and (found := ctx.selection(node.outputs[0])):
        x, index = found
        if [entry for entry in index if entry != slice(None)] == [None]:
            node.graph.replace(node, Builder(node).ExpandDims(x, index.index(None)))


@rule(*ops.RESHAPES)
def _join_reshapes(node: Node, ctx: Context) -> None:
    inner = node.inputs[0] if node.is_well_formed and not node.can_be_fed else None
    if inner is None or inner.node.op not in ops.RESHAPES | ops.REDUCTIONS or not inner.sole_reader:
        return
    x, dims, b = inner.node.inputs[0], ctx.dims(node.outputs[0]), Builder(node)
    if dims is None or x.is_ref:
        return
    if inner.node.op in ops.REDUCTIONS:
        if not inner.node.attrs["keep_dims"] and dims == _kept_dims(inner.node, ctx):
            kept = getattr(b, inner.node.op)(*inner.node.inputs, keep_dims=True)
            node.graph.replace(node, kept)
    elif dims == ctx.dims(x):
        node.forward(x)
    elif node.op == "Reshape" and _ignores_input_shape(node.inputs[1], ctx):
        node.forward(b.Reshape(x, node.inputs[1]))
    elif _can_be_built(dims, node):
        node.forward(b.reshape(x, dims))


def _kept_dims(reduction: Node, ctx: Context) -> tuple[int | Dim, ...] | None:
    axes, dims = ctx.axes(reduction), ctx.dims(reduction.inputs[0])
    if axes is None or dims is None:
        return None
    return tuple(1 if axes.forward(0, axis) is None else size for axis, size in enumerate(dims))


def _ignores_input_shape(target: Value, ctx: Context) -> bool:
    """Beside a size of 0, what -1 stands for depends on the axes of the input."""
    sizes = ctx.sizes(target)
    if sizes is None or any(isinstance(size, Dim) and size.may_be_negative for size in sizes):
        return False
    return -1 not in sizes or all(isinstance(size, int) and size for size in sizes)


def _can_be_built(dims: tuple[int | Dim, ...], node: Node) -> bool:
    """Whether the target of a Reshape in the place of two nodes costs no more than theirs."""
    unknown = [size for size in dims if isinstance(size, Dim)]
    if len(unknown) <= 1 and 0 not in dims:
        return True
    going = (node.inputs[0], node.outputs[0])
    return node.op == "Reshape" and not any(t in going for size in unknown for t in size.tensors)


@rule("Pack")
def _repack(node: Node, ctx: Context) -> None:
    match node.inputs:
        case [Value(Node("Unpack", [x]) as unpack), *_] if node.inputs == unpack.outputs:
            is_plain = not (unpack.can_be_fed or x.is_ref)
            if is_plain and node.attrs["axis"] == unpack.attrs["axis"]:
                node.forward(x)


@rule("Transpose")
def _join_transposes(node: Node, ctx: Context) -> None:
    match node.inputs:
        case [Value(Node("Transpose", [x, first])) as inner, second] if (
            inner.sole_reader and not x.is_ref
        ):
            if (
                (before := _order(first))
                and (after := _order(second))
                and len(before) == len(after)
            ):
                node.forward(_transposed(Builder(node), x, [before[axis] for axis in after]))


@rule("MatMul", "BatchMatMulV2")
def _absorb_transpose(node: Node, ctx: Context) -> None:
    """A Transpose is fastest if it leaves the last axis in place."""
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    for slot, (operand, flag) in enumerate(zip(node.inputs, flags, strict=False)):
        if operand.node.op == "Transpose" and operand.sole_reader and _is_float(node):
            x, order = operand.node.inputs[0], _order(operand.node.inputs[1])
            if len(order) > 1 and order[-2] == len(order) - 1:
                b, inputs = Builder(node), list(node.inputs)
                inputs[slot] = _transposed(b, x, [*order[:-2], order[-1], order[-2]])
                attrs = {**node.attrs, flag: not node.attrs[flag]}
                node.graph.replace(node, getattr(b, node.op)(*inputs, **attrs))
                return


@rule("BatchMatMulV2")
def _unstack_weights(node: Node, ctx: Context) -> None:
    """A stack of one constant matrix is that matrix, which the product broadcasts."""
    match node.inputs:
        case [x, Value(Node("Pack" | "ExpandDims" | "Reshape", [matrix, *_]) as stack) as weights]:
            dims, tensor = ctx.shape(weights).dims or (), matrix.constant
            is_one = (
                tensor
                and len(tensor.shape) == 2
                and dims[::-1] == (*tensor.shape[::-1], *[1] * (len(dims) - 2))
            )
            if is_one and len(dims) <= (ctx.shape(x).rank or 0) and not stack.can_be_fed:
                node.graph.replace(node, Builder(node).BatchMatMulV2(x, matrix, **node.attrs))


def _order(value: Value) -> list[int]:
    """A constant permutation; empty for any other value."""
    order = list(value.literal) if isinstance(value.literal, tuple) else []
    return order if sorted(order) == list(range(len(order))) else []


def _transposed(b: Builder, x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else b.Transpose(x, order)

"""The pass that speeds up multi-head attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.attr_names import ANNOTATIONS
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array, Tensor
from graphrewrite.passes.fusion._einsums import batch_matmul_as_matmul, einsum_as_matmul
from graphrewrite.pipeline.base import GraphPass, Guarantee
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import Rules, rule

_MAX_SHAPE_DEPTH = 6  # How far two computations of a shape are compared.


@dataclass(frozen=True, kw_only=True)
class FuseAttention(GraphPass):
    """Runs multi-head attention in fewer and larger matrix products.

    A float32 Einsum or BatchMatMul with constant weights becomes a MatMul and BiasAdd, and an
    Einsum of two stacks of matrices a BatchMatMulV2. The constant factor on the queries or the
    scores goes into the query's weights. Projections of one input that are split into heads in the
    same way, such as query, key and value, become one MatMul and one Transpose. Masks stay as they
    are, and lengths may be unknown.

    Freeze the variables first.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        # In this order, since a merged projection no longer belongs to the query alone.
        Rules([einsum_as_matmul, batch_matmul_as_matmul, _add_bias_to_rows]).run(graph, ctx)
        Rules([_fold_scale]).run(graph, ctx)
        Rules([_merge_projections]).run(graph, ctx)


@dataclass(frozen=True)
class _Dense:
    """`rows @ kernel + bias`, which nothing but one chain of nodes reads."""

    rows: Value
    kernel: Tensor
    bias: Tensor | None

    @staticmethod
    def of(value: Value) -> _Dense | None:
        bias = None
        match value:
            case Value(Node("BiasAdd", [product, added]), is_exclusive=True) if added.constant:
                value, bias = product, added.constant
        match value:
            case Value(
                Node("MatMul", [rows, weights], attrs={"transpose_a": False, "transpose_b": False}),
                is_exclusive=True,
                dtype=DType.FLOAT32,
            ) if weights.constant and len(weights.constant.shape) == 2:
                return _Dense(rows, weights.constant, bias)
        return None

    def bias_array(self) -> Array:
        return self.bias.numpy() if self.bias else np.zeros(self.kernel.shape[1], np.float32)


def _dense(b: Builder, rows: Value, kernel: Array, bias: Array) -> Value:
    product: Value = b.MatMul(rows, b.constant(kernel, name="kernel"))
    return b.BiasAdd(product, b.constant(bias, name="bias")) if bias.any() else product


@rule(*op_families.ADDS, "BiasAdd", guarantee="inference")
def _add_bias_to_rows(node: Node, ctx: Context) -> None:
    """Moves a bias up to the MatMul whose reshaped result it is added to."""
    x, added = node.inputs if node.inputs[1].constant else reversed(node.inputs)
    product = x
    while product.node.op == "Reshape" and product.is_exclusive:
        product = product.node.inputs[0]
    if product is x or product.node.op != "MatMul" or not (dense := _Dense.of(product)):
        return
    if not added.constant or node.can_be_fed or node.attrs.get("data_format", "NHWC") != "NHWC":
        return
    dims, width = ctx.shape(x).dims or (), dense.kernel.shape[1]
    # The last axes that one row of the product is spread over.
    tails = ([size or 0 for size in dims[start:]] for start in range(len(dims)))
    row = next((tail for tail in tails if math.prod(tail) == width), None)
    shape = added.constant.shape
    if row is None or len(shape) > len(dims):
        return
    full = [1] * (len(dims) - len(row)) + row
    if all(size in (1, wanted) for size, wanted in zip(shape[::-1], full[::-1], strict=False)):
        bias = np.broadcast_to(added.constant.numpy(), full).ravel()
        product.redirect(Builder(product.node).BiasAdd(product, bias))
        _forward(node, x)


@rule("Mul", "RealDiv", guarantee="inference")
def _fold_scale(node: Node, ctx: Context) -> None:
    if node.can_be_fed:
        return
    x, factor = node.inputs
    if node.op == "Mul" and x.constant:
        x, factor = factor, x
    if not factor.constant or factor.constant.shape or factor.dtype is not DType.FLOAT32:
        return
    scale = float(factor.constant.numpy())
    if not 1e-4 < abs(scale) < 1e4:  # An extreme factor could overflow in the weights.
        return
    scale = scale if node.op == "Mul" else 1 / scale
    # Each of these ops is linear in its first input.
    source, linear = x, {"Reshape", "Identity", "Transpose", *op_families.BATCH_MATMULS}
    while source.node.op in linear and source.is_exclusive and source.use_count == 1:
        source = source.node.inputs[0]
    if source is not x.source and (dense := _Dense.of(source)):
        b = Builder(source.node)
        scaled = _dense(b, dense.rows, dense.kernel.numpy() * scale, dense.bias_array() * scale)
        node.graph.replace(source.node, scaled)
        _forward(node, x)
        ctx.count("scales folded")


def _forward(node: Node, value: Value) -> None:
    """Makes a node an Identity of a value, which keeps its name and its control edges."""
    producers = node.producers
    node.become("Identity", [value])
    node.graph.remove_unused(producers)


@dataclass(frozen=True)
class _Heads:
    """`transpose(reshape(dense, shape), order)`."""

    transpose: Node
    order: list[int]
    shape: Value
    dense: _Dense

    @staticmethod
    def of(transpose: Node, ctx: Context) -> _Heads | None:
        heads, order = transpose.inputs
        x, shapes = heads, []
        while x.node.op in ("Reshape", "Identity") and x.is_exclusive:
            x, *shape = x.node.inputs
            shapes += shape
        if transpose.can_be_fed or not order.constant:
            return None
        if not shapes or shapes[0].dtype is not DType.INT32:
            return None
        dims = ctx.shape(heads).dims or ()
        if not (dense := _Dense.of(x)) or len(dims) < 3 or order.constant.size != len(dims):
            return None
        if (dims[-2] or 0) * (dims[-1] or 0) != dense.kernel.shape[1]:
            return None
        axes = [axis % len(dims) for axis in order.constant.numpy().tolist()]
        return _Heads(transpose, axes, shapes[0], dense)

    def can_merge_with(self, other: _Heads) -> bool:
        return (
            self.order == other.order
            and self.dense.kernel.shape == other.dense.kernel.shape
            and self.transpose.device == other.transpose.device
            and _are_equal(self.dense.rows, other.dense.rows)
            and _are_equal(self.shape, other.shape)
        )


@rule("Transpose", guarantee="inference")
def _merge_projections(node: Node, ctx: Context) -> None:
    if (first := _Heads.of(node, ctx)) is None:
        return
    nearby = (_Heads.of(other, ctx) for other in _transposed_products(first.dense.rows))
    siblings = [other for other in nearby if other and first.can_merge_with(other)]
    if len(siblings) < 2:
        return
    if any(_is_ordered(sibling) for sibling in siblings):
        ctx.skip(node, "control edges order the projections that it would merge with")
        return

    b, count, axis = Builder(node), len(siblings), len(first.order) - 2
    kernel = np.hstack([sibling.dense.kernel.numpy() for sibling in siblings])
    bias = np.hstack([sibling.dense.bias_array() for sibling in siblings])
    # The new axis goes before that of the heads, and then to the front, where Unpack needs no copy.
    leading, trailing = b.SplitV(first.shape, [axis, 2], 0, num_split=2)
    shape = b.ConcatV2([leading, [count], trailing], 0)
    stacked = b.Reshape(_dense(b, first.dense.rows, kernel, bias), shape)
    order = [axis, *(old + (old >= axis) for old in first.order)]
    parts = b.Unpack(b.Transpose(stacked, order), num=count)
    for sibling, part in zip(siblings, parts, strict=True):
        _forward(sibling.transpose, part)
    ctx.count("projections merged", count)


def _is_ordered(heads: _Heads) -> bool:
    node = heads.transpose
    while not node.control_inputs and node.op != "MatMul":
        node = node.inputs[0].node
    return bool(node.control_inputs)


def _transposed_products(rows: Value) -> Iterator[Node]:
    """The Transpose nodes that follow a product of `rows`, or of another reshaping of its input."""
    x = rows.node.inputs[0] if rows.node.op == "Reshape" else rows
    values = [x]
    for value in values:
        for node in (node for node, slot in value.uses if slot == 0):
            if node.op == "Transpose":
                yield node
            elif node.op in ("Reshape", "Identity", "MatMul", "BiasAdd"):
                values += node.outputs


def _are_equal(x: Value, y: Value, depth: int = _MAX_SHAPE_DEPTH) -> bool:
    """Whether two values are computed in the same way from the same values."""
    x, y = x.source, y.source
    if x is y:
        return True
    if x.constant and y.constant:
        is_alike = (x.dtype, x.constant.shape) == (y.dtype, y.constant.shape)
        return is_alike and np.array_equal(x.constant.numpy(), y.constant.numpy())
    ours, theirs = x.node, y.node
    if not depth or (ours.op, x.index, len(ours.inputs)) != (
        theirs.op,
        y.index,
        len(theirs.inputs),
    ):
        return False
    if any(not node.is_pure or node.can_be_fed or not node.inputs for node in (ours, theirs)):
        return False
    names = {*ours.attrs, *theirs.attrs} - ANNOTATIONS
    return all(ours.attrs.get(name) == theirs.attrs.get(name) for name in names) and all(
        _are_equal(a, b, depth - 1) for a, b in zip(ours.inputs, theirs.inputs, strict=True)
    )

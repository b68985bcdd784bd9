"""Writes an Einsum, or a batched product with one matrix, as the simplest matrix product."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from graphrewrite import Builder, Context, DType, Node, Value, ops, rule

Labels = Sequence[Hashable]


@rule("Einsum", guarantee="inference")
def einsum_as_matmul(node: Node, ctx: Context) -> None:
    if len(node.inputs) != 2 or node.outputs[0].dtype is not DType.FLOAT32:
        return
    axes = ctx.require(
        ctx.axes(node), "it takes a diagonal, or the rank of an operand is not known"
    )
    (left, right), (result,) = axes.inputs, axes.outputs
    ctx.require(
        set(left) ^ set(right) <= set(result), "it sums over an axis that only one operand has"
    )
    operands = sorted(
        zip(node.inputs, axes.inputs, strict=True), key=lambda pair: bool(pair[0].constant)
    )
    if operands[1][0].constant and not set(left) & set(right) & set(result):
        _as_dense(node, *operands[0], *operands[1], result, ctx)
    else:
        _as_batch_matmul(node, *operands[0], *operands[1], result, ctx)
    ctx.count("Einsums")


@rule(*ops.BATCH_MATMULS, guarantee="inference")
def batch_matmul_as_matmul(node: Node, ctx: Context) -> None:
    """Keras 3 writes its projections this way where it knows the length of the sequence."""
    match node:
        case Node(_, [x, w], attrs={"adj_x": False}) if w.constant and len(w.constant.shape) == 2:
            is_float = {x.dtype, w.dtype, node.outputs[0].dtype} == {DType.FLOAT32}
            if is_float and (axes := ctx.axes(node)):
                _as_dense(node, x, axes.inputs[0], w, axes.inputs[1], axes.outputs[0], ctx)
                ctx.count("batched products")


def _as_dense(
    node: Node, x: Value, data: Labels, w: Value, labels: Labels, result: Labels, ctx: Context
) -> None:
    """Writes `reshape(reshape(x, [rows, k]) @ w)`."""
    weights = ctx.require(w.constant, "its weights are not constant")
    count = sum(label not in labels for label in data)
    inner, columns = data[count:], result[count:]
    is_dense = bool(inner and weights.size) and data[:count] == result[:count]
    ctx.require(
        is_dense and set(inner) <= set(labels),
        "it is no product of the last axes of an input with weights",
    )
    sizes = dict(zip(labels, weights.shape, strict=True))
    dims = ctx.dims(x) or ()
    ctx.require(
        dims[count:] == tuple(map(sizes.get, inner)),
        "the sizes of the axes that it sums over are not known",
    )
    height = math.prod(sizes[label] for label in inner)

    b, order = Builder(node), _order(labels, [*inner, *columns])
    flat = b.Reshape(x, [-1, height])
    if len(inner) == len(columns) == 1:  # They may be an embedding too, and stay shared with it.
        product = b.MatMul(flat, w, transpose_b=order != [0, 1])
    else:
        matrix = weights.numpy().transpose(order).reshape(height, -1)
        product = b.MatMul(flat, b.constant(matrix, name="kernel"))
    node.graph.replace(node, b.reshape(product, [*dims[:count], *(sizes[c] for c in columns)]))


def _as_batch_matmul(
    node: Node, x: Value, left: Labels, y: Value, right: Labels, result: Labels, ctx: Context
) -> None:
    batch = [label for label in result if label in left and label in right]
    outer = [label for label in result if label not in batch]
    if outer and outer[0] in right:
        x, left, y, right = y, right, x, left
    inner = [label for label in left if label not in result]
    is_product = len(inner) == 1 and len(outer) == 2 and outer[0] in left and outer[1] in right
    ctx.require(
        is_product, "it is no product of two stacks of matrices, nor one with constant weights"
    )

    b = Builder(node)
    first, second = ([label for label in side if label not in batch] for side in (left, right))
    product = b.BatchMatMulV2(
        _transposed(b, x, _order(left, batch + first)),
        _transposed(b, y, _order(right, batch + second)),
        adj_x=first[:1] == inner,
        adj_y=second[1:] == inner,
    )
    node.graph.replace(node, _transposed(b, product, _order(batch + outer, result)))


def _order(labels: Labels, wanted: Labels) -> list[int]:
    return [labels.index(label) for label in wanted]


def _transposed(b: Builder, value: Value, order: Sequence[int]) -> Value:
    return value if list(order) == sorted(order) else b.Transpose(value, order)

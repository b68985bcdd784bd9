"""Writes an Einsum, or a batched product with one matrix, as the simplest matrix product."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import rule


@dataclass(frozen=True)
class _Operand:
    value: Value
    labels: str  # One for each axis. Those of an ellipsis are digits.
    dims: tuple[int | None, ...]

    def sizes(self, labels: str) -> list[int | None]:
        return [self.dims[self.labels.index(label)] for label in labels]


@rule("Einsum", guarantee="inference")
def einsum_as_matmul(node: Node, ctx: Context) -> None:
    if len(node.inputs) != 2 or node.outputs[0].dtype is not DType.FLOAT32:
        return
    x, y, result = _parse(node, ctx)
    if x.value.constant and not y.value.constant:
        x, y = y, x
    shared = [label for label in x.labels if label in y.labels]
    if y.value.constant and not any(label in result for label in shared):
        _as_dense(node, x, y, y.value.constant, result)
    else:
        _as_batch_matmul(node, x, y, result)
    ctx.count("Einsums")


@rule(*op_families.BATCH_MATMULS, guarantee="inference")
def batch_matmul_as_matmul(node: Node, ctx: Context) -> None:
    """Keras 3 writes its projections this way where it knows the length of the sequence."""
    x, w = node.inputs
    if not w.constant or len(w.constant.shape) != 2 or node.attrs["adj_x"]:
        return
    dims = ctx.shape(x).dims or ()
    if {x.dtype, w.dtype, node.outputs[0].dtype} == {DType.FLOAT32} and 2 <= len(dims) <= 10:
        rows = string.digits[: len(dims) - 1]
        weights = _Operand(w, "nk" if node.attrs["adj_y"] else "kn", w.constant.shape)
        _as_dense(node, _Operand(x, rows + "k", dims), weights, w.constant, rows + "n")
        ctx.count("batched products")


def _parse(node: Node, ctx: Context) -> tuple[_Operand, _Operand, str]:
    given, _, result = node.attrs["equation"].partition("->")
    operands, ellipses = [], set()
    for value, labels in zip(node.inputs, given.split(","), strict=False):
        if (dims := ctx.shape(value).dims) is None:
            raise EditError("the rank of an operand is not known")
        if "..." in labels:
            ellipses.add(ellipsis := string.digits[: max(len(dims) - len(labels) + 3, 0)])
            labels, result = labels.replace("...", ellipsis), result.replace("...", ellipsis)
        operands.append(_Operand(value, labels, dims))
    if len(ellipses) > 1:
        raise EditError("it broadcasts operands of different ranks")
    if len(operands) != 2 or any(len(set(x.labels)) != len(x.dims) for x in operands):
        raise EditError("it takes a diagonal, or its equation does not fit its operands")
    x, y = operands
    if not set(x.labels) ^ set(y.labels) <= set(result) <= set(x.labels + y.labels):
        raise EditError("it sums over an axis that only one operand has")
    return x, y, result


def _as_dense(node: Node, x: _Operand, w: _Operand, weights: Tensor, result: str) -> None:
    """Writes `reshape(reshape(x, [rows, k]) @ w)`."""
    inner = "".join(label for label in x.labels if label in w.labels)
    rows = x.labels[: len(x.labels) - len(inner)]
    if not inner or x.labels != rows + inner or not result.startswith(rows) or not weights.size:
        raise EditError("it is no product of the last axes of an input with weights")
    if x.sizes(inner) != w.sizes(inner):
        raise EditError("the sizes of the axes that it sums over are not known")
    columns = result[len(rows) :]
    sizes = [size or 0 for size in w.sizes(columns)]
    height, width = weights.size // math.prod(sizes), math.prod(sizes)

    b = Builder(node)
    flat = b.Reshape(x.value, [-1, height])
    if len(inner) == len(columns) == 1:  # They may be an embedding too, and stay shared with it.
        product = b.MatMul(flat, w.value, transpose_b=w.labels != inner + columns)
    else:
        matrix = weights.numpy().transpose(_order(w.labels, inner + columns))
        product = b.MatMul(flat, b.constant(matrix.reshape(height, width), name="kernel"))
    leading = b.Slice(b.Shape(x.value), [0], [len(rows)])
    shape = b.ConcatV2([leading, np.array(sizes, np.int32)], 0)
    node.graph.replace(node, b.Reshape(product, shape))


def _as_batch_matmul(node: Node, x: _Operand, y: _Operand, result: str) -> None:
    batch = "".join(label for label in result if label in x.labels and label in y.labels)
    outer = "".join(label for label in result if label not in batch)
    if outer[:1] in y.labels:
        x, y = y, x
    inner = "".join(label for label in x.labels if label not in result)
    if len(inner) != 1 or len(outer) != 2 or outer[1] not in y.labels or outer[0] not in x.labels:
        raise EditError("it is no product of two stacks of matrices, nor one with constant weights")

    b = Builder(node)
    left, right = ("".join(c for c in side.labels if c not in batch) for side in (x, y))
    product = b.BatchMatMulV2(
        _transposed(b, x.value, _order(x.labels, batch + left)),
        _transposed(b, y.value, _order(y.labels, batch + right)),
        adj_x=left[0] == inner,
        adj_y=right[1] == inner,
    )
    node.graph.replace(node, _transposed(b, product, _order(batch + outer, result)))


def _order(labels: str, wanted: str) -> list[int]:
    return [labels.index(label) for label in wanted]


def _transposed(b: Builder, value: Value, order: Sequence[int]) -> Value:
    return value if list(order) == sorted(order) else b.Transpose(value, order)

"""Moves the constant factor of an attention's scores into the weights of a projection."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, ops, rule

_MAX_FACTOR = 1e4  # A more extreme one could overflow or vanish in the weights.
_MAX_STEPS = 16


@rule("Mul", "RealDiv", guarantee="inference")
def fold_scale(node: Node, ctx: Context) -> None:
    if not (scale := as_scale(node)) or not _is_private(scale[0]):
        return
    x, factor = scale
    for dense, factors in _dense_layers(x, np.array(factor), _MAX_STEPS, ctx):
        if form := ctx.linear(dense):
            scaled = Builder(dense.node).linear(form * np.ravel(factors))
            node.forward(x)
            dense.node.forward(scaled)
            ctx.count("scales folded")
            return


def as_scale(node: Node) -> tuple[Value, float] | None:
    """The operand of a node that multiplies a float32 tensor by a number, and that number."""
    if node.op not in ("Mul", "RealDiv") or node.can_be_fed or not node.is_well_formed:
        return None
    x, y = node.inputs[:: -1 if node.op == "Mul" and node.inputs[0].constant else 1]
    if x.dtype is not DType.FLOAT32 or not isinstance(number := y.literal, float):
        return None
    is_moderate = 1 / _MAX_FACTOR < abs(number) < _MAX_FACTOR
    return (x, number if node.op == "Mul" else 1 / number) if is_moderate else None


def _dense_layers(
    value: Value, factors: Any, steps: int, ctx: Context
) -> Iterator[tuple[Value, Any]]:
    """The results of dense layers that can take the factors of `value`, which broadcast to it.

    Each comes with one factor, or with one for each column.
    """
    node = value.node
    if not steps or not node.is_well_formed:
        return
    if _is_dense(value):
        yield from (
            [(value, factors)] if np.size(factors) == math.prod(np.shape(factors)[-1:]) else []
        )
        return
    for operand, before in _operands(value, factors, ctx):
        if node.op in ops.SELECTIONS or _is_private(operand):
            yield from _dense_layers(operand, before, steps - 1, ctx)


def _is_dense(value: Value) -> bool:
    match value.node:
        case Node("BiasAdd" | "AddV2", [product, bias]) if bias.constant and product.sole_reader:
            value = product
    return value.node.op == "MatMul" and value.node.inputs[1].constant is not None


def _operands(value: Value, factors: Any, ctx: Context) -> Iterator[tuple[Value, Any]]:
    """Each operand that `value` is linear in, with the factors that it would need."""
    node, is_uniform = value.node, not np.ndim(factors)
    if node.op in ops.IDENTITIES or (is_uniform and node.op in ops.RESHAPES | {"Transpose"}):
        yield node.inputs[0], factors
    elif is_uniform and node.op in ops.MATMULS:
        yield from ((operand, factors) for operand in node.inputs)
    elif node.op == "Transpose" and isinstance(order := node.inputs[1].literal, tuple):
        yield node.inputs[0], factors.transpose(np.argsort(order))
    elif node.op in ops.RESHAPES:
        yield from _before_reshape(value, factors, ctx)
    elif is_uniform and (part := ctx.selection(value)):
        yield from _before_selection(value, *part, factors, ctx)


def _before_reshape(value: Value, factors: Any, ctx: Context) -> Iterator[tuple[Value, Any]]:
    x, start = value.node.inputs[0], next(a for a, size in enumerate(factors.shape) if size > 1)
    new, old = ([size or 0 for size in ctx.shape(v).dims or ()] for v in (value, x))
    for end in reversed(range(start + 1)):
        for axis in range(len(old)):
            if math.prod(old[axis:]) == math.prod(new[end:]) > 0:
                row = np.broadcast_to(factors, [1] * end + new[end:])
                yield x, row.reshape([1] * axis + old[axis:])
                return


def _before_selection(
    value: Value, whole: Value, index: tuple[Any, ...], factor: Any, ctx: Context
) -> Iterator[tuple[Value, Any]]:
    """One part of a packed projection takes the factor, if no other part overlaps it."""
    parts = [
        part
        for reader in whole.consumers
        if reader.op not in ops.SHAPE_READERS
        for part in reader.outputs
    ]
    selections = [ctx.selection(part) for part in parts]
    indices = [tuple(e for e in found[1] if e is not None) for found in selections if found]
    if len(indices) < len(parts) or whole.node.named_by or len(whole.node.outputs) > 1:
        return
    is_cut = [
        any(entry != slice(None) for entry in entries) for entries in zip(*indices, strict=True)
    ]
    sizes = [
        (size or 0) if cut else 1
        for size, cut in zip(ctx.shape(whole).dims or (), is_cut, strict=True)
    ]
    readers, factors = np.zeros(sizes), np.ones(sizes)
    if readers.size > 1:
        for each in indices:
            readers[each] += 1
        factors[indices[parts.index(value)]] = factor
        yield from [(whole, factors)] if (readers[indices[parts.index(value)]] == 1).all() else []


def _is_private(value: Value) -> bool:
    """Whether one edge reads its elements, and nothing else can see them."""
    reads = sum(node.op not in ops.SHAPE_READERS for node, _ in value.uses)
    return reads == 1 and value.node.is_pure and not (value.node.named_by or value.node.can_be_fed)

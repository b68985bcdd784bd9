"""With oneDNN, a product and the addition after it run as one kernel, which does not broadcast the
product: a MatMul with a bias, and a BatchMatMulV2 with a scale and a mask."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.workarounds.chains import SCALES, only_uses


def separate_broadcast_products(graph: Graph, ctx: Context) -> None:
    uses = [
        *(use for node in graph.find("MatMul") for use in _biases_with_more_axes(node, ctx)),
        *(use for node in graph.find("BatchMatMulV2") for use in _larger_masks(node, ctx)),
    ]
    for total, slot in uses:
        total.set_input(slot, opaque(total.inputs[slot], f"{total.name}/product"))


def _biases_with_more_axes(product: Node, ctx: Context) -> Iterator[tuple[Node, int]]:
    for total, slot in only_uses(product.outputs[0]):
        if total.op in ops.ADDS:
            dims = ctx.shape(total.inputs[1 - slot]).dims or ()
            is_bias = len(dims) > 2 and set(dims[:-1]) == {1}
            if is_bias and ctx.shape(total.inputs[slot]).rank == 2:
                yield total, slot


def _larger_masks(product: Node, ctx: Context) -> Iterator[tuple[Node, int]]:
    is_scaled = any(value.source.node.op in SCALES for value in product.inputs)
    for reader, slot in only_uses(product.outputs[0]):
        is_scaled = is_scaled or reader.op in SCALES
        is_fused = is_scaled and reader.op in ops.ADDS
        if is_fused and _may_grow(reader.inputs[slot], reader.inputs[1 - slot], ctx):
            yield reader, slot


def _may_grow(scores: Value, addend: Value, ctx: Context) -> bool:
    ours, theirs = ctx.dims(scores), ctx.dims(addend)
    if any(dims is not None and len(dims) != 4 for dims in (ours, theirs)):
        return False
    if ours is None or theirs is None:
        return True
    pairs = zip(ours, theirs, strict=True)
    return any(new not in (1, old) and (old == 1 or not isinstance(old, int)) for old, new in pairs)

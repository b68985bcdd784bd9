"""With oneDNN, a BatchMatMulV2, a scale and an AddV2 run as one kernel, which does not broadcast
the product."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.context import Context

# Grappler may turn the others into a Mul, or drop them.
_SCALES = frozenset({"Mul", "RealDiv", "Div"})
_IDLE = ops.PASS_THROUGH | {"Cast", "Reshape"}


def separate_broadcast_products(graph: Graph, ctx: Context) -> None:
    products = graph.find("BatchMatMulV2")
    for total, slot in [use for node in products for use in _scaled_into_sums(node)]:
        scores, addend = total.inputs[slot], total.inputs[1 - slot]
        if _may_grow(scores, addend, ctx):
            total.set_input(slot, opaque(scores, f"{total.name}/product"))


def _scaled_into_sums(product: Node) -> Iterator[tuple[Node, int]]:
    is_scaled = any(value.source.node.op in _SCALES for value in product.inputs)
    value = product.outputs[0]
    while value.use_count == 1:
        ((reader, slot),) = value.uses
        if reader.op in ops.ADDS and is_scaled and reader.is_well_formed:
            yield reader, slot
        if reader.op not in _SCALES | _IDLE or reader.attrs.get(KEPT_BY_GRAPPLER):
            return
        value, is_scaled = reader.outputs[0], is_scaled or reader.op in _SCALES


def _may_grow(scores: Value, addend: Value, ctx: Context) -> bool:
    ours, theirs = ctx.dims(scores), ctx.dims(addend)
    if any(dims is not None and len(dims) != 4 for dims in (ours, theirs)):
        return False
    if ours is None or theirs is None:
        return True
    pairs = zip(ours, theirs, strict=True)
    return any(new not in (1, old) and (old == 1 or not isinstance(old, int)) for old, new in pairs)

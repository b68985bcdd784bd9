"""To bring constants together, Grappler swaps operands of a BiasAdd and of an addition beside it.

It does so if they have one rank. But only the addition broadcasts a last axis of 1, so the BiasAdd
then fails.
"""

from __future__ import annotations

import itertools

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.context import Context


def hide_broadcast_addends(graph: Graph, ctx: Context) -> None:
    for total in graph.find(*ops.ADDS, "BiasAdd") if any(graph.find("BiasAdd")) else ():
        for inner, constant in itertools.permutations(total.inputs, 2):
            is_exposed = constant.constant and not constant.node.attrs.get(KEPT_BY_GRAPPLER)
            if is_exposed and _would_fail(total, inner.source.node, constant, ctx):
                hidden = opaque(constant, f"{total.name}/addend")
                total.set_input(total.inputs.index(constant), hidden)


def _would_fail(total: Node, inner: Node, constant: Value, ctx: Context) -> bool:
    dims = ctx.shape(constant).dims
    if total.op == "BiasAdd":
        vectors = (x for x in inner.inputs if inner.op in ops.ADDS and not x.constant)
        return dims != (1,) and any(ctx.shape(x).dims in ((1,), (None,)) for x in vectors)
    if inner.op != "BiasAdd" or not dims or dims[-1] != 1 or not inner.is_well_formed:
        return False
    x, bias = inner.inputs
    is_swapped = not bias.constant if len(dims) == 1 else ctx.shape(x).rank in (len(dims), None)
    return is_swapped and ctx.shape(bias).dims != (1,)

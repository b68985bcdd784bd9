"""Grappler joins two Reshapes, also across unary ops.

But on an empty batch, a -1 beside the batch size stands for what the input's other axes leave.
"""

from __future__ import annotations

from collections.abc import Set

from graphrewrite import ops
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.dims import Dim
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.context import Context

_KEEPS_SHAPE = ops.ELEMENTWISE | ops.PASS_THROUGH


def keep_inferred_sizes(graph: Graph, edited: Set[Node], ctx: Context) -> None:
    for reshape in graph.find("Reshape"):
        if not reshape.is_well_formed or reshape.inputs[1].constant:
            continue
        chain = ancestors(reshape.producers[:1], _behind_unary_op)
        is_joined = any(node.op == "Reshape" for node in chain)
        if is_joined and not edited.isdisjoint([reshape, *chain]):
            sizes = ctx.sizes(reshape.inputs[1]) or ()
            if -1 in sizes and any(isinstance(size, Dim) for size in sizes):
                _name_size_or_separate(reshape, ctx)


def _behind_unary_op(node: Node) -> list[Node]:
    is_unary = node.op in _KEEPS_SHAPE and len(node.inputs) == 1
    return [node.inputs[0].node] if is_unary and not node.attrs.get(KEPT_BY_GRAPPLER) else []


def _name_size_or_separate(reshape: Node, ctx: Context) -> None:
    (x, target), dims = reshape.inputs, ctx.dims(reshape.outputs[0])
    sources = [t for size in dims or () if isinstance(size, Dim) for t in size.tensors]
    is_plain = not (reshape.graph.has_v1_control_flow or target.node.can_be_fed)
    if dims and is_plain and reshape.outputs[0] not in sources:
        named = Builder(reshape).reshape(x, dims)
        ctx.keep_effects(reshape, [target], [named])
        reshape.graph.replace(reshape, named, ignoring=[target])
    else:
        reshape.set_input(0, opaque(x, f"{reshape.name}/axes"))

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Function, Graph, GraphPass, Guarantee, Node, ops
from graphrewrite.ir.core.calls import call_of


@dataclass(frozen=True, kw_only=True)
class RemoveBatching(GraphPass):
    """Makes each `BatchFunction` a plain call, so that no request waits for others.

    Run it where the server batches, or where calls come one at a time. A function that is written
    for the padded size of its batches stays as it is.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in list(graph.find(ops.BATCH_FUNCTION)):
            with ctx.attempt(node):
                function = ctx.model.functions.get(node.attrs["f"].name)
                function = ctx.require(function, "its function is missing")
                ctx.require(not _needs_padding(node, function), "its function takes one batch size")
                op, attrs = call_of(function)
                node.become(op, node.inputs, attrs=attrs | {"f": node.attrs["f"]})


def _needs_padding(node: Node, function: Function) -> bool:
    batches = function.arguments[: len(node.attrs["Tin"])]
    is_fixed = any(value.shape.dims and value.shape.dims[0] for value in batches)
    return is_fixed and bool(node.attrs["allowed_batch_sizes"])

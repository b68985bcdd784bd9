from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Builder, Context, Graph, GraphPass


@dataclass(frozen=True, kw_only=True)
class DeclareLookupShapes(GraphPass):
    """tf2onnx loses the rank of a lookup's result, and needs it for what follows."""

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("LookupTableFindV2"):
            (result,) = node.outputs
            is_declared = all(reader.op == "EnsureShape" for reader in result.consumers)
            if not is_declared and (shape := ctx.shape(result)).rank is not None:
                with ctx.attempt(node):
                    result.redirect(Builder(node).EnsureShape(result, shape=shape))

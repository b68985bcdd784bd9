from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Graph, GraphPass, Shape


@dataclass(frozen=True, kw_only=True)
class UpgradePlaceholders(GraphPass):
    """In an old GraphDef an empty shape means any. Converters would see a scalar."""

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("Placeholder"):
            if node.outputs[0].shape.rank is None and node.attrs["shape"].rank == 0:
                node.attrs["shape"] = Shape()
                ctx.count("placeholders")

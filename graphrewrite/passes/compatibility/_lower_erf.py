from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.ir.core.graph import Graph
from graphrewrite.passes.compatibility._formulas import spell_out
from graphrewrite.passes.compatibility._gelu import is_fused_gelu, respell_gelu
from graphrewrite.pipeline.base import GraphPass, Guarantee
from graphrewrite.pipeline.context import Context


@dataclass(frozen=True, kw_only=True)
class LowerErf(GraphPass):
    """TFLite has Erf only inside a GELU. ONNX has the op, so `lower_uncommon_ops` leaves it."""

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("Erf"):
            with ctx.attempt(node):
                if not is_fused_gelu(node) and not respell_gelu(node):
                    graph.replace(node, spell_out(node))

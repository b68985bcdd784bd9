from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee
from graphrewrite.passes.compatibility._formulas import spell_out
from graphrewrite.passes.compatibility._gelu import is_fused_gelu, respell_gelu


@dataclass(frozen=True, kw_only=True)
class LowerErf(GraphPass):
    """TFLite has Erf only inside a GELU. ONNX has the op, so `lower_uncommon_ops` leaves it."""

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("Erf"):
            with ctx.attempt(node):
                if not is_fused_gelu(node) and not respell_gelu(node, ctx):
                    graph.replace(node, spell_out(node))

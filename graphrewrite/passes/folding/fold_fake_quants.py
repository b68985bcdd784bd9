"""The pass that rounds the weights of a quantization-aware model once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee, ops
from graphrewrite.transforms.const_eval.evaluator import Evaluator


@dataclass(frozen=True, kw_only=True)
class FoldFakeQuants(GraphPass):
    """Replaces a FakeQuant or QuantizeAndDequantize of constant weights with its result.

    Those on activations stay. A converter that writes int8 needs the trained ranges, so give it the
    model from before this pass.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if nodes := list(graph.find(*ops.FAKE_QUANTS)):
            Evaluator(graph, ctx, also=ops.FAKE_QUANTS).fold(nodes)

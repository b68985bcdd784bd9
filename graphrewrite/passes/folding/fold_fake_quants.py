"""The pass that rounds the weights of a quantization-aware model once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee
from graphrewrite.transforms.const_eval.evaluator import Evaluator

_FAKE_QUANTS = (
    *(f"FakeQuantWithMinMax{ranges}" for ranges in ("Args", "Vars", "VarsPerChannel")),
    *(f"QuantizeAndDequantize{version}" for version in ("", "V2", "V3", "V4")),
)


@dataclass(frozen=True, kw_only=True)
class FoldFakeQuants(GraphPass):
    """Replaces a FakeQuant or QuantizeAndDequantize of constant weights with its result.

    Those on activations stay. A converter that writes int8 needs the trained ranges, so give it the
    model from before this pass.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if nodes := list(graph.find(*_FAKE_QUANTS)):
            Evaluator(graph, ctx, also=_FAKE_QUANTS).fold(nodes)

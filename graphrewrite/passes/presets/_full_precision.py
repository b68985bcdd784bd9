from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, DType, Guarantee, Model, ModelPass, ops
from graphrewrite.passes.precision.convert_precision import ConvertPrecision


@dataclass(frozen=True, kw_only=True)
class WidenMixedPrecision(ModelPass):
    """Computes in float32 if the model computes in a 16-bit type that the target has no kernel for.

    Weights that are only stored in such a type are no reason to.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    keep_float16: bool

    def run(self, model: Model, ctx: Context) -> None:
        lacking = (DType.BFLOAT16,) if self.keep_float16 else (DType.BFLOAT16, DType.FLOAT16)
        arithmetic = (ops.CONTRACTIONS | ops.SUMS | ops.ELEMENTWISE) - {"Cast"}
        nodes = (node for graph in model.graphs for node in graph.find(*arithmetic))
        if any(node.outputs[0].dtype in lacking for node in nodes):
            ConvertPrecision(to="float32").run(model, ctx)

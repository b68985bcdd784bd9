from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.analysis.in_place_ops import needs_its_copies
from graphrewrite.ops import COPIES
from graphrewrite.passes.compatibility._formulas import FORMULAS, spell_out
from graphrewrite.passes.compatibility._gelu import respell_gelu

_RENAMED = {
    **dict.fromkeys((*COPIES, "GuaranteeConst", "PreventGradient"), "Identity"),
    "AccumulateNV2": "AddN",
    "Inv": "Reciprocal",
}
LOWERED_OPS = frozenset({*_RENAMED, *FORMULAS}) - {"Erf"}  # ONNX has that one.


@dataclass(frozen=True, kw_only=True)
class LowerUncommonOps(ModelPass):
    """Rewrites ops that converters lack in terms of ops that they have.

    It knows AccumulateNV2, ApproximateEqual, Cosh, DeepCopy, Erfc, EuclideanNorm, Expm1,
    GuaranteeConst, Inv, L2Loss, Log1p, MulNoNan, PreventGradient, Sinh, Snapshot, Tan, Xdivy,
    Xlog1py and Xlogy, on real numbers. Infinity and NaN come out as before, Expm1, Log1p and Sinh
    stay accurate near zero, and Erfc in its tail.

    A GELU in any order of factors or precision up to float32 gets the one spelling that TFLite
    fuses, with 1 + Erf in float32. That moves it by less than 2e-7, and makes it 0 below about
    -5.5. One that is scaled up, or read by an op such as Log that could tell, keeps its tail.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        keeps_copies = needs_its_copies(model)
        for node in (node for graph in model.graphs for node in graph.find(*LOWERED_OPS)):
            op = node.op
            with ctx.attempt(node):
                is_needed = op in COPIES and keeps_copies
                ctx.require(not is_needed, "a TF1 variable or an in-place op may need this copy")
                if op in _RENAMED:
                    node.op = _RENAMED[op]
                elif not (op == "Erfc" and respell_gelu(node, ctx)):
                    node.graph.replace(node, spell_out(node))
                ctx.count(op)

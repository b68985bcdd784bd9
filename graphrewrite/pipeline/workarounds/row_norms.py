"""With oneDNN, a FusedBatchNorm between Reshapes, with a product and a sum after it, runs as the
layer norm that Keras 2 writes in that way.

Nothing checks that it is one: that a row is the last axis, that its own scale and offset do
nothing, and that the factor and the addend are vectors along that axis.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.workarounds.chains import SCALES, only_uses


def separate_row_norms(graph: Graph, ctx: Context) -> None:
    for norm in graph.find("FusedBatchNormV3"):
        if not (norm.is_well_formed and norm.attrs["is_training"]):
            continue
        uses = list(only_uses(norm.outputs[0]))
        is_reshaped = any(reader.op == "Reshape" for reader, _ in uses)
        steps = [(reader, slot) for reader, slot in uses if reader.op in SCALES | ops.ADDS]
        is_fused = is_reshaped and len(steps) > 1 and steps[-1][0].op in ops.ADDS
        if is_fused and not _is_layer_norm(norm, steps, ctx):
            reader, slot = steps[0]
            reader.set_input(slot, opaque(reader.inputs[slot], f"{reader.name}/normalized"))


def _is_layer_norm(norm: Node, steps: list[tuple[Node, int]], ctx: Context) -> bool:
    rows, scale, offset, *_ = norm.inputs
    match ctx.shape(rows).dims, norm.attrs["data_format"]:
        case (1, _, int(width), 1), "NCHW" if scale.is_filled_with(1) and offset.is_filled_with(0):
            return all(
                ctx.shape(reader.inputs[1 - slot]).dims == (width,)
                and (ctx.shape(reader.inputs[slot]).dims or ())[-1:] == (width,)
                for reader, slot in steps
            )
    return False

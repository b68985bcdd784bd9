"""Marks layer norms and GELUs as ONNX ops."""

from __future__ import annotations

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, rule
from graphrewrite.passes.fusion import simplify_gelus as gelus
from graphrewrite.passes.fusion import simplify_layer_norms as norms
from graphrewrite.targets.onnx.markers import onnx_op

LAYER_NORM_OPSET = 17


@rule("Rsqrt", "Sqrt", "Pow", guarantee="inference")
def mark_layer_norm(root: Node, ctx: Context) -> None:
    if root.outputs[0].dtype is not DType.FLOAT32 or not norms.is_root_of_reduction(root):
        return
    norm = norms.last_match(root, norms.layer_norm, ctx)
    if not (norm and norm.axes == (-1,) and isinstance(norm["epsilon"], float)):
        return
    x, y = norm["x"], norm.value
    width = ctx.require((ctx.shape(x).dims or [0])[-1] or None, "its width is not known")
    ctx.require(ctx.shape(x) == ctx.shape(y), "its scale or offset adds axes")
    b = Builder(y.node)
    gamma, beta = (
        b.constant(np.broadcast_to(np.ravel(norm[name]), width).astype(np.float32))
        for name in ("scale", "offset")
    )
    attrs = {"axis": -1, "epsilon": norm["epsilon"]}
    (result,) = onnx_op(b, "LayerNormalization", [x, gamma, beta], [ctx.shape(x)], **attrs)
    y.node.graph.replace(y.node, result)


@rule("Erf", "Erfc", "Tanh", "Sigmoid", guarantee="inference")
def mark_gelu(node: Node, ctx: Context) -> None:
    is_exact = node.op in ("Erf", "Erfc")
    if node.outputs[0].dtype is not DType.FLOAT32:
        return
    if not (is_exact or gelus.is_cubic(node.inputs[0], ctx)):
        return
    if gelu := gelus.find_gelu(node, ctx, 1e-5):
        x, y = gelu["x"], gelu.value
        b, approximate = Builder(y.node), "none" if is_exact else "tanh"
        result: Value = onnx_op(b, "Gelu", [x], [ctx.shape(x)], approximate=approximate)[0]
        y.node.graph.replace(
            y.node, result if gelus.is_unscaled(gelu) else b.Mul(result, gelu["scale"])
        )

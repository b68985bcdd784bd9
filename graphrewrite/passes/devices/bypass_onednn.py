from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Call, Context, DType, Guarantee, Model, ModelPass, Node, ancestors, ops
from graphrewrite.transforms import regions
from graphrewrite.transforms.cpu_limits import exceeded_limit

_LAYERS = ops.MATMULS | {"Conv2D", "DepthwiseConv2dNative"}
_BETWEEN_LAYERS = frozenset().union(
    *(ops.ELEMENTWISE, ops.MOVES, ops.REDUCTIONS, ops.POOLS, ops.BIAS_ADDS, ops.SHAPE_READERS),
    {"Identity", "Softmax"},
)
# TensorFlow's own kernels lack some ops for the other types.
_DTYPES = frozenset({DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL})


@dataclass(frozen=True, kw_only=True)
class BypassOnednn(ModelPass):
    """Has TensorFlow run layers with its own CPU kernels, also where oneDNN is on.

    oneDNN is faster on large tensors, but takes longer to start each kernel. A small convolutional
    model can answer one request twice as fast without it, and a batch several times more slowly. So
    measure: `tune` does. Unlike `TF_ENABLE_ONEDNN_OPTS=0`, it spares a server's other models.

    The float32 convolutions and products of the top graph, and the nodes between them, move into a
    function that is called by its name. TensorFlow does not look for oneDNN's ops in such a one.
    Run it after `serve(device='CPU')`.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        graph, outputs = model.graph, regions.outputs_by_signature(model)
        if graph.has_v1_control_flow:
            return ctx.skip(graph, "it has TF1 control flow; see raise_tf1_conds")
        ends = dict.fromkeys(node for own in outputs.values() for node in own)
        needed = ancestors(ends, regions.up_to_feeds)
        candidates = {node for node in needed if _has_plain_kernel(node, ctx)}
        candidates = {node for node in candidates if regions.can_move(node, is_output=node in ends)}
        for region in regions.regions_of(graph, candidates, outputs):
            if layers := [node for node in region if node.op in _LAYERS]:
                with ctx.attempt(layers[0]):
                    _call_by_name(regions.outline(region, "plain_kernels"))
                    ctx.count("layers", len(layers))
        return None


def _has_plain_kernel(node: Node, ctx: Context) -> bool:
    values = (*node.inputs, *node.outputs)
    return (
        node.op in _LAYERS | _BETWEEN_LAYERS
        and all(value.dtype in _DTYPES and not value.is_ref for value in values)
        and node.is_pure
        and ctx.is_local(node)
        and exceeded_limit(node, ctx.shape) is None
    )


def _call_by_name(node: Node) -> None:
    call = Call.of(node)
    assert call is not None
    (function,) = call.functions
    for inner in function:  # Placed ones would be fused into ops that only oneDNN has.
        inner.device = ""
    node.become(function.name, node.inputs)

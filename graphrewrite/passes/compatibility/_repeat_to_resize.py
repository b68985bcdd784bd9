from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Builder, Context, DType, Graph, GraphPass, Node, Rules, Value, rule


@dataclass(frozen=True, kw_only=True)
class RepeatToResize(GraphPass):
    """Keras 3 writes UpSampling2D as `tf.repeat`, whose Tile OpenCV cannot read."""

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_repeat_to_resize]).run(graph, ctx)


@rule("Reshape")
def _repeat_to_resize(node: Node, ctx: Context) -> None:
    match node.inputs[0].node:
        case Node("Tile", [Value(Node("ExpandDims", [x, new_axis])), counts]) as tile:
            if x.dtype is not DType.FLOAT32 or tile.can_be_fed or tile.inputs[0].node.can_be_fed:
                return
        case _:
            return
    match (
        ctx.shape(x, trust_batch_size=True).dims,
        ctx.elements(new_axis, trust_batch_size=True),
        ctx.elements(counts, trust_batch_size=True),
    ):
        case (batch, int(height), int(width), channels), (2,), (1, 1, int(times), 1, 1):
            height *= times
        case (batch, int(height), int(width), channels), (3,), (1, 1, 1, int(times), 1):
            width *= times
        case _:
            return
    result = ctx.shape(node.outputs[0], trust_batch_size=True).dims
    if channels and times and result == (batch, height, width, channels):
        resized = Builder(node).ResizeNearestNeighbor(x, [height, width], half_pixel_centers=True)
        ctx.keep_effects(node, node.inputs[1:], [resized])
        node.graph.replace(node, resized, ignoring=node.inputs[1:])

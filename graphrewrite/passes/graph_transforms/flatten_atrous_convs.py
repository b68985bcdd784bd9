from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    EditError,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ancestors,
    rule,
)
from graphrewrite.transforms.convolutions import is_channels_first, pad, same_padding


@dataclass(frozen=True, kw_only=True)
class FlattenAtrousConvs(GraphPass):
    """Turns SpaceToBatchND, a convolution and BatchToSpaceND into one with a larger filter.

    The filter gets zeros between its taps, so the result needs neither those two ops nor dilations,
    and does more work. It takes Conv2D and depthwise convolutions whose filter is constant.
    `fuse_dilated_convs` is the faster choice for a runtime that has dilations.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_flatten_atrous_conv]).run(graph, ctx)


@rule("BatchToSpaceND", guarantee="inference")
def _flatten_atrous_conv(node: Node, ctx: Context) -> None:
    result, same_block, crops = node.inputs
    match result.node:
        case Node(
            "Conv2D" | "DepthwiseConv2dNative", [Value(Node("SpaceToBatchND") as split), taps]
        ):
            conv, (image, block, pads) = result.node, split.inputs
        case _:
            return None
    rates = [rate or 0 for rate in ctx.elements(block) or ()]
    if len(rates) != 2 or min(rates) < 1 or list(ctx.elements(same_block) or ()) != rates:
        return ctx.skip(node, "its blocks are not those of the convolution's spatial axes")
    steps = {*conv.attrs["strides"], *conv.attrs["dilations"]}
    if conv.attrs["padding"] != "VALID" or steps != {1} or is_channels_first(conv):
        return ctx.skip(node, "its convolution pads, strides or dilates, or has its channels first")
    if taps.constant is None or not result.is_exclusive:
        return ctx.skip(node, "its filter varies, or another node reads its convolution")
    weights = taps.constant.numpy()
    window = [(size - 1) * rate + 1 for size, rate in zip(weights.shape, rates, strict=False)]
    spread = np.zeros([*window, *weights.shape[2:]], weights.dtype)
    spread[:: rates[0], :: rates[1]] = weights
    b = Builder(node)
    image, padding = _padded(b, image, pads, crops, window)
    node.graph.replace(node, getattr(b, conv.op)(image, spread, strides=[1] * 4, padding=padding))
    return None


def _padded(
    b: Builder, image: Value, pads: Value, crops: Value, window: list[int]
) -> tuple[Value, str]:
    """SpaceToBatchND pads up to whole blocks, and the crops take that away again."""
    if pads.constant is None or crops.constant is None:
        if not _pads_cover_crops(pads, crops):
            raise EditError("its padding varies, and is not that of `tf.nn.convolution`")
        return b.Pad(image, b.Pad(b.Sub(pads, crops), [[1, 1], [0, 0]])), "VALID"
    amounts = (pads.constant.numpy() - crops.constant.numpy()).reshape(-1).tolist()
    if min(amounts) < 0:
        raise EditError("it crops more than its SpaceToBatchND pads")
    if amounts == [amount for size in window for amount in same_padding(size)]:
        return image, "SAME"
    return pad(b, image, [0, 0, *amounts, 0, 0]), "VALID"


def _pads_cover_crops(pads: Value, crops: Value) -> bool:
    """Whether both come from one remainder, as `required_space_to_batch_paddings` computes them."""
    remainders = [{n for n in ancestors([v.node]) if n.op == "FloorMod"} for v in (pads, crops)]
    return bool(remainders[1]) and remainders[1] <= remainders[0]

"""Rewrites a convolution between SpaceToBatchND and BatchToSpaceND as one with dilations."""

from __future__ import annotations

from graphrewrite.errors import EditError
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import rule
from graphrewrite.transforms.convolutions import is_channels_first, pad, same_padding


@rule("BatchToSpaceND", guarantee="inference")
def fuse_dilated_conv(node: Node, ctx: Context) -> None:
    """Takes the 2-D and the 1-D spelling of `tf.nn.convolution`, with channels last."""
    result = node.inputs[0]
    match result.node:
        case Node("Squeeze", [Value(Node(_, [Value(Node("ExpandDims", [x, axis])), _]) as conv)]):
            squeezed = [each % 4 for each in result.node.attrs["squeeze_dims"]]
            if axis.literal not in (1, -3) or squeezed != [1]:
                return None
            inner, rank = [result, *result.node.inputs, conv.inputs[0], x], 1
        case Node(_, [x, _]) as conv:
            inner, rank = [result, x], 2
        case _:
            return None
    if conv.op not in ("Conv2D", "DepthwiseConv2dNative") or x.node.op != "SpaceToBatchND":
        return None
    if conv.op != "Conv2D":
        return ctx.skip(node, "the CPU kernel of a depthwise convolution has no dilations")
    if not all(value.is_exclusive for value in inner):
        return ctx.skip(node, "another node needs a result between it and its SpaceToBatchND")
    rates, amounts = _rates_and_padding(x.node, node, rank, ctx)
    b, image = Builder(node), x.node.inputs[0]
    y = _dilated(b, conv, b.ExpandDims(image, 1) if rank == 1 else image, rates, amounts, ctx)
    node.graph.replace(node, b.Squeeze(y, squeeze_dims=[1]) if rank == 1 else y)
    return ctx.count("convolutions")


def _rates_and_padding(
    split: Node, join: Node, rank: int, ctx: Context
) -> tuple[list[int], list[int]]:
    """The dilation of each of four axes, and the padding before and after each."""
    block, pads, same_block, crops = (_known(v, ctx) for n in (split, join) for v in n.inputs[1:])
    if block != same_block or not len(pads) == len(crops) == 2 * len(block) == 2 * rank:
        raise EditError("its blocks are not those of the convolution's spatial axes")
    # SpaceToBatchND pads up to whole blocks, and the crops take that away again.
    amounts = [added - cropped for added, cropped in zip(pads, crops, strict=True)]
    if min(amounts) < 0:
        raise EditError("it crops more than its SpaceToBatchND pads")
    return [*[1] * (3 - rank), *block, 1], [*[0, 0] * (3 - rank), *amounts, 0, 0]


def _known(value: Value, ctx: Context) -> list[int]:
    elements = ctx.elements(value)
    if elements is None or None in elements:
        raise EditError("its padding depends on the input's size; fix that with set_input_shapes")
    return [element or 0 for element in elements]


def _dilated(
    b: Builder, conv: Node, x: Value, rates: list[int], amounts: list[int], ctx: Context
) -> Value:
    attrs, weights = conv.attrs, conv.inputs[1]
    is_plain = attrs["padding"] == "VALID" and {*attrs["strides"], *attrs["dilations"]} == {1}
    if not is_plain or is_channels_first(conv):
        raise EditError("its convolution pads, strides or dilates, or has its channels first")
    window = [1, *(ctx.shape(weights).dims or (None, None))[:2], 1]
    sizes = [(size - 1) * rate + 1 for size, rate in zip(window, rates, strict=False) if size]
    if amounts == [amount for size in sizes for amount in same_padding(size)]:
        return b.Conv2D(x, weights, strides=[1] * 4, dilations=rates, padding="SAME")
    return b.Conv2D(pad(b, x, amounts), weights, strides=[1] * 4, dilations=rates, padding="VALID")

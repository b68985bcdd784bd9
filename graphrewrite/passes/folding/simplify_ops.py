from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite.analysis.in_place_ops import needs_its_copies
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import ANNOTATIONS, CLUSTER_ATTRS
from graphrewrite.ir.types.op_families import ADDS
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.constants import scalar_of, sole_reader
from graphrewrite.transforms.convolutions import same_padding

_MAY_BE_NO_OPS = ("StopGradient", "PreventGradient", "Cast", "Transpose", "Reshape")
_MAY_BE_COPIES = ("Mul", "RealDiv", "SelectV2")
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_ELEMENTWISE = ADDS | {"Sub", "Mul", "RealDiv"}
_OPS = frozenset({*_MAY_BE_NO_OPS, *_MAY_BE_COPIES, *_CONVOLUTIONS, *_ELEMENTWISE, "BiasAdd"})
_MAX_NARROW_CHANNELS = 4
_ROW_WIDTHS = range(32, 4097)


@dataclass(frozen=True, kw_only=True)
class SimplifyOps(ModelPass):
    """Drops ops that do nothing, and sets up those that TensorFlow fuses.

    A StopGradient, a Cast to the same type, a Transpose or Reshape that changes nothing, and a
    product or quotient with a scalar 1 each become an Identity, for `remove_identities` to take.
    So does a dropout whose mask is all ones. Arithmetic stays in a model with TF1 variables or
    in-place ops, where it may serve as a copy.

    A Pad of zeros before a VALID convolution goes if SAME padding is the same for the input's size.
    A BiasAdd after a reshaped MatMul with constant weights moves up to the MatMul. A constant for
    each colour of an image is repeated along the row, which broadcasts faster. No arithmetic
    changes its order.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        keeps_copies = needs_its_copies(model)
        for node in (node for graph in model.graphs for node in graph.sorted()):
            if node.op not in _OPS or node.is_removed or not _is_plain(node):
                continue
            is_copy = keeps_copies and node.op in _MAY_BE_COPIES
            if not is_copy and (value := _unchanged_input(node, ctx)):
                _bypass(node, "Identity", [value])
                ctx.count("idle ops")
            elif node.op in _CONVOLUTIONS and _pads_like_same(node, ctx):
                unpadded = node.inputs[0].node.inputs[0]
                _bypass(node, node.op, [unpadded, node.inputs[1]], padding="SAME")
                ctx.count("pads absorbed")
            elif _follows_reshaped_product(node, ctx):
                _add_bias_first(node)
                ctx.count("biases moved")
            elif width := _narrow_broadcast_width(node, ctx):
                _repeat_along_row(node, width)
                ctx.count("constants widened")


def _is_plain(node: Node) -> bool:
    marks = {name for name in node.attrs if name.startswith("_")} - ANNOTATIONS
    return node.is_pure and not node.can_be_fed and marks.issubset(CLUSTER_ATTRS)


def _unchanged_input(node: Node, ctx: Context) -> Value | None:
    """The input that `node` merely hands on."""
    x = node.inputs[0]
    match node:
        case Node("StopGradient" | "PreventGradient" | "Cast", [_]):
            is_no_op = x.dtype is node.outputs[0].dtype
        case Node("Mul", [one, other]) if scalar_of(one) == 1:
            return other
        case Node("Mul" | "RealDiv", [_, other]):
            is_no_op = scalar_of(other) == 1 or _is_ones_like(other, x)
        case Node("SelectV2", [mask, kept, other]) if scalar_of(other) is not None:
            return kept if _is_ones_like(mask, kept) else None
        case Node("Transpose", [_, order]) if order.constant and len(order.constant.shape) == 1:
            is_no_op = ctx.elements(order) == tuple(range(order.constant.size))
        case Node("Reshape", [_, target]) if target.constant:
            dims, wanted = ctx.shape(x).dims, ctx.shape(node.outputs[0]).dims
            # One open size is whatever the others leave, unless they leave no elements.
            is_no_op = (
                dims is not None and dims == wanted and dims.count(None) <= 1 and 0 not in dims
            )
        case _:
            is_no_op = False
    return x if is_no_op else None


def _is_ones_like(mask: Value, x: Value) -> bool:
    """Whether `mask` is what `fold_constants` leaves of a dropout of `x` that keeps everything."""
    match mask:
        case Value(Node("Cast", [ones]), is_exclusive=True):
            return _is_ones_like(ones, x)
        case Value(Node("Fill", [Value(Node("Shape", [like]) as shape), one]), is_exclusive=True):
            return like.source is x.source and scalar_of(one) == 1 and not shape.can_be_fed
    return False


def _bypass(node: Node, op: str, inputs: list[Value], **attrs: str) -> None:
    """Changes `node` in place. It inherits the control inputs of the nodes that it bypasses."""
    dropped = [value.node for value in node.inputs if value not in inputs]
    kept = {*inputs, *(value.source for value in inputs)}
    bypassed = ancestors(dropped, lambda n: (v.node for v in n.inputs if v not in kept))
    node.become(op, inputs, attrs=attrs)
    node.add_control_inputs(control for other in bypassed for control in other.control_inputs)
    node.graph.remove_unused(dropped)


def _pads_like_same(conv: Node, ctx: Context) -> bool:
    pad, attrs = conv.inputs[0].node, conv.attrs
    if pad.op != "Pad" or sole_reader(pad) is not conv or not _is_plain(pad):
        return False
    if attrs["padding"] != "VALID" or set(attrs["dilations"]) != {1} or not pad.inputs[1].constant:
        return False
    image, weights = ctx.shape(pad.inputs[0]).dims or (), ctx.shape(conv.inputs[1]).dims or ()
    if not len(image) == len(weights) == len(attrs["strides"]) == 4:
        return False
    same = [0] * 8
    for axis, window in zip(map(attrs["data_format"].find, "HW"), weights, strict=False):
        size, stride = image[axis], attrs["strides"][axis]
        if not window or stride < 1 or not (size or stride == 1):
            return False
        same[2 * axis : 2 * axis + 2] = same_padding(window, stride, size or 1)
    return ctx.elements(pad.inputs[1]) == tuple(same)


def _follows_reshaped_product(node: Node, ctx: Context) -> bool:
    reshaped = node.inputs[0]
    if node.op != "BiasAdd" or node.attrs["data_format"] != "NHWC" or reshaped.node.op != "Reshape":
        return False
    if not (sole_reader(reshaped.node) and _is_plain(reshaped.node)):
        return False
    product = reshaped.node.inputs[0]
    if product.node.op != "MatMul" or not sole_reader(product.node):
        return False
    if not product.node.inputs[1].constant:  # The fused kernel may cache it as if it were weights.
        return False
    before, after = ((ctx.shape(value).dims or [None])[-1] for value in (product, reshaped))
    return bool(before) and before == after


def _add_bias_first(node: Node) -> None:
    """Turns `node` into the Reshape, so that its name, shape and readers stay."""
    reshaped, bias = node.inputs
    product, target = reshaped.node.inputs
    biased = Builder(node).BiasAdd(product, bias)
    biased.node.add_control_inputs(reshaped.node.control_inputs)
    node.become("Reshape", [biased, target])
    node.graph.remove_unused([reshaped.node])


def _narrow_broadcast_width(node: Node, ctx: Context) -> int | None:
    """The width of the image, if `node` combines it with a Const of a few channels.

    The kernel's inner loop is then too short to vectorize.
    """
    match node:
        case Node(op, [image, Value(Node("Const")) as colours]) if op in _ELEMENTWISE:
            tensor = colours.constant
        case _:
            return None
    if not tensor or not 1 < tensor.size <= _MAX_NARROW_CHANNELS or tensor.shape[-1] != tensor.size:
        return None
    dims = ctx.shape(image).dims or ()
    fits = len(dims) == 4 and dims[3] == tensor.size and dims[2] in _ROW_WIDTHS
    return dims[2] if fits and tensor.dtype.is_floating else None


def _repeat_along_row(node: Node, width: int) -> None:
    image, colours = node.inputs
    row = np.tile(colours.node.attrs["value"].numpy(), [width, 1])
    _bypass(node, node.op, [image, Builder(node).constant(row, name="row")])

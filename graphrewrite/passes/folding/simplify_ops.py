from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite import Builder, Context, Guarantee, Model, ModelPass, Node, Shape, Value
from graphrewrite.analysis.in_place_ops import needs_its_copies
from graphrewrite.ir.types.attr_names import ANNOTATIONS, CLUSTER_ATTRS
from graphrewrite.ops import ADDS
from graphrewrite.transforms.convolutions import same_padding

_MAY_BE_NO_OPS = ("StopGradient", "PreventGradient", "Cast", "Transpose", "Reshape")
_MAY_BE_COPIES = ("Mul", "RealDiv", "SelectV2")
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_ELEMENTWISE = ADDS | {"Sub", "Mul", "RealDiv"}
_OPS = frozenset({*_MAY_BE_NO_OPS, *_MAY_BE_COPIES, *_CONVOLUTIONS, *_ELEMENTWISE, "BiasAdd"})
_SUMS = ADDS | {"BiasAdd"}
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
    A constant bias after a reshaped MatMul with constant weights moves up to the MatMul. A constant
    for each colour of an image is repeated along the row, which broadcasts faster. No arithmetic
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
                node.forward(value)
                ctx.count("idle ops")
            elif node.op in _CONVOLUTIONS and _pads_like_same(node, ctx):
                pad = node.inputs[0].node
                pad.forward(pad.inputs[0])
                node.attrs["padding"] = "SAME"
                ctx.count("pads absorbed")
            elif node.op in _SUMS and _move_bias_up(node, ctx):
                ctx.count("biases moved")
            elif width := _narrow_broadcast_width(node, ctx):
                _repeat_along_row(node, width)
                ctx.count("constants widened")


def _is_plain(node: Node) -> bool:
    marks = {name for name in node.attrs if name.startswith("_")} - ANNOTATIONS
    return (
        node.is_pure
        and node.is_well_formed
        and not node.can_be_fed
        and marks.issubset(CLUSTER_ATTRS)
    )


def _unchanged_input(node: Node, ctx: Context) -> Value | None:
    """The input that `node` merely hands on."""
    x = node.inputs[0]
    match node:
        case Node("StopGradient" | "PreventGradient" | "Cast", [_]):
            is_no_op = x.dtype is node.outputs[0].dtype
        case Node("Mul", [one, other]) if one.literal == 1:
            return other
        case Node("Mul" | "RealDiv", [_, other]):
            is_no_op = other.literal == 1 or _is_ones_like(other, x)
        case Node("SelectV2", [mask, kept, other]) if isinstance(other.literal, int | float):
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
            return like.source is x.source and one.literal == 1 and not shape.can_be_fed
    return False


def _pads_like_same(conv: Node, ctx: Context) -> bool:
    pad, attrs = conv.inputs[0].node, conv.attrs
    if pad.op != "Pad" or pad.outputs[0].sole_reader is not conv or not _is_plain(pad):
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


def _move_bias_up(node: Node, ctx: Context) -> bool:
    """Adds a constant to the rows of a MatMul, in place of adding it to their reshaped form."""
    x = product = node.inputs[bool(node.inputs[0].constant)]
    while product.node.op == "Reshape" and product.sole_reader:
        product = product.node.inputs[0]
    if product is x or product.node.op != "MatMul" or not product.sole_reader:
        return False
    if not any(value.constant for value in node.inputs):
        return False
    # With a computed second operand there is no form. The fused kernel may cache that as weights.
    dims, width = ctx.shape(x).dims or (), (ctx.shape(product).dims or [None])[-1]
    axes = next((n for n in range(1, len(dims) + 1) if Shape(dims[-n:]).size == width), None)
    if not axes or not (form := ctx.linear(node.outputs[0], axes=axes)):
        return False
    product.redirect(Builder(product.node).BiasAdd(product, form.bias))
    node.forward(x)
    return True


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
    colours = node.inputs[1]
    row = np.tile(colours.node.attrs["value"].numpy(), [width, 1])
    repeated = Builder(node).constant(row, name="row")
    repeated.node.add_control_inputs(colours.node.control_inputs)
    node.set_input(1, repeated)
    node.graph.remove_unused([colours.node])

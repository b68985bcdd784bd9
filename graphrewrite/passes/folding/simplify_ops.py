from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.analysis.control_deps import ControlDeps
from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.in_place_ops import needs_its_copies
from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.equivalence import special_marks
from graphrewrite.ir.query.node_facts import is_well_formed
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.constants import path_to_constant, scalar_of, sole_reader

_MAY_BE_IDLE = ("StopGradient", "PreventGradient", "Cast", "Transpose", "Reshape")
_MAY_BE_COPIES = ("Mul", "RealDiv")
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_OPS = frozenset({*_MAY_BE_IDLE, *_CONVOLUTIONS, "BiasAdd"})


@dataclass(frozen=True, kw_only=True)
class SimplifyOps(ModelPass):
    """Drops ops that do nothing, and sets up those that TensorFlow fuses.

    A StopGradient, a Cast to the same type, a Transpose or Reshape that changes nothing, and a
    product or quotient with a scalar 1 each become an Identity, for `remove_identities` to take.
    The last two stay in a model with TF1 variables or in-place ops, where they may serve as copies.

    A Pad of zeros before a VALID convolution goes if SAME padding is the same for the input's size.
    A BiasAdd after a reshaped MatMul moves up to the MatMul. No arithmetic changes its order.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        shapes, waiting = Shapes(model, trust_variables=False), ControlDeps(Effects(model))
        ops = _OPS if needs_its_copies(model) else _OPS.union(_MAY_BE_COPIES)
        for node in (node for graph in model.graphs for node in sort_nodes(graph)[0]):
            if node.op not in ops or node.is_removed or not _is_plain(node):
                continue
            if value := _unchanged_input(node, shapes):
                _become_identity(node, value, waiting)
                ctx.count("idle ops")
            elif node.op in _CONVOLUTIONS and _pads_like_same(node, shapes):
                _absorb_pad(node)
                ctx.count("pads absorbed")
            elif _follows_reshaped_product(node, shapes):
                _add_bias_first(node)
                ctx.count("biases moved")


def _is_plain(node: Node) -> bool:
    return node.is_pure and not (node.can_be_fed or special_marks(node)) and is_well_formed(node)


def _unchanged_input(node: Node, shapes: Shapes) -> Value | None:
    """The input that `node` merely hands on."""
    x = node.inputs[0]
    match node:
        case Node("StopGradient" | "PreventGradient" | "Cast", [_]):
            is_idle = x.dtype is node.outputs[0].dtype
        case Node("Mul", [one, other]) if scalar_of(one) == 1:
            return other
        case Node("Mul" | "RealDiv", [_, other]):
            is_idle = scalar_of(other) == 1
        case Node("Transpose", [_, order]) if order.constant and len(order.constant.shape) == 1:
            is_idle = shapes.elements(order) == tuple(range(order.constant.size))
        case Node("Reshape", [_, target]) if target.constant:
            dims, wanted = shapes.of(x).dims, shapes.of(node.outputs[0]).dims
            # One open size is whatever the others leave, unless they leave no elements.
            is_idle = (
                dims is not None and dims == wanted and dims.count(None) <= 1 and 0 not in dims
            )
        case _:
            is_idle = False
    return x if is_idle else None


def _become_identity(node: Node, value: Value, waiting: ControlDeps) -> None:
    dropped = [other.node for other in node.inputs if other is not value]
    node.become("Identity", [value])
    node.add_control_inputs([other for other in dropped if waiting.on(other)])
    node.graph.remove_unused(dropped)


def _pads_like_same(conv: Node, shapes: Shapes) -> bool:
    pad, attrs = conv.inputs[0].node, conv.attrs
    if pad.op != "Pad" or sole_reader(pad) is not conv or not _is_plain(pad):
        return False
    if attrs["padding"] != "VALID" or set(attrs["dilations"]) != {1} or not pad.inputs[1].constant:
        return False
    image, weights = shapes.of(pad.inputs[0]).dims or (), shapes.of(conv.inputs[1]).dims or ()
    if not len(image) == len(weights) == len(attrs["strides"]) == 4:
        return False
    same = [0] * 8
    for axis, window in zip(map(attrs["data_format"].find, "HW"), weights, strict=False):
        size, stride = image[axis], attrs["strides"][axis]
        if not window or stride < 1 or not (size or stride == 1):
            return False
        total = max(window - 1 - ((size or 1) - 1) % stride, 0)
        same[2 * axis : 2 * axis + 2] = total // 2, total - total // 2
    return shapes.elements(pad.inputs[1]) == tuple(same)


def _absorb_pad(conv: Node) -> None:
    pad = conv.inputs[0].node
    bypassed = (pad, *path_to_constant(pad.inputs[1]))
    conv.add_control_inputs(control for node in bypassed for control in node.control_inputs)
    conv.set_input(0, pad.inputs[0])
    conv.attrs["padding"] = "SAME"
    conv.graph.remove_unused([pad])


def _follows_reshaped_product(node: Node, shapes: Shapes) -> bool:
    reshaped = node.inputs[0]
    if node.op != "BiasAdd" or node.attrs["data_format"] != "NHWC" or reshaped.node.op != "Reshape":
        return False
    if not (sole_reader(reshaped.node) and _is_plain(reshaped.node)):
        return False
    product = reshaped.node.inputs[0]
    if product.node.op != "MatMul" or not sole_reader(product.node):
        return False
    before, after = ((shapes.of(value).dims or [None])[-1] for value in (product, reshaped))
    return bool(before) and before == after


def _add_bias_first(node: Node) -> None:
    """Turns `node` into the Reshape, so that its name, shape and readers stay."""
    graph, (reshaped, bias) = node.graph, node.inputs
    product, target = reshaped.node.inputs
    biased = graph.add("BiasAdd", [product, bias], name=f"{product.node.name}/bias_add")
    biased.requested_device = node.requested_device
    biased.add_control_inputs(reshaped.node.control_inputs)
    node.become("Reshape", [biased.outputs[0], target])
    graph.remove_unused([reshaped.node])

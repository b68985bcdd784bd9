"""The pass that folds a norm into the layer after it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Declined,
    DType,
    EditError,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ops,
    rule,
)
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.folding._channel_steps import (
    SCALES,
    STEPS,
    AffineOp,
    Channels,
    compose,
    read_step,
)
from graphrewrite.passes.folding._linear_layers import scaled_weights

_LAYERS = ("MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
_MAXIMA = frozenset({"Max", "MaxPool", "MaxPool3D"})
_POOLS = _MAXIMA | {"AvgPool", "AvgPool3D", "Mean"}
# Not a Mul, since a layer norm ends with one, and is fused together with its scale and offset.
_SOURCES = ops.ACTIVATIONS | ops.ADDS | ops.GATHERS | ops.PLACEHOLDERS | _POOLS
_SOURCES |= {ops.ARGUMENT, "Cast", "ConcatV2", "Maximum", "Sub"}
_MAX_SHIFT = 32  # The sum of products would lose too many digits when the bias cancels it.


@dataclass(frozen=True, kw_only=True)
class FoldInputNorms(GraphPass):
    """Folds a scale and shift of each channel into the weights after it.

    It takes what `fold_batch_norms` leaves, such as a batch norm after an activation or a scale of
    the model's input, into a matrix product or a convolution with its channels last. Pooling and
    reshaping may come between, but max pooling only after a positive scale. Before a convolution
    that pads or has no bias, the shift stays as one addition.

    Nothing is folded if another node reads a result on the way, or reads the weights without a
    norm, if a shift is above 32, if a weight would not be finite, or in half precision.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        with np.errstate(all="ignore"):
            Rules([_fold_input_norm]).run(graph, ctx)


@rule(*_LAYERS, guarantee="inference")
def _fold_input_norm(layer: Node, ctx: Context) -> None:
    y, between = _before_pooling(layer, ctx)
    if not (y and (found := _norm_that_gives(y, ctx))):
        return
    source, steps = found
    # Each signature has its own copy of a layer, and their new weights are merged again.
    for reader in layer.inputs[1].consumers:
        theirs, _ = _before_pooling(reader, ctx)
        has_norm = theirs is not None and _norm_that_gives(theirs, ctx) is not None
        ctx.require(has_norm, "a node without this norm reads the weights after it")
    weights, attrs = _weights(layer)
    depth, count = weights.shape[-2], _width(y, ctx)
    widths = [_width(node.outputs[0], ctx) for node in between] or [count]
    ctx.require(
        widths[-1] == depth and all(width and width % count == 0 for width in widths),
        "the channels of the norm before it are not its own",
    )
    scale, shift = (np.resize(0.0 if term is None else term, depth) for term in compose(steps))
    largest = max(abs(s).max() for s in (shift, *(step.shift for step in steps)) if s is not None)
    ctx.require(largest <= _MAX_SHIFT, "the norm before it has a large shift")
    if any(node.op in _MAXIMA for node in between):
        ctx.require((scale > 0).all(), "a scale before its max pooling is not positive")

    b = Builder(layer)
    for node in between:
        source = getattr(b, node.op)(source, *node.inputs[1:], **node.attrs)
    # oneDNN's convolutions give an empty batch the wrong channels, on which a new bias would fail.
    add = _own_bias(layer, ctx)
    if shift.any() and layer.op in ops.CONVOLUTIONS and (not add or _pads(layer, weights)):
        addend = _finite(shift / scale, weights)
        source = b.BiasAdd(source, addend) if np.ptp(addend) else b.AddV2(source, addend[0])
        shift = np.zeros_like(shift)
    result = getattr(b, layer.op)(source, scaled_weights(weights, scale[:, None]), **attrs)
    bias = _response(layer, weights, shift)
    if add and bias.any():
        own, total = add.inputs[1], _with_more_bias(add, bias)
        layer.graph.replace(layer, result)
        add.set_input(1, total)
        add.graph.remove_unused([own.node])
    else:
        layer.graph.replace(layer, b.BiasAdd(result, bias) if bias.any() else result)
    ctx.count("norms")


def _before_pooling(layer: Node, ctx: Context) -> tuple[Value | None, list[Node]]:
    """What a layer reads through pooling and reshaping, and those nodes; None for other nodes."""
    if not _is_plain(layer):
        return None, []
    x = layer.inputs[0]
    between: list[Node] = []
    while x.sole_reader and _keeps_channels(x.node, ctx):
        between.insert(0, x.node)
        x = x.node.inputs[0]
    return x, between


def _is_plain(layer: Node) -> bool:
    if layer.op not in _LAYERS or not layer.is_well_formed or layer.is_channels_first:
        return False
    weights, rank = layer.inputs[1].constant, ops.CONVOLUTION_RANKS.get(layer.op, 2)
    return (
        weights is not None
        and weights.dtype in (DType.FLOAT32, DType.FLOAT64)
        and len(weights.shape) == rank
        and weights.size > 0
        and not (layer.attrs.get("transpose_a") or layer.attrs.get("adj_x"))
    )


def _width(value: Value, ctx: Context) -> int:
    return (ctx.shape(value).dims or [0])[-1] or 0


def _keeps_channels(node: Node, ctx: Context) -> bool:
    if node.op not in _POOLS:
        return node.op in ops.RESHAPES and node.is_well_formed
    axes = ctx.axes(node)
    return bool(axes and axes.inputs[0] and axes.forward(0, -1) == len(axes.outputs[0]) - 1)


def _norm_that_gives(y: Value, ctx: Context) -> tuple[Value, list[AffineOp]] | None:
    """The input and the steps of a norm. A shift before its first scale is exact, and left out."""
    steps: list[AffineOp] = []
    found, dims = None, ctx.shape(y).dims or ()
    while y.node.op in STEPS and y.sole_reader and len(dims) > 1 and dims[-1]:
        node = y.node
        y = next((value for value in node.inputs if not value.constant), node.inputs[0])
        if not node.is_well_formed or ctx.shape(y).dims != dims:
            break
        try:
            steps.insert(0, read_step(node, y, Channels(len(dims), True, dims[-1])))
        except EditError:
            break
        if node.op in SCALES:
            found = y, list(steps)
    source = found[0].node if found else None
    while source and source.op in ops.RESHAPES and source.is_well_formed:
        source = source.inputs[0].node
    return found if source and source.op in _SOURCES else None


def _weights(layer: Node) -> tuple[Array, dict[str, object]]:
    """The weights with the input's channels on the last axis but one, and attributes for those."""
    tensor, attrs = layer.inputs[1].constant, dict(layer.attrs)
    assert tensor is not None
    is_swapped = attrs.pop("transpose_b", False) or attrs.pop("adj_y", False)
    return tensor.numpy().T if is_swapped else tensor.numpy(), attrs


def _pads(layer: Node, weights: Array) -> bool:
    padding = layer.attrs["padding"]
    return padding == "EXPLICIT" or (padding == "SAME" and max(weights.shape[:-2]) > 1)


def _response(layer: Node, weights: Array, shift: Array) -> Array:
    """What the layer makes of an input that is `shift` everywhere."""
    taps = weights.reshape(-1, *weights.shape[-2:]).sum(0, np.float64) * shift[:, None]
    return _finite(taps.ravel() if layer.op == "DepthwiseConv2dNative" else taps.sum(0), weights)


def _finite(array: Array, like: Array) -> Array:
    if not np.isfinite(array := array.astype(like.dtype)).all():
        raise Declined("folding the norm before it would give a bias that is not finite")
    return array


def _own_bias(layer: Node, ctx: Context) -> Node | None:
    """The BiasAdd of a Const to each of the layer's channels."""
    y = layer.outputs[0]
    while y.sole_reader and y.sole_reader.op in ops.RESHAPES:
        y = y.sole_reader.outputs[0]
    match y.sole_reader:
        case Node("BiasAdd", [_, Value(Node("Const")) as own], attrs={"data_format": "NHWC"}):
            fits = own.constant and own.constant.shape == (_width(layer.outputs[0], ctx),)
            return y.sole_reader if fits else None
    return None


def _with_more_bias(add: Node, more: Array) -> Value:
    own = add.inputs[1].node
    total = Builder(add).constant(_finite(own.attrs["value"].numpy() + more, more), name="bias")
    total.node.add_control_inputs(own.control_inputs)
    return total

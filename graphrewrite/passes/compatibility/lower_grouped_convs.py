from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, DType, Function, Guarantee, Model, ModelPass, Node
from graphrewrite.ops import GROUPABLE_CONVOLUTIONS
from graphrewrite.transforms.grouped_convs import lower_convolutions
from graphrewrite.transforms.xla_marks import must_compile, unmark_and_inline

# What Keras's wrapper holds besides the convolution and arithmetic on shapes.
_SUPPORTING_OPS = frozenset(
    {"Const", "ReadVariableOp", "Identity", "NoOp", "Cast", "Reshape", "ExpandDims", "Squeeze"}
    | {"Transpose", "Pad", "SpaceToBatchND", "BatchToSpaceND", "Shape"}
)


@dataclass(frozen=True, kw_only=True)
class LowerGroupedConvs(ModelPass):
    """Rewrites grouped convolutions so that they run on CPU without XLA.

    A Conv2D with one group for each channel becomes a DepthwiseConv2dNative, where that kernel
    can take its strides and dilations. Any other grouped Conv2D or Conv3D becomes a Split, one
    convolution for each group, and a ConcatV2. One with its channels first is transposed to have
    them last. The weights may be variables. A depthwise convolution's explicit padding moves into
    a Pad, since oneDNN aborts the process when it fuses a bias into such a convolution.

    A function that XLA must compile and that holds just such a convolution, as Keras makes them,
    loses its marks and is inlined.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        wrappers = [function for function in model.functions.values() if _is_wrapper(function)]
        changed = lower_convolutions(model, ctx)
        if wrappers := [function for function in wrappers if function in changed]:
            unmark_and_inline(wrappers, ctx)
            ctx.count("XLA wrappers", len(wrappers))


def _is_wrapper(function: Function) -> bool:
    def is_supporting(node: Node) -> bool:
        is_index = (value.dtype is DType.INT32 for value in (*node.inputs, *node.outputs))
        return node.op in _SUPPORTING_OPS or (node.is_pure and all(is_index))

    if not any(function.find(*GROUPABLE_CONVOLUTIONS)) or not must_compile(function):
        return False
    return sum(not is_supporting(node) for node in function) == 1

"""With oneDNN, fusing a bias into a depthwise convolution with explicit padding aborts the process.

Grappler brings the two together where it removes a factor of 1 or an addend of 0 between them.

In a branch, a fused one that names a device can fail with a missing output.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.tf_workarounds import opaque

_NEUTRAL_OPERANDS = {"Mul": 1, "RealDiv": 1, "Div": 1, "Add": 0, "AddV2": 0, "Sub": 0}


def separate_depthwise_convs(graph: Graph) -> None:
    for conv in graph.find("DepthwiseConv2dNative"):
        value = conv.outputs[0]
        if (reader := value.sole_reader) is None:
            continue
        if conv.attrs.get("padding") == "EXPLICIT" and _vanishes_before_bias(reader):
            name = f"{conv.name}/padded"
        elif isinstance(graph, Function) and conv.device and _leads_to_bias(reader):
            name = f"{conv.name}/unfused"
        else:
            continue
        reader.set_input(reader.inputs.index(value), opaque(value, name))


def _leads_to_bias(node: Node) -> bool:
    return node.op in ops.BIAS_ADDS or _vanishes_before_bias(node)


def _vanishes_before_bias(node: Node) -> bool:
    neutral = _NEUTRAL_OPERANDS.get(node.op)
    if neutral is None or not any(value.is_filled_with(neutral) for value in node.inputs):
        return False
    reader = node.outputs[0].sole_reader
    is_bias = reader is not None and reader.op in ops.BIAS_ADDS | ops.ADDS
    return is_bias or (reader is not None and _vanishes_before_bias(reader))

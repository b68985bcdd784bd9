"""With oneDNN, a Pad becomes part of the convolution after it, which pads only spatial axes.

A Conv3D takes the Pad even if it has padding of its own, which is then lost.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.pipeline.workarounds.chains import only_uses


def separate_padded_convs(graph: Graph) -> None:
    for pad in graph.find("Pad"):
        for conv, slot in list(only_uses(pad.outputs[0])):
            if conv.op in ops.CONVOLUTIONS and slot == 0 and _is_mistaken_for_padding(pad, conv):
                conv.set_input(0, opaque(conv.inputs[0], f"{conv.name}/padded"))


def _is_mistaken_for_padding(pad: Node, conv: Node) -> bool:
    if conv.attrs.get("padding") != "VALID":
        return conv.op == "Conv3D"
    paddings = pad.inputs[1].constant
    if not paddings or len(paddings.shape) != 2:
        return False
    channels = 1 if conv.is_channels_first else -1
    return paddings.shape[0] > 2 and bool(paddings.numpy()[[0, channels]].any())

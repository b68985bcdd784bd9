"""Grappler fuses a bias or a batch norm into a convolution, even if its channels are another axis.

It also swaps the biases of two BiasAdds without a look at their `data_format`.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.workarounds.chains import MAY_VANISH

_PER_CHANNEL = ops.BIAS_ADDS | ops.FUSED_BATCH_NORMS
_LAYERS = ops.CONVOLUTIONS | ops.BIAS_ADDS
# After a Reshape, another layout is the usual case, as in the layer norm of Keras 2.
_MAY_BE_BETWEEN = (MAY_VANISH - {"Reshape"}) | ops.ADDS | {"AddN", "Sub", "Squeeze"}


def separate_mixed_layouts(graph: Graph) -> None:
    if len({node.is_channels_first for node in graph.find(*_LAYERS, *_PER_CHANNEL)}) < 2:
        return
    for is_first in (True, False):
        layers = [node for node in graph.find(*_LAYERS) if node.is_channels_first == is_first]
        reached = ancestors(layers, _readers_between)
        for node in graph.find(*_PER_CHANNEL):
            is_other = node.is_channels_first != is_first and not node.attrs.get("is_training")
            if is_other and node.is_well_formed and node.inputs[0].node in reached:
                node.set_input(0, opaque(node.inputs[0], f"{node.name}/other_layout"))


def _readers_between(node: Node) -> list[Node]:
    readers = (each for each in node.consumers if each.op in _MAY_BE_BETWEEN)
    return [each for each in readers if not each.attrs.get(KEPT_BY_GRAPPLER)]

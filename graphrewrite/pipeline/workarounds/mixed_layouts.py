"""Grappler fuses a bias or a batch norm into a convolution, even if its channels are another axis.

It also swaps the biases of two BiasAdds without a look at their `data_format`.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.query.node_facts import is_channels_first
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.pipeline.workarounds.chains import MAY_VANISH, only_uses

_PER_CHANNEL = ops.BIAS_ADDS | ops.FUSED_BATCH_NORMS
_LAYERS = ops.CONVOLUTIONS | ops.BIAS_ADDS
_MAY_BE_NEUTRAL = MAY_VANISH | ops.SUMS


def separate_mixed_layouts(graph: Graph) -> None:
    if not any(map(is_channels_first, graph.find(*_LAYERS, *_PER_CHANNEL))):
        return
    for layer in graph.find(*_LAYERS):
        for reader, slot in only_uses(layer.outputs[0], _MAY_BE_NEUTRAL):
            if reader.op in _PER_CHANNEL and is_channels_first(reader) != is_channels_first(layer):
                reader.set_input(slot, opaque(reader.inputs[slot], f"{reader.name}/other_layout"))
                break

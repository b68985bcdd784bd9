"""What TensorFlow's CPU kernels refuse although the registry lists them."""

from __future__ import annotations

from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.op_families import GROUPABLE_CONVOLUTIONS
from graphrewrite.transforms.convolutions import group_count


def is_grouped(node: Node, shapes: Shapes) -> bool:
    """Grappler fuses a convolution with its bias, and the fused kernel has no groups."""
    return node.op in GROUPABLE_CONVOLUTIONS and (group_count(node, shapes.of) or 1) > 1


def needs_channels_last(node: Node) -> bool:
    """Only builds with oneDNN run these with their channels first."""
    is_windowed = "strides" in node.attrs
    return is_windowed and str(node.attrs.get("data_format")).startswith("NC")

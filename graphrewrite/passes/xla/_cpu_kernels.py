"""What TensorFlow's CPU kernels refuse although the registry lists them."""

from __future__ import annotations

from graphrewrite.analysis.convolutions import CONVOLUTIONS, group_count
from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.node import Node


def is_grouped(node: Node, shapes: Shapes) -> bool:
    """Grappler fuses a convolution with its bias, and the fused kernel has no groups."""
    return node.op in CONVOLUTIONS and (group_count(node, shapes) or 1) > 1


def needs_channels_last(node: Node) -> bool:
    """Only builds with oneDNN run these with their channels first."""
    is_windowed = "strides" in node.attrs
    return is_windowed and str(node.attrs.get("data_format")).startswith("NC")

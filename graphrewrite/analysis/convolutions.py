"""How many groups a convolution has, which only the shapes of its inputs tell."""

from __future__ import annotations

from collections.abc import Callable

from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import is_well_formed
from graphrewrite.ir.types.shapes import Shape

CONVOLUTIONS = {"Conv2D": 4, "Conv3D": 5}
"""The ops that can have groups, with the rank of their inputs."""


def group_count(conv: Node, shapes: Shapes) -> int | None:
    return _groups(conv, shapes.of)


def recorded_group_count(conv: Node) -> int | None:
    """By the shapes that the model records. They may be stale, but need no TensorFlow."""
    return _groups(conv, lambda value: value.shape)


def is_channels_first(node: Node) -> bool:
    return node.attrs.get("data_format", "NHWC").startswith("NC")


def _groups(conv: Node, shape_of: Callable[[Value], Shape]) -> int | None:
    if not is_well_formed(conv):
        return None
    image, weights = (shape_of(value).dims or () for value in conv.inputs)
    if not len(image) == len(weights) == CONVOLUTIONS[conv.op]:
        return None
    channels, per_group = image[1 if is_channels_first(conv) else -1], weights[-2]
    return channels // per_group if channels and per_group and not channels % per_group else None

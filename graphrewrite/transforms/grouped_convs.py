"""Rewrites grouped convolutions as ops that have CPU kernels."""

from __future__ import annotations

from typing import Any

from graphrewrite.analysis.convolutions import (
    CONVOLUTIONS,
    group_count,
    is_channels_first,
    recorded_group_count,
)
from graphrewrite.analysis.shapes import Shapes
from graphrewrite.errors import EditError
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import MUST_COMPILE
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.pipeline.context import Context


def lower_convolutions(model: Model, ctx: Context) -> set[Graph]:
    """Lowers every grouped convolution, XLA's marks aside, and returns the graphs that changed."""
    shapes = Shapes(model)
    found = []
    for node in (node for graph in model.graphs for node in graph.find(*CONVOLUTIONS)):
        if recorded_group_count(node) == 1:  # Enough to leave it alone, and far quicker.
            continue
        groups = group_count(node, shapes)
        if groups is None and isinstance(node.graph, Function) and _is_compiled(node.graph):
            ctx.skip(node, "its number of channels is not known, so it may have groups")
        elif groups and groups > 1:
            found.append((node, groups, [shapes.of(value).dims or () for value in node.inputs]))
    changed: set[Graph] = set()
    for node, groups, (image, weights) in found:
        with ctx.attempt(node):
            node.graph.replace(node, _Lowering(node, groups, image, weights).build().node)
            changed.add(node.graph)
            ctx.count("convolutions")
    return changed


class _Lowering:
    """Builds what takes the place of one convolution, with the channels last."""

    def __init__(
        self,
        conv: Node,
        groups: int,
        image: tuple[int | None, ...],
        weights: tuple[int | None, ...],
    ) -> None:
        self._conv, self._groups, self._weights = conv, groups, weights
        self._rank = rank = CONVOLUTIONS[conv.op]
        self._order = [0, *range(2, rank), 1] if is_channels_first(conv) else list(range(rank))
        self._height = image[self._order[1]]

    def build(self) -> Value:
        x, weights = self._conv.inputs
        attrs = self._attrs()
        if self._conv.op == "Conv3D" and set(attrs["dilations"]) != {1}:
            raise EditError("TensorFlow has no CPU kernel for a dilated Conv3D")
        is_transposed = is_channels_first(self._conv)
        if is_transposed:
            x = self._add("Transpose", [x, self._constant(self._order, "order")], "channels_last")
        y = self._depthwise(x, weights, attrs) or self._group_by_group(x, weights, attrs)
        if is_transposed:
            back = [self._order.index(axis) for axis in range(self._rank)]
            y = self._add("Transpose", [y, self._constant(back, "order_back")], "channels_first")
        return y

    def _attrs(self) -> dict[str, Any]:
        given = self._conv.attrs
        if not len(given["strides"]) == len(given["dilations"]) == self._rank:
            raise EditError("its strides or dilations are malformed")
        attrs = {
            key: [given[key][axis] for axis in self._order] for key in ("strides", "dilations")
        }
        if pads := given.get("explicit_paddings"):
            attrs["explicit_paddings"] = [n for a in self._order for n in pads[2 * a : 2 * a + 2]]
        return {**attrs, "padding": given["padding"]}

    def _depthwise(self, x: Value, weights: Value, attrs: dict[str, Any]) -> Value | None:
        *window, per_group, _ = self._weights
        is_simple = self._rank == 4 and per_group == 1 and set(attrs["dilations"]) == {1}
        if not is_simple or None in window or not (x.dtype and x.dtype.is_floating):
            return None
        _, down, across, _ = attrs["strides"]
        # The kernel wants one stride for both axes. A 1-D convolution has no use for the first.
        is_one_row = self._height == window[0] == 1 and "explicit_paddings" not in attrs
        if down != across and not is_one_row:
            return None
        target = self._constant([*window, self._groups, -1], "filter_shape")
        weights = self._add("Reshape", [weights, target], "filter")
        attrs = {**attrs, "strides": [1, across, across, 1]}
        return self._add("DepthwiseConv2dNative", [x, weights], "depthwise", attrs)

    def _group_by_group(self, x: Value, weights: Value, attrs: dict[str, Any]) -> Value:
        axis = self._constant(self._rank - 1, "axis")
        images, filters = (
            self._add("Split", [axis, value], name, {"num_split": self._groups}).node.outputs
            for value, name in ((x, "inputs"), (weights, "filters"))
        )
        parts = [
            self._add(self._conv.op, list(pair), f"group_{index}", attrs)
            for index, pair in enumerate(zip(images, filters, strict=True))
        ]
        return self._add("ConcatV2", [*parts, axis], "groups")

    def _constant(self, value: Any, name: str) -> Value:
        conv = self._conv
        constant = conv.graph.add_constant(value, dtype=DType.INT32, name=f"{conv.name}/{name}")
        if conv.graph.has_v1_control_flow:  # Only an edge puts it into the loop or branch.
            constant.add_control_inputs(conv.graph.control_edges_for(conv.inputs[:1]))
        return constant.outputs[0]

    def _add(
        self, op: str, inputs: list[Value], name: str, attrs: dict[str, Any] | None = None
    ) -> Value:
        name = f"{self._conv.name}/{name}"
        return self._conv.graph.add(op, inputs, name=name, attrs=attrs).outputs[0]


def _is_compiled(function: Function) -> bool:
    marked = (function.attrs, *(caller.attrs for caller in function.callers))
    return any(attrs.get(MUST_COMPILE) for attrs in marked)

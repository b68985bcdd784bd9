"""The pass that computes each unknown size once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.passes.fusion._placement import is_local
from graphrewrite.passes.fusion._sizes import Dimension, Element, Size, SymbolicShapes, sizes
from graphrewrite.pipeline.base import GraphPass, Guarantee
from graphrewrite.pipeline.context import Context


@dataclass(frozen=True, kw_only=True)
class MergeShapes(GraphPass):
    """Computes the target of each Reshape from the first tensors that have its sizes.

    With an unknown batch size or length, each Dense layer of Keras reads its input's shape and
    builds another, in kernels that stand between the matrix products. Afterwards Reshape nodes with
    equal targets share one, which is ready before they are. A graph with TF1 control flow stays as
    it is.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        reshapes = [node for node in graph.find("Reshape") if _has_varying_target(node)]
        if len(reshapes) < 2 or graph.has_v1_control_flow:
            return
        order = graph.sorted()
        shapes, effects = SymbolicShapes(order, ctx), _effects_before(order, ctx)
        wanted: dict[Node, tuple[Size, ...]] = {}
        for node in reshapes:
            data, target = node.inputs
            traced = shapes.elements(target)
            if traced == sizes(target, ctx) or any(isinstance(size, Element) for size in traced):
                continue
            origins = [size.tensor.node for size in traced if isinstance(size, Dimension)]
            kept = functools.reduce(int.__or__, (effects[n] for n in origins), effects[data.node])
            if origins and not effects[target.node] & ~kept and all(map(is_local, origins)):
                wanted[node] = tuple(traced)

        @functools.cache
        def measured(tensor: Value) -> Sequence[Value]:
            b = Builder(tensor.node if tensor.node in graph else graph)
            parts: Sequence[Value] = b.Unpack(b.Shape(tensor), num=ctx.shape(tensor).rank)
            return parts

        @functools.cache
        def packed(symbols: tuple[Size, ...]) -> Value:
            parts = [measured(s.tensor)[s.axis] if isinstance(s, Dimension) else s for s in symbols]
            anchor = next(part.node for part in parts if isinstance(part, Value))
            shape: Value = Builder(anchor).Pack(parts)
            return shape

        targets = {node: packed(symbols) for node, symbols in wanted.items()}
        old = [node.inputs[1].node for node in targets]
        for node, target in targets.items():
            node.set_input(1, target)
            ctx.count("targets rebuilt")
        graph.remove_unused(old)


def _has_varying_target(node: Node) -> bool:
    match node.inputs:
        case [_, Value(dtype=DType.INT32, constant=None)]:
            return is_local(node)
    return False


def _effects_before(order: Sequence[Node], ctx: Context) -> dict[Node, int]:
    """For each node, a bit for each effect or feed that it waits for."""
    found: dict[Node, int] = {}
    count = 0
    for node in order:
        for each in (*(p for p in node.producers if p not in found), node):
            found[each] = functools.reduce(int.__or__, (found.get(p, 0) for p in each.producers), 0)
            if each.can_be_fed or (each in each.graph and ctx.has_effects(each)):
                found[each] |= 1 << (count := count + 1)
    return found

"""The pass that computes each unknown size once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Dim,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Value,
    ancestors,
)


@dataclass(frozen=True, kw_only=True)
class MergeShapes(GraphPass):
    """Reads each unknown size from the first tensor that has it.

    With an unknown batch size or length, each Dense layer of Keras reads its input's shape and
    builds another, in kernels that stand between the matrix products. Afterwards equal shapes are
    computed once, and are ready before the nodes that need them. A graph with TF1 control flow
    stays as it is.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        if graph.has_v1_control_flow or not any(graph.find("Shape")):
            return
        wanted = _misplaced_shapes(graph, ctx)
        built: dict[object, Value] = {}
        old = [node.inputs[slot].node for node, slot in wanted]
        for (node, slot), (sizes, rank) in wanted.items():
            tensors = _tensors(sizes)
            if (key := (sizes, rank, tensors)) not in built:
                b = Builder(tensors[0].node if tensors[0].node in graph else graph)
                built[key] = b.shape(sizes) if rank else b.size(*sizes)
            node.set_input(slot, built[key])
            ctx.count("shapes rebuilt")
        graph.remove_unused(old)


def _misplaced_shapes(
    graph: Graph, ctx: Context
) -> dict[tuple[Node, int], tuple[tuple[int | Dim, ...], int]]:
    """The inputs that get sizes from a later tensor than they could, with those and their rank."""

    def readers(node: Node) -> list[Node]:
        return [reader for reader in node.consumers if _is_arithmetic(reader, ctx)]

    arithmetic = ancestors((n for n in graph.find("Shape") if _is_arithmetic(n, ctx)), readers)
    effects = functools.cache(lambda: _effects_before(graph.sorted(), ctx))
    wanted = {}
    for value in (value for node in arithmetic for value in node.outputs):
        uses = [(n, slot) for n, slot in value.uses if n not in arithmetic and ctx.is_local(n)]
        sizes, rank = ctx.sizes(value) or (), ctx.shape(value).rank
        tensors = _tensors(sizes)
        if not uses or not tensors or value.dtype is not DType.INT32 or rank not in (0, 1):
            continue
        steps = ancestors([value.node], lambda n: (p for p in n.producers if p in arithmetic))
        if {n.inputs[0] for n in steps if n.op == "Shape"}.issubset(tensors):
            continue
        for node, slot in uses if all(ctx.is_local(t.node) for t in tensors) else ():
            others = [x for x in node.inputs if x.node not in arithmetic]
            kept = functools.reduce(int.__or__, (effects()[x.node] for x in (*tensors, *others)))
            if not effects()[value.node] & ~kept:
                wanted[node, slot] = sizes, rank
    return wanted


def _is_arithmetic(node: Node, ctx: Context) -> bool:
    """Whether a node computes nothing but sizes, from shapes and constants."""
    if not node.is_pure or node.can_be_fed or node not in node.graph or not node.outputs:
        return False
    if any(value.dtype not in (DType.INT32, DType.INT64) for value in node.outputs):
        return False
    return all(
        sizes is not None and not any(isinstance(s, Dim) and s.may_be_negative for s in sizes)
        for sizes in map(ctx.sizes, node.outputs)
    )


def _tensors(sizes: Sequence[int | Dim]) -> tuple[Value, ...]:
    return tuple({t: None for size in sizes if isinstance(size, Dim) for t in size.tensors})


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

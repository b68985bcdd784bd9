from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Builder, Context, Graph, GraphPass, Guarantee, ops


@dataclass(frozen=True, kw_only=True)
class TakePlainBranches(GraphPass):
    """Makes the choice constant where an If only chooses the faster way for TensorFlow."""

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find(*ops.IFS):
            if node.attrs.pop(ops.EQUAL_BRANCHES, None):
                node.set_input(0, Builder(node).constant(True))

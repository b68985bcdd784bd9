from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee, Node, Shape, Value, ancestors, ops

_OPERAND_RANKS = {"MatMul": 2} | {
    op: rank for op, rank in ops.CONVOLUTION_RANKS.items() if op not in ops.TRANSPOSED_CONVOLUTIONS
}


@dataclass(frozen=True, kw_only=True)
class DeclareInputRanks(GraphPass):
    """Declares the only rank with which an input can run. tf2onnx takes an unknown one for 0.

    In an old GraphDef an empty shape means any, which converters do not know either.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("Placeholder"):
            if node.outputs[0].shape.rank is None:
                rank = _required_rank(node.outputs[0], ctx)
                shape = Shape() if rank is None else Shape([None] * rank)
                if node.attrs["shape"] != shape:
                    node.attrs["shape"] = shape
                    ctx.count("inputs")


def _required_rank(x: Value, ctx: Context) -> int | None:
    def of_same_rank(value: Value) -> list[Value]:
        return [
            node.outputs[0]
            for node in value.consumers
            if (node.op in ops.ELEMENTWISE or node.op == "Identity")
            and all(other is value or ctx.shape(other).rank == 0 for other in node.inputs)
        ]

    def descendants(nodes: list[Node]) -> set[Node]:
        return set(ancestors(nodes, lambda node: [n for n in node.consumers if not n.can_be_fed]))

    for value in ancestors([x], of_same_rank):
        for reader, position in value.uses:
            if position == 0 and reader.op in _OPERAND_RANKS:
                bypassing = descendants([x.node]) - descendants([reader]) - {x.node}
                if not any(node.named_by for node in bypassing):
                    return _OPERAND_RANKS[reader.op]
    return None

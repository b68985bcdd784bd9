"""Brings constants into the functions that BatchFunction nodes run."""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.interprocedural.specialize_calls import bind_captured_constants


def enter_batch_functions(graph: Graph) -> bool:
    """Unlike a call, such a node is never inlined, so its weights would stay arguments."""
    calls = [Call.of(node, batched=True) for node in graph.find(ops.BATCH_FUNCTION)]
    return sum(map(bind_captured_constants, filter(None, calls))) > 0

"""Whether a tensor can change after it is computed, so that a copy of it is more than an alias."""

from __future__ import annotations

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model

# An assignment to a resource variable leaves alone the memory that has been read from it.
_REF_VARIABLES = ("Variable", "VariableV2", "TemporaryVariable")


def writes_in_place(node: Node) -> bool:
    """Whether `node` overwrites its first input, which is an ordinary tensor."""
    if "Inplace" in node.op or node.op == "_ParallelConcatUpdate":
        return True
    return bool(node.attrs.get("inplace") or node.attrs.get("in_place"))


def needs_its_copies(model: Model) -> bool:
    """Whether the model has an op that writes in place, or a TF1 variable."""
    nodes = (node for graph in model.graphs for node in graph)
    return any(node.op in _REF_VARIABLES or writes_in_place(node) for node in nodes)

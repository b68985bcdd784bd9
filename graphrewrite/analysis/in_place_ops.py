"""Whether a tensor can change after it is computed, so that a copy of it is more than an alias."""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import writes_in_place

# An assignment to a resource variable leaves alone the memory that has been read from it.
_REF_VARIABLES = ops.REF_VARIABLES | {"TemporaryVariable"}


def needs_its_copies(model: Model) -> bool:
    """Whether the model has an op that writes in place, or a TF1 variable."""
    nodes = (node for graph in model.graphs for node in graph)
    return any(node.op in _REF_VARIABLES or writes_in_place(node) for node in nodes)

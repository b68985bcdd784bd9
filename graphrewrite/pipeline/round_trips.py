"""Notices passes that undo each other, as freezing and storing the weights of a served model do."""

from __future__ import annotations

from collections.abc import Hashable

from graphrewrite.ir.core.module import checkpoint_of
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.subgraph import Subgraph
from graphrewrite.ir.query.equivalence import elements_digest
from graphrewrite.ir.saved_model import savers
from graphrewrite.ir.types.tensors import is_lazy


def served_state(model: Model) -> Hashable | None:
    """Equal for served models that differ only in inner names. None for any other model."""
    checkpoint = checkpoint_of(model)
    if not (savers.only_restores(model) and checkpoint.added):
        return None
    roots = sorted((node for node in model.graph if node.is_pinned), key=lambda node: node.name)
    digest = Subgraph({}, [], roots, lambda _: None).digest
    added = {(k, t if is_lazy(t) else elements_digest(t)) for k, t in checkpoint.added.items()}
    weights = frozenset(added), frozenset(checkpoint.keys())
    sizes = sorted(graph.node_count for graph in model.graphs)
    return digest, weights, tuple(sizes), repr(served_signatures(model))

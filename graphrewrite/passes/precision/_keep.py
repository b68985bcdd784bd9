"""The option `keep`: ops, name scopes and tensors that a pass leaves as they are."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite import Model, Node, UsageError
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.errors import suggestion
from graphrewrite.ir.query.node_facts import is_known_op
from graphrewrite.transforms.weight_storage import STORED_SUFFIX


def check_keep(model: Model, keep: Sequence[str]) -> None:
    """Refuses an entry that can match nothing, which is most likely misspelled."""
    for entry in keep:
        nodes = [node for graph in model.graphs for node in graph.nodes]
        if not is_known_op(model, entry) and not any(_matches(node, entry) for node in nodes):
            known = {word for node in nodes for word in (node.op, *node.name.split("/"))}
            raise UsageError(
                f"'{entry}' in keep is neither an op nor a name scope of the model."
                + suggestion(entry, known)
            )


def kept_nodes(model: Model, keep: Sequence[str]) -> set[Node]:
    """The nodes that `keep` names, and all in the functions that these call."""
    if not keep:
        return set()
    nodes = (node for graph in model.graphs for node in graph.nodes)
    kept = {node for node in nodes if any(_matches(node, entry) for entry in keep)}
    called = [f for f in model.functions.values() if not kept.isdisjoint(f.callers)]
    return kept.union(*(graph.nodes for graph in CallGraph.of(model).reached_from(called)))


def _matches(node: Node, entry: str) -> bool:
    # A constant that moves out of a function is reported with underscores for its slashes.
    is_named = entry in (node.op, node.name.replace("/", "_"), f"{node.name}:0")
    # A stored weight loses the suffix of its variable as it is frozen.
    was_stored = node.op == "Const" and f"/{node.name}{STORED_SUFFIX}".endswith(f"/{entry}")
    return is_named or (was_stored and "/" in entry) or f"/{entry.strip('/')}/" in f"/{node.name}/"

"""A workaround for `tf.saved_model.load`, on a model without an object graph.

It copies the top graph through Python's op constructor, to which `mul` and `Mul` are one name. The
suffix that one of them gets can displace an output, which TensorFlow 2.22 then looks up in vain.
"""

from __future__ import annotations

import itertools

from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.node_facts import is_known_by_name


def case_conflicts(graph: Graph) -> list[Node]:
    """The nodes that can be renamed, and whose names differ from another only in case."""
    seen, conflicts = set(), []
    for node in sorted(graph.nodes, key=is_known_by_name, reverse=True):
        if (name := node.name.lower()) in seen and not is_known_by_name(node):
            conflicts.append(node)
        seen.add(name)
    return conflicts


def resolve_case_conflicts(graph: Graph) -> None:
    taken, suffixes = {node.name.lower() for node in graph}, itertools.count(1)
    for node in case_conflicts(graph):
        names = (f"{node.name}_{suffix}" for suffix in suffixes)
        node.name = next(name for name in names if name.lower() not in taken)
        taken.add(node.name.lower())

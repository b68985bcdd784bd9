"""Edits to how a graph is stored, which matter only to parsers other than TensorFlow's."""

from __future__ import annotations

import copy

from graphrewrite.errors import EditError
from graphrewrite.ir.core import type_checks
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import COLOCATION


def store_sorted(graph: Graph) -> None:
    """Stores each node after its producers."""
    ordered = graph.sorted()
    if ordered != list(graph._nodes):
        positions = {id(node._proto): position for position, node in enumerate(ordered)}
        graph._protos.sort(key=lambda proto: positions.get(id(proto), len(positions)))
        graph._nodes = dict.fromkeys(ordered)
        graph._journal.other_changed(function=graph.name)


def has_stored_attr(node: Node, name: str) -> bool:
    """Unlike `name in node.attrs`, this does not count a default."""
    return name in node._proto.attr


def move_attr(node: Node, old: str, new: str) -> None:
    """Renames an attribute. The op need not define the new name, but must do without the old."""
    if COLOCATION in (old, new) or (node.op, old) == ("Const", "value"):
        raise EditError(f"'{old}' cannot be renamed to '{new}'")
    attr, definition = copy.copy(node._proto.attr[old]), node._definition()
    type_checks.check_attr(node, old, None)
    if definition is not None and new in definition.attr_kinds:
        type_checks.check_attr(node, new, attr)
    node._store_attr(new, attr)
    node._store_attr(old, None)

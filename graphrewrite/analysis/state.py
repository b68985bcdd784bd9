"""Which nodes name the same variable, table or queue."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from graphrewrite import ops
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import is_handle
from graphrewrite.ir.saved_model.resources import resource_id


def identity_of(node: Node) -> Hashable:
    """Equal for nodes that may make handles to the same state."""
    return resource_id(node) if isinstance(node.attrs.get("shared_name"), str) else node


def makes_handle(node: Node) -> bool:
    return any(map(is_handle, node.outputs)) and not any(map(is_handle, node.inputs))


def only_names_state(node: Node) -> bool:
    """Whether `node` just gives a handle to a variable or a table, the same in every run."""
    return not node.inputs and (node.op in ops.VARIABLES or node.op in ops.TABLES)


def state_touched_by(node: Node) -> list[Node]:
    """The nodes of its own graph that make the handles which `node` takes."""

    def handles_into(consumer: Node) -> Iterable[Node]:
        return (value.node for value in consumer.inputs if is_handle(value))

    return [found for found in ancestors(handles_into(node), handles_into) if makes_handle(found)]

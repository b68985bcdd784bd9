"""Questions about constants and their readers that several passes ask."""

from __future__ import annotations

import contextlib

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import is_well_formed


def path_to_constant(value: Value) -> list[Node]:
    """The Identity nodes behind a value that is constant, and last its Const."""
    path = [value.node]
    while path[-1].op == "Identity":
        path.append(path[-1].inputs[0].node)
    return path


def is_private(node: Node) -> bool:
    """Whether just one edge leaves the node, and nothing else knows of it."""
    return node.use_count == 1 and not (node.named_by or node.can_be_fed)


def sole_reader(node: Node) -> Node | None:
    """The well-formed node that may absorb `node`, if it reads the first output, and just once."""
    if node.use_count != 1 or not node.outputs or not node.outputs[0].is_exclusive:
        return None
    (reader,) = node.consumers
    return (
        reader
        if is_well_formed(node) and is_well_formed(reader) and not reader.can_be_fed
        else None
    )


def scalar_of(value: Value) -> object:
    """The number that `value` always is, if it is one."""
    tensor = value.constant
    if tensor is not None and not tensor.shape:
        with contextlib.suppress(EditError):
            return tensor.numpy().item()
    return None

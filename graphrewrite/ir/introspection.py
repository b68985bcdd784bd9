"""Facts that the package's own modules need, but that are no part of the public view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphrewrite.ir.node import Node
from graphrewrite.ir.types.op_defs import Slot
from graphrewrite.ir.value import Value
from graphrewrite.runtime.schema import Proto

if TYPE_CHECKING:
    from graphrewrite.ir.model import Model


def inputs_by_port(node: Node) -> dict[str, list[Value]]:
    """The inputs under the names that the op gives them. An empty list of inputs is left out."""
    return _by_port(node._input_slots(), node.inputs)


def outputs_by_port(node: Node) -> dict[str, list[Value]]:
    return _by_port(node._output_slots(), node.outputs)


def _by_port(slots: list[Slot] | None, values: Sequence[Value]) -> dict[str, list[Value]]:
    ports: dict[str, list[Value]] = {}
    for slot, value in zip(slots or (), values, strict=False):
        ports.setdefault(slot.port, []).append(value)
    return ports


def called_functions(node: Node) -> list[str]:
    """The functions that a node names, as its op or in any attribute."""
    return node._called_functions()


def is_registered(node: Node) -> bool:
    """Whether the installed TensorFlow, or the model's library, knows the node's op."""
    definition = node._definition()
    return node.op in node.graph.model.functions or bool(definition and definition.is_registered)


def is_known_op(model: Model, name: str) -> bool:
    """Whether an op has a definition, or else some node of the model has it all the same."""
    return bool(model._find_op(name)) or any(any(graph.find(name)) for graph in model.graphs)


def is_pure_op(node: Node) -> bool:
    """Like `Node.is_pure`, but reading a variable's memory is allowed."""
    definition = node._definition()
    return definition is not None and definition.is_pure


def meta_graph_of(model: Model) -> Proto | None:
    """The MetaGraphDef, only to read, and only where its names are pinned."""
    return model._meta_graph


def serialized_size(node: Node) -> int:
    """The size of a node in a binary file."""
    return node._proto.ByteSize()

"""Queries for the package's own modules that are not part of the public API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from graphrewrite import ops
from graphrewrite.ir.core.function import _handle_data
from graphrewrite.ir.core.holds import Hold
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_defs import Op, Slot
from graphrewrite.ir.types.shapes import Shape, read_shape

AnalysisT = TypeVar("AnalysisT")


def cached_analysis(model: Module, analysis: Callable[[Module], AnalysisT]) -> AnalysisT:
    """`analysis(model)`, shared by all callers until the model is next edited."""
    return model._journal.cached(analysis, lambda: analysis(model))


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


def is_known_op(model: Module, name: str) -> bool:
    """Whether an op has a definition, or else some node of the model has it all the same."""
    return bool(model._find_op(name)) or any(any(graph.find(name)) for graph in model.graphs)


def is_pure_op(node: Node) -> bool:
    """Like `Node.is_pure`, but reading a variable's memory is allowed."""
    definition = node._definition()
    return definition is not None and definition.is_pure


def writes_in_place(node: Node) -> bool:
    """Whether `node` overwrites its first input, which is an ordinary tensor."""
    return node._op in ops.IN_PLACE_UPDATES or node._has_in_place_attr()


def serialized_size(node: Node) -> int:
    """The size of a node in a binary file."""
    return node._proto.ByteSize()


def is_fetched(value: Value) -> bool:
    """Whether something outside the model knows this very tensor, and so its type."""
    references = value._node._references()
    return any(ref.hold is Hold.PIN and ref.index == value._index for ref in references)


def is_known_by_name(node: Node) -> bool:
    """Whether callers use a node's name, or it names the variable or table that the node makes."""
    return node.is_pinned or node.can_be_fed or node.attrs.get("shared_name") == ""


def needs_reference(node: Node, slot: int) -> bool:
    """Whether a node may take an input as a TF1 reference, and not just its value."""
    definition = node._definition()
    if definition is None:
        return not node._is_boundary
    if not any(port.is_ref for port in definition.inputs):
        return False
    slots = node._input_slots()
    return slots is None or slot >= len(slots) or slots[slot].is_ref


def registered_op(node: Node) -> Op | None:
    """The node's op, if the installed TensorFlow has it."""
    definition = node._definition()
    return definition if definition and definition.is_registered else None


def is_private(node: Node) -> bool:
    """Whether just one edge leaves the node, and nothing else knows of it."""
    return node.use_count == 1 and not (node.named_by or node.can_be_fed)


def input_slots(node: Node) -> list[Slot] | None:
    """The types that a node's op takes, which are known even behind an unknown op."""
    slots = [slot for slot in node._input_slots() or () if slot.dtype]
    return slots if len(slots) == len(node._inputs) else None


def recorded_variable(handle: Value) -> tuple[DType, Shape] | None:
    """The dtype and shape that a VarHandleOp or an argument declares for its variable."""
    data = _handle_data(handle)
    return (DType(data[0].dtype), read_shape(data[0].shape)) if len(data) == 1 else None


def is_kernel(node: Node) -> bool:
    """Whether the node is a registered op that runs no function."""
    op = node._definition()
    return op is not None and op.is_registered and not op.takes_functions

"""Small questions and edits about constants that the folding passes share."""

from __future__ import annotations

import contextlib

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import is_well_formed
from graphrewrite.ir.types.tensors import Tensor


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
    """The one node that depends on `node`, if it does so by reading its first output."""
    if not is_private(node) or not node.outputs or not node.outputs[0].use_count:
        return None
    (reader,) = node.consumers
    is_usable = reader in node.graph and not reader.can_be_fed and is_well_formed(reader)
    return reader if is_usable else None


def scalar_of(value: Value) -> object:
    """The number that `value` always is, if it is one."""
    tensor = value.constant
    if tensor is not None and not tensor.shape:
        with contextlib.suppress(EditError):
            return tensor.numpy().item()
    return None


def swap_constant(node: Node, slot: int, tensor: Tensor, role: str) -> None:
    """Has `node` read `tensor` in place of a constant input, where and when that was there."""
    old = node.inputs[slot]
    path = path_to_constant(old)
    new = node.graph.add_constant(tensor, name=f"{node.name}/{role}")
    new.add_control_inputs(control for step in path for control in step.control_inputs)
    new.requested_device, new.tpu_replicate = path[-1].requested_device, path[-1].tpu_replicate
    node.set_input(slot, new.outputs[0])
    node.graph.remove_unused([old.node])

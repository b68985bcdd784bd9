"""Finds the embedding tables that can stay compressed in memory, and the ops that read them."""

from __future__ import annotations

import contextlib
from collections.abc import Set

from graphrewrite import EditError, Model, Node, ancestors
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.passes.precision._channels import uses_of
from graphrewrite.transforms.control_edges import move_waiters
from graphrewrite.transforms.inline_call import Inliner, protection

# A smaller table is expanded whole, since a lookup in a compressed one takes three more ops.
_LARGE_TABLE_BYTES = 2**23


def find_lookups(table: Node) -> list[Node]:
    """The readers of a Const, if it is large and all of them only gather rows."""
    aliases = _aliases(table)
    if not _is_large(table) or any(n.named_by or n.can_be_fed or n.control_inputs for n in aliases):
        return []
    readers = dict.fromkeys(n for alias in aliases for n in alias.consumers if n not in aliases)
    return list(readers) if all(map(_gathers_rows, readers)) else []


def remove_table(table: Node) -> None:
    """Removes a table that has no lookups left. Waiting for a constant orders nothing."""
    aliases = _aliases(table)
    for alias in aliases:
        move_waiters(alias, [])
    table.graph.remove(*aliases, drop_bookkeeping=True)


def inline_lookups(model: Model) -> None:
    """Inlines the calls that lie between a large table and its lookups."""
    tables = [node for node in model.graph.find("Const") if _is_only_gathered(node)]
    inliner, tried = Inliner(model), set[Node]()
    for table in tables:
        while readers := [n for a in _aliases(table) for n in a.consumers if n not in tried]:
            tried.update(readers)
            for node in dict.fromkeys(readers):
                if not node.is_removed and (call := plain_call(node)) and not protection(call):
                    with contextlib.suppress(EditError):  # The table is then expanded whole.
                        inliner.inline(call)


def _is_large(constant: Node) -> bool:
    tensor = constant.outputs[0].constant
    return tensor is not None and tensor.dtype.is_floating and tensor.nbytes >= _LARGE_TABLE_BYTES


def _is_only_gathered(constant: Node) -> bool:
    users = (node for node, _ in uses_of(constant.outputs[0]))
    return _is_large(constant) and all(
        node.op == "Identity" or plain_call(node) or _gathers_rows(node) for node in users
    )


def _aliases(table: Node) -> Set[Node]:
    return ancestors([table], lambda node: (n for n in node.consumers if n.op == "Identity"))


def _gathers_rows(node: Node) -> bool:
    if node.op != "GatherV2":
        return node.op == "Gather"
    return node.inputs[2].literal in (0, (0,)) and not node.attrs["batch_dims"]

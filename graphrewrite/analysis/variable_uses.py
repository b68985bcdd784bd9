"""Follows the handles of variables through calls, branches and loops, to find their uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from graphrewrite import ops
from graphrewrite.analysis.state import identity_of
from graphrewrite.ir.core.calls import Call, type_mismatch
from graphrewrite.ir.core.forwarding import forwarded_from, forwarded_to
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_fetched, needs_reference
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS

READERS = ops.VARIABLE_READS | {"IsVariableInitialized", "DisableCopyOnRead"}
_OTHER_FORWARDERS = ops.PASS_THROUGH - ops.IDENTITIES  # These are not retyped.

_WhyFixed: TypeAlias = Callable[[Node | Graph], str | None]


@dataclass
class Web:
    """Variables, and all the tensors that may carry their handles and so must share a type.

    Variables are in one web when they are aliases, or are passed to the same argument.
    """

    variables: list[Node] = field(default_factory=list)
    carriers: list[Value] = field(default_factory=list)  # Without the variables' own outputs.
    readers: list[Node] = field(default_factory=list)
    obstacle: str | None = None  # Why the variables may change, or the handles are needed as such.


def find_webs(model: Model, ignored: Container[Node] = ()) -> list[Web]:
    """The web of every variable. What the `ignored` nodes do with a handle does not count."""
    variables = [node for graph in model.graphs for node in graph.find(*ops.VARIABLES)]
    namesakes: dict[Hashable, list[Node]] = {}
    for node in variables:
        namesakes.setdefault(identity_of(node), []).append(node)
    why_fixed = functools.cache(_why_fixed)  # A call may take thousands of handles.
    webs: list[Web] = []
    seen: set[Value] = set()
    for variable in (node for node in variables if node.outputs and node.outputs[0] not in seen):
        web, pending = Web(), [variable.outputs[0]]
        seen.update(pending)
        for value in pending:
            is_variable = value.node.op in ops.VARIABLES
            web.variables += [value.node] if is_variable else []
            web.carriers += [] if is_variable else [value]
            near = (
                [n.outputs[0] for n in namesakes.pop(identity_of(value.node), ())]
                if is_variable
                else forwarded_from(value)
            )
            web.obstacle = web.obstacle or _why_needed(value, is_variable or bool(near), why_fixed)
            for node, slot in value.uses:
                # An ordinary op is given the value of a reference.
                if node not in ignored and (not value.is_ref or needs_reference(node, slot)):
                    near += _follow(node, slot, web, why_fixed)
            pending += [other for other in dict.fromkeys(near) if other not in seen]
            seen.update(near)
        web.readers = list(dict.fromkeys(web.readers))
        webs.append(web)
    return webs


def _why_needed(value: Value, is_traced: bool, why_fixed: _WhyFixed) -> str | None:
    node = value.node
    if node.can_be_fed:
        return f"'{node.name}' can be fed"
    if not value.is_ref and is_fetched(value):
        return "its handle is an output of the model"
    if reason := why_fixed(node.graph if node.op == ops.ARGUMENT else node):
        return reason
    if node.op in _OTHER_FORWARDERS or not (is_traced or node.op == ops.ARGUMENT):
        return f"it shares a path with a handle from the {node.op} '{node.name}'"
    return None


def _follow(node: Node, slot: int, web: Web, why_fixed: _WhyFixed) -> list[Value]:
    """Notes one use of a handle in its web, and gives the values that the handle becomes."""
    if node.op in READERS:
        web.readers.append(node)
        return []
    found = None if node.op in _OTHER_FORWARDERS else forwarded_to(node, slot)
    web.obstacle = web.obstacle or why_fixed(node.graph if node.op == ops.RESULT else node)
    if found is None:
        is_write = any(word in node.op for word in ("Assign", "Apply", "Scatter"))
        verb = "writes it" if is_write else "takes its handle"
        web.obstacle = web.obstacle or f"the {node.op} '{node.name}' {verb}"
    return found or []


def _why_fixed(owner: Node | Graph) -> str | None:
    """Why the types that a call passes, or that a function takes, cannot change."""
    if isinstance(owner, Function):
        for caller in owner.callers:
            if Call.of(caller, batched=True) is None:
                return f"the {caller.op} '{caller.name}' also runs '{owner.name}'"
        if owner.named_by or API_IMPLEMENTS in owner.attrs:
            return f"'{owner.name}' must keep its signature"
    if not isinstance(owner, Node) or (call := Call.of(owner, batched=True)) is None:
        return None
    if any(function.is_generic for function in call.functions):
        return f"it is passed to the generic function of '{owner.name}'"
    return type_mismatch(call)

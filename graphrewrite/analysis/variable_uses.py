"""Follows the handles of variables through calls, branches and loops, to find their uses."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field

from graphrewrite import ops
from graphrewrite.analysis.state import identity_of
from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_fetched, needs_reference
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS
from graphrewrite.ops import ARGUMENT, RESULT

READERS = ops.VARIABLE_READS | {"IsVariableInitialized", "DisableCopyOnRead"}
_PASS_HANDLES_ON = ops.V1_ROUTERS | ops.MERGES | ops.IDENTITIES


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
    tracer = _Tracer(model, ignored)
    return [web for node in tracer.variables if (web := tracer.trace(node))]


class _Tracer:
    def __init__(self, model: Model, ignored: Container[Node]) -> None:
        self.variables = [node for graph in model.graphs for node in graph.find(*ops.VARIABLES)]
        self._ignored = ignored
        self._aliases: dict[Hashable, list[Node]] = {}
        for node in self.variables:
            self._aliases.setdefault(identity_of(node), []).append(node)
        self._seen: set[Value] = set()
        # A call may take thousands of handles, so the facts about it are cached.
        self._calls: dict[Node, tuple[Call, list[Function], str | None] | None] = {}
        self._edges: dict[Node | Function, tuple[tuple[Value, ...], tuple[Value, ...]]] = {}
        self._web = Web()

    def trace(self, variable: Node) -> Web | None:
        if not variable.outputs or variable.outputs[0] in self._seen:
            return None
        self._web = web = Web()
        pending = [variable.outputs[0]]
        self._seen.update(pending)
        for value in pending:
            node = value.node
            if node.can_be_fed:
                self._block(f"'{node.name}' can be fed")
            elif not value.is_ref and is_fetched(value):
                self._block("its handle is an output of the model")
            for other in (*self._upstream(value), *self._downstream(value)):
                if other not in self._seen:
                    self._seen.add(other)
                    pending.append(other)
        web.readers = list(dict.fromkeys(web.readers))
        return web

    def _upstream(self, value: Value) -> Iterator[Value]:
        node = value.node
        if node.op in ops.VARIABLES:
            self._web.variables.append(node)
            yield from (alias.outputs[0] for alias in self._aliases.pop(identity_of(node), ()))
            return
        self._web.carriers.append(value)
        if node.op == ARGUMENT and isinstance(node.graph, Function):
            for call in self._callers(node.graph):
                yield self._ends(call.node)[0][call.first_operand + node.attrs["index"]]
        elif found := self._call(node):
            call, functions = found
            if call.kind is CallKind.WHILE:
                yield self._ends(node)[0][value.index]
                functions = functions[1:]
            yield from (self._ends(function)[1][value.index] for function in functions)
        elif node.op == "IdentityN":
            yield self._ends(node)[0][value.index]
        elif node.op in _PASS_HANDLES_ON:
            yield from node.inputs if node.op in ops.MERGES else node.inputs[:1]
        else:
            self._block(f"it shares a path with a handle from the {node.op} '{node.name}'")

    def _downstream(self, value: Value) -> Iterator[Value]:
        for node, slot in value.uses:
            if node in self._ignored:
                continue
            if value.is_ref and not needs_reference(node, slot):
                continue  # An ordinary op, which is given the variable's value.
            if node.op in READERS:
                self._web.readers.append(node)
            elif node.op == RESULT and isinstance(node.graph, Function):
                for call in self._callers(node.graph):
                    if call.kind is CallKind.WHILE and node.graph is call.functions[0]:
                        self._block(f"the condition of '{call.node.name}' returns its handle")
                    else:
                        yield self._ends(call.node)[1][node.attrs["index"]]
            elif (found := self._call(node)) and slot >= found[0].first_operand:
                call, functions = found
                yield from (self._ends(f)[0][slot - call.first_operand] for f in functions)
                if call.kind is CallKind.WHILE:
                    yield self._ends(node)[1][slot]
            elif node.op == "IdentityN":
                yield self._ends(node)[1][slot]
            elif node.op in _PASS_HANDLES_ON and (slot == 0 or node.op in ops.MERGES):
                yield from node.outputs[:1] if node.op in ops.MERGES else node.outputs
            else:
                is_write = any(word in node.op for word in ("Assign", "Apply", "Scatter"))
                verb = "writes it" if is_write else "takes its handle"
                self._block(f"the {node.op} '{node.name}' {verb}")

    def _call(self, node: Node) -> tuple[Call, list[Function]] | None:
        """The view and functions of a call whose signature can change."""
        if node not in self._calls:
            call = Call.of(node)
            self._calls[node] = (call, call.functions, _why_fixed(call)) if call else None
        found = self._calls[node]
        if found is None:
            return None
        call, functions, reason = found
        if reason:
            self._block(reason)
            return None
        return call, functions

    def _callers(self, function: Function) -> Iterator[Call]:
        for caller in function.callers:
            if found := self._call(caller):
                yield found[0]
            else:
                self._block(f"the {caller.op} '{caller.name}' also runs '{function.name}'")
        if function.named_by or API_IMPLEMENTS in function.attrs:
            self._block(f"'{function.name}' must keep its signature")

    def _ends(self, owner: Node | Function) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        """What goes into a node or function, and what comes out."""
        if owner not in self._edges:
            if isinstance(owner, Function):
                self._edges[owner] = owner.arguments, owner.results
            else:
                self._edges[owner] = owner.inputs, owner.outputs
        return self._edges[owner]

    def _block(self, reason: str) -> None:
        self._web.obstacle = self._web.obstacle or reason


def _why_fixed(call: Call) -> str | None:
    if any(function.is_generic for function in call.functions):
        return f"it is passed to the generic function of '{call.node.name}'"
    return type_mismatch(call)

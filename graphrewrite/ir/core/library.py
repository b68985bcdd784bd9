"""A model's functions, and who uses which."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from graphrewrite.errors import EditError
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph, delete_all
from graphrewrite.ir.core.holds import Holder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS, API_PREFERRED_DEVICE, GRADIENT_HALVES
from graphrewrite.ir.types.attrs import functions_named_in
from graphrewrite.runtime.schema import Proto

if TYPE_CHECKING:
    from graphrewrite.ir.core.module import Module

# What ties a function to others that share its signature. A copy drops these.
_GROUP_ATTRS = (API_IMPLEMENTS, API_PREFERRED_DEVICE, *GRADIENT_HALVES)


class Functions(Mapping[str, Function]):
    """The function library, by name. It is safe to edit while going through it."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._functions: dict[str, Function] = {}
        self._shadowed: list[Function] = []  # Later functions with a name that is taken.
        for proto in self._library.function:
            function = Function(model, proto)
            if self._functions.setdefault(function.name, function) is not function:
                self._shadowed.append(function)
        self._gradients = {e.function_name: e.gradient_func for e in self._library.gradient}
        self._callers: dict[str, Counter[Node]] | None = None  # Costs a look at every attribute.
        self._holders: dict[str, list[Holder]] | None = None
        self._groups: dict[str, list[str]] | None = None
        self._suspects: dict[str, None] = {}  # Functions that may have lost their last use.
        self._discarded: list[Proto] = []
        self._next_number: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"<Functions {reprlib.repr(list(self._functions))}>"

    def __getitem__(self, name: str) -> Function:
        return self._functions[name]

    def __contains__(self, name: object) -> bool:
        return name in self._functions

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(self._functions) if name in self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def add(self, name: str) -> Function:
        """Adds an empty function. Its name gets a number, as TensorFlow's own names have."""
        proto = self._library.function.add()
        proto.signature.name = self._unique_name(name)
        return self._register(Function(self._model, proto))

    def copy(self, function: Function) -> Function:
        """Adds a copy that nothing uses, and that belongs to no `api_implements` group."""
        if function._is_dirty:
            function._flush()
        proto = self._library.function.add()
        proto.CopyFrom(function._proto)
        proto.signature.name = self._unique_name(function.name)
        for name in _GROUP_ATTRS:
            proto.attr.pop(name, None)
        copy = Function(self._model, proto)
        self._register(copy)
        copy._take_state_from(function)
        for node in copy.nodes:
            self._acquire(node, node._called_functions())
        return copy

    def remove(self, *functions: Function) -> None:
        """Removes functions, with their gradient entries. Refuses while anything else uses one."""
        removed = {function.name: function for function in functions}
        for name, function in removed.items():
            if self._functions.get(name) is not function:
                raise EditError(f"'{name}' is not in the library")
            if obstacle := self._obstacle_to_removal(function, removed):
                raise EditError(f"'{name}' cannot be removed: {obstacle}")
        for name, function in removed.items():
            for node in function.nodes:
                self._release(node, node._called_functions())
            for node in function.nodes:
                node._is_removed = True
            self._model._journal.forget((*function.nodes, *function._boundary()))
            del self._functions[name]
            (self._callers or {}).pop(name, None)  # A new function may get the name.
            self._discarded.append(function._proto)
            self._model._journal.function_removed(name)
            if self._groups is not None and name in (group := self._group_of(function)):
                group.remove(name)
        if not self._gradients.keys().isdisjoint(removed):
            self._remove_gradient_entries(removed)

    def reachable(self, graphs: Iterable[Graph] | None = None) -> list[Function]:
        """The functions that `graphs` may run; by default, all that the model needs.

        That includes gradients, and the `api_implements` siblings that Grappler may swap in.
        """
        callees: dict[Graph, list[str]] = {}
        for name in self._functions:
            for caller in self._callers_of(name):
                callees.setdefault(caller._graph, []).append(name)
        pending = [n for graph in graphs or [self._model._graph] for n in callees.get(graph, ())]
        if graphs is None:
            pending += self._roots()
        found: dict[str, Function] = {}
        while pending:
            name = pending.pop()
            if name in self._functions and name not in found:
                function = found[name] = self._functions[name]
                pending += [*callees.get(function, ()), *self._alternatives(function)]
                pending += functions_named_in(function._proto.attr)
                pending.append(self._gradients.get(name, ""))
        return [function for name, function in self._functions.items() if name in found]

    # The rest is for the graph view itself.

    @property
    def _library(self) -> Proto:
        return self._model._graph_def.library

    def _register(self, function: Function) -> Function:
        self._functions[function.name] = function
        self._suspects[function.name] = None
        self._model._journal.function_added(function.name)
        return function

    def _unique_name(self, wanted: str) -> str:
        # Fingerprinting needs a concrete function's name to end in a number.
        stem = re.sub(r"_[0-9]+$", "", wanted)
        while True:
            number = self._next_number[stem] = self._next_number.get(stem, 0) + 1
            if self._model._find_op(name := f"{stem}_{number}") is None:
                return name

    def _callers_of(self, name: str) -> Mapping[Node, int]:
        if self._callers is None:
            self._callers = {}
            for graph in self._model.graphs:
                for node in graph.nodes:
                    self._acquire(node, node._called_functions())
        return self._callers.get(name, {})

    def _acquire(self, node: Node, names: list[str]) -> None:
        if self._callers is not None:
            for name in names:
                if name in self._functions:
                    self._callers.setdefault(name, Counter())[node] += 1

    def _release(self, node: Node, names: list[str]) -> None:
        for name in names:
            if name in self._functions:
                self._suspects[name] = None
                callers = (self._callers or {}).get(name, Counter())
                if node in callers:
                    callers[node] -= 1
                    if not callers[node]:
                        del callers[node]

    def _roots(self) -> list[str]:
        registered = [entry.gradient_func for entry in self._library.registered_gradients]
        return [*self._model._names.object_graph_functions, *registered]

    def _holders_of(self, function: Function) -> tuple[Holder, ...]:
        if self._holders is None:
            held = [
                (name, Holder.OBJECT_GRAPH) for name in self._model._names.object_graph_functions
            ]
            for entry in (*self._library.gradient, *self._library.registered_gradients):
                held.append((entry.gradient_func, Holder.CUSTOM_GRADIENT))
            for other in self._functions.values():
                held += [(n, Holder.FUNCTION_ATTR) for n in functions_named_in(other._proto.attr)]
            self._holders = {}
            for name, holder in held:
                self._holders.setdefault(name, []).append(holder)
        return tuple(dict.fromkeys(self._holders.get(function.name, ())))

    def _group_of(self, function: Function) -> list[str]:
        """The functions that implement the same interface, this one included."""
        if API_IMPLEMENTS not in function._proto.attr:
            return []
        if self._groups is None:
            self._groups = {}
            for name, other in self._functions.items():
                if API_IMPLEMENTS in other._proto.attr:
                    self._groups.setdefault(str(other.attrs[API_IMPLEMENTS]), []).append(name)
        return self._groups.get(str(function.attrs[API_IMPLEMENTS]), [])

    def _alternatives(self, function: Function) -> list[str]:
        """The siblings that Grappler may swap in.

        It swaps like for like, so the halves of a gradient are needed only by other halves, or
        where Python can make new ones by differentiating the object graph's functions.
        """
        group = self._group_of(function)
        if not group or is_gradient_half(function) or self._model._names.object_graph_functions:
            return group
        return [name for name in group if not is_gradient_half(self._functions[name])]

    def _attrs_changed(self, function: Function) -> None:
        self._groups = None
        self._model._journal.other_changed(function=function.name)

    def _obstacle_to_removal(
        self, function: Function, removed: Mapping[str, Function]
    ) -> str | None:
        for caller in self._callers_of(function.name):
            if caller._graph.name not in removed:
                return f"'{caller._name}' calls it"
        holders = self._holders_of(function)
        if holders == (Holder.CUSTOM_GRADIENT,) and function.name not in self._roots():
            entries = (e for e in self._library.gradient if e.gradient_func == function.name)
            if all(entry.function_name in removed for entry in entries):
                return None
        return f"{holders[0].value} names it" if holders else None

    def _remove_gradient_entries(self, names: Container[str]) -> None:
        entries = self._library.gradient
        for index in reversed(range(len(entries))):
            if entries[index].function_name in names:
                self._suspects[entries[index].gradient_func] = None
                self._gradients.pop(entries[index].function_name, None)
                del entries[index]
        self._holders = None

    def _remove_orphans(self) -> None:
        """Removes the functions that edits have left unused, but not those that always were."""
        while self._suspects:
            name, _ = self._suspects.popitem()
            if name in self._functions:
                group = self._group_of(self._functions[name]) or [name]
                removed = {member: self._functions[member] for member in group}
                if not any(self._obstacle_to_removal(f, removed) for f in removed.values()):
                    self.remove(*removed.values())

    def _flush(self) -> None:
        for function in self._functions.values():
            if function._is_dirty:
                function._flush()
        delete_all(self._library.function, self._discarded)
        self._discarded = []


def is_gradient_half(function: Function) -> bool:
    """Whether it is the forward or the backward function that TensorFlow made for a gradient."""
    return any(name in function._proto.attr for name in GRADIENT_HALVES)


def functions_with_gradients(model: Module) -> list[Function]:
    """The functions that the library gives a gradient function, as a Defun's `grad_func` does."""
    library = model._functions
    return [library[name] for name in library._gradients if name in library]


def remove_orphaned_functions(model: Module) -> None:
    model._functions._remove_orphans()

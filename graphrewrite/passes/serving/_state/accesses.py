"""Where one graph reads and writes a variable, and in which order."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass

from graphrewrite import Call, CallKind, Declined, DType, Function, Node, Value, ancestors, ops
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.analysis.variable_uses import READERS
from graphrewrite.ir.query.node_facts import is_fetched, needs_reference
from graphrewrite.passes.serving._state.updates import UPDATES

_FORWARDERS = ops.IDENTITIES | {"Switch", "RefSwitch"}
# Their results may share the memory of a TF1 ref variable, which an update overwrites in place.
_VIEWS = ops.IDENTITIES | ops.GRADIENT_STOPS | ops.RESHAPES | ops.SELECTIONS | {"IdentityN"}


@dataclass(frozen=True)
class Order:
    """The order of the accesses in one run."""

    previous: dict[Node, Node | None]
    """For each access, the last write before it."""
    last: Node | None


class Accesses:
    """The nodes of a scope that use a variable. A call writes it if one of its functions does.

    Raises `Declined` for a use that has no equivalent on values. The snapshot of a TF1 ref variable
    shares its memory, so it counts as a handle, and the nodes that take it are the reads.
    """

    def __init__(
        self, roots: Sequence[Value], scope: Set[Node], callers: Collection[Function] = ()
    ) -> None:
        self.roots, self.graph = roots, roots[0].node.graph
        self.is_ref = roots[0].dtype is not DType.RESOURCE
        self.handles = dict.fromkeys(roots)
        """The roots, and the values that pass them on."""
        self.slots: dict[Node, list[int]] = {}
        """The positions at which each access takes a handle."""
        self.returns: list[Node] = []
        self._idle: set[Node] = set()  # The calls that are given the handle, and do not use it.
        self._scope, self._callers = scope, callers
        pending = list(roots)
        for handle in pending:
            for node, slot in handle.uses:
                new = [value for value in self._visit(node, slot) if value not in self.handles]
                self.handles.update(dict.fromkeys(new))
                pending += new
        writes = {node for node in self.slots if self._is_write(node)}
        self.writes = [node for node in self.graph.sorted() if node in writes] if writes else []
        self._regions = V1Regions(self.graph)
        for write in self.writes:
            if any(isinstance(region, str) for region in self._regions.around(write)):
                raise Declined(f"'{write.name}' writes it inside a TF1 loop")

    @classmethod
    def in_function(
        cls, function: Function, indices: Sequence[int], callers: Collection[Function] = ()
    ) -> tuple[Accesses, Order]:
        """The accesses through some arguments, which are all handles to the same variable."""
        if function in callers:
            raise Declined(f"it is passed to the recursive function '{function.name}'")
        roots = [function.arguments[index] for index in indices]
        accesses = cls(roots, set(function.nodes), [*callers, function])
        live = ancestors([*(value.node for value in function.results), *function.control_outputs])
        for write in (write for write in accesses.writes if write not in live):
            raise Declined(f"nothing in '{function.name}' waits for the write '{write.name}'")
        order = accesses.order(live)
        return accesses, Order(dict.fromkeys(accesses.slots) | order.previous, order.last)

    def call_of(self, node: Node) -> Call | None:
        """The view of an access that passes the handle on to functions."""
        return None if self.is_ref else Call.of(node)

    def branches_around(self, node: Node) -> list[tuple[Value, int]]:
        """The predicates of the TF1 conditionals around a node, each with its side. Inner first."""
        regions = (region for region in self._regions.around(node) if isinstance(region, tuple))
        return sorted(
            {(predicate.source, side) for predicate, side in regions},
            key=lambda branch: (
                -len(self._regions.around(branch[0].node)),
                branch[0].name,
            ),
        )

    def order(self, run: Set[Node], fetched: Collection[Value] = ()) -> Order:
        """Raises `Declined` where the result depends on which of two nodes happens to run first."""
        writes = [node for node in self.writes if node in run]
        before = {write: ancestors([write]) for write in writes}
        after = {write: ancestors([write], lambda node: node.users) for write in writes}

        @functools.cache
        def previous(node: Node) -> Node | None:
            found = None
            for position, write in enumerate(() if node in self._idle else writes):
                if write is node or node in before[write]:
                    continue
                if node in after[write]:
                    found = write
                elif not self._exclude_each_other(node, write):
                    raise Declined(
                        f"no edge orders '{node.name}' and the write '{write.name}', so the result "
                        "depends on which runs first"
                    )
                elif node in before and position < writes.index(node):
                    found = write  # It leaves the value as it is when `node` runs.
            return found

        last = writes[-1] if writes else None
        accesses = [node for node in self.slots if node in run]
        for view in (node for node in accesses if self.is_ref and node.op in _VIEWS):
            readers = ancestors([view], lambda n: n.consumers if n.op in _VIEWS else ())
            seen = {previous(node) for node in readers if node in run}
            if any(value.node in readers and value.node.op in _VIEWS for value in fetched):
                seen.add(last)
            if len(seen) > 1:
                raise Declined(f"'{view.name}' may share its memory, and is used after a write")
        return Order({node: previous(node) for node in accesses}, last)

    def _visit(self, node: Node, slot: int) -> Sequence[Value]:
        """Notes one use of a handle, and gives the handles that come of it."""
        if node.op == ops.RESULT:
            self.returns.append(node)
        if node not in self._scope:
            return ()
        is_invariant = node.op in ops.ENTERS and node.attrs["is_constant"]
        is_seen_outside = node.can_be_fed or any(map(is_fetched, node.outputs))
        if slot == 0 and (node.op in _FORWARDERS or is_invariant) and not is_seen_outside:
            return node.outputs
        self.slots.setdefault(node, []).append(slot)
        if slot == 0 and node.op in UPDATES and (not self.is_ref or needs_reference(node, 0)):
            if self.is_ref and not node.attrs.get("validate_shape", True):
                raise Declined(f"'{node.name}' may change its shape")
            return node.outputs
        if call := self.call_of(node):
            return node.outputs[slot : slot + 1] if call.kind is CallKind.WHILE else ()
        is_read = node.op in READERS and node.attrs.get("batch_dims", 0) >= 0
        if not is_read and (not self.is_ref or needs_reference(node, slot)):
            raise Declined(f"the {node.op} '{node.name}' needs the variable itself")
        return ()

    def _is_write(self, node: Node) -> bool:
        slots, call = self.slots[node], self.call_of(node)
        if call is None:
            return node.op in UPDATES and 0 in slots
        indices = [slot - call.first_operand for slot in slots]
        inner = [self.in_function(f, indices, self._callers)[0] for f in call.functions]
        for accesses in inner:
            returned = sorted(result.attrs["index"] for result in accesses.returns)
            is_body = call.kind is CallKind.WHILE and accesses is inner[1]
            if returned != (sorted(indices) if is_body else []):
                raise Declined(f"'{accesses.graph.name}' returns or swaps its handle")
        if call.kind is CallKind.WHILE and inner[0].writes:
            raise Declined(f"the condition of the loop '{node.name}' writes it")
        if all(accesses._idle.issuperset(accesses.slots) for accesses in inner):
            self._idle.add(node)
        return any(accesses.writes for accesses in inner)

    def _exclude_each_other(self, node: Node, other: Node) -> bool:
        theirs = self.branches_around(other)
        return any(
            (predicate, 1 - side) in theirs for predicate, side in self.branches_around(node)
        )

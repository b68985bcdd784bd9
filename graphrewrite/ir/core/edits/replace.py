"""`Graph.replace`: removes a node, and keeps its control edges, placement and name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.holds import Hold
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.tf1_frames import is_pivot, loop_pivots
from graphrewrite.ir.core.value import Value, check_values
from graphrewrite.ir.types.attr_names import ASSIGNED_DEVICE, CLUSTER_ATTRS, OUTPUT_SHAPES
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.ir.types.shapes import Shape, read_shape

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph


Replacement: TypeAlias = Node | Value | Sequence[Value | None]


def replace(graph: Graph, node: Node, replacement: Replacement, ignoring: list[Value]) -> None:
    plan = _Replacement(graph, node, replacement, ignoring)
    plan.check()
    plan.commit()


def waits_for_its_edges(node: Node) -> bool:
    """A Merge waits for just one input, and a node that is fed does not run at all."""
    return node._op not in ops.MERGES and not node.can_be_fed


def only_enters_a_constant(node: Node) -> bool:
    """Whether it brings a constant into a TF1 loop, and no order or condition with it."""
    if not (node._is_loop_invariant() and node.outputs[0].constant):
        return False
    while all(is_pivot(control) for control in node._control_inputs):
        if not node._inputs:
            return True
        node = node._inputs[0]._node
    return False


class _Replacement:
    """One replacement, worked out in full before anything is changed.

    `fresh` are the nodes that were added for it and serve nothing else, so they may inherit from
    the old node. The `successor` takes its name and control edges: the fresh node with the same
    outputs, or else a new Identity, IdentityN or NoOp that forwards the replacement.
    """

    def __init__(
        self, graph: Graph, node: Node, replacement: Replacement, ignoring: list[Value]
    ) -> None:
        self.graph, self.node = graph, node
        graph._check_members(node)
        self.given = _listed(replacement)
        self.values = [value for value in self.given if value is not None]
        roots = [replacement] if isinstance(replacement, Node) else (v._node for v in self.values)
        self.roots = list(dict.fromkeys(roots))
        graph._check_members(*self.roots, *(value._node for value in ignoring))
        self._check_fit()
        while self.given and self.given[-1] is None:
            self.given.pop()
        self.has_gaps = None in self.given
        self.fresh = self._find_fresh()
        self.controls = dict(node._control_inputs)
        self.awaited: dict[Value, None] = {}  # Values that the replacement must still wait for.
        self._trace_bypassed(ignoring)

        whole = len(self.roots) == 1 and self.given == list(self.roots[0].outputs)
        self.successor = self.roots[0] if whole and self.roots[0] in self.fresh else None
        self.why_forwarded = None if self.successor else self._why_forwarded()

    def _find_fresh(self) -> dict[Node, None]:
        added = self.graph._journal.total.added
        fresh: dict[Node, None] = {}
        edges_from_fresh: Counter[Node] = Counter()
        pending = list(self.roots)
        while pending:
            node = pending.pop()
            if node in fresh or node not in added or node is self.node:
                continue
            if node._is_boundary or node.named_by or edges_from_fresh[node] != node.use_count:
                continue
            fresh[node] = None
            producers = [*(value._node for value in node._inputs), *node._control_inputs]
            edges_from_fresh.update(producers)
            pending += producers
        return fresh

    def _trace_bypassed(self, ignoring: list[Value]) -> None:
        """Walks up from the old node until it meets what the replacement still depends on."""
        kept_values, kept_nodes = set(self.values), set(self.roots)
        for node in (*self.roots, *self.fresh):
            if waits_for_its_edges(node):
                kept_values.update(node._inputs)
                kept_nodes.update(node._control_inputs)
        if self.node in kept_nodes or any(value._node is self.node for value in kept_values):
            raise EditError(f"the replacement depends on '{self.node._name}'; use `redirect`")
        kept_nodes.update(value._node for value in kept_values)
        if self.graph.has_v1_control_flow and self.node._op not in ops.MERGES:
            self.awaited.update({value: None for value in ignoring if value not in kept_values})

        kept_values.update(ignoring)
        pending = list(self.node._inputs)
        bypassed = {self.node}
        while pending:
            value = pending.pop()
            node = value._node
            is_kept = value in kept_values or (node in kept_nodes and node._op not in ops.SWITCHES)
            if is_kept or node in bypassed:
                continue
            if node.can_be_fed:
                raise EditError(f"'{node._name}' can be fed, so it cannot be bypassed")
            if node.is_pure:
                bypassed.add(node)
                self.controls.update(node._control_inputs)
                pending += node._inputs
            elif only_enters_a_constant(node):
                continue
            elif not node._is_boundary or self.graph.has_v1_control_flow:
                self.awaited[value] = None
        for root in self.roots:
            self.controls.pop(root, None)
        if len(self.roots) == 1 and waits_for_its_edges(self.roots[0]):
            for control in self.roots[0]._control_inputs:
                self.controls.pop(control, None)

    def _why_forwarded(self) -> str | None:
        node = self.node
        has_switch = any(root._op in ops.SWITCHES for root in self.roots)
        for reference in node._references():
            follows = reference.hold is Hold.FOLLOW and reference.index is not None
            if reference.hold >= Hold.FOLLOW and (has_switch or not follows):
                return f"{reference.role} names it"
        if (self.controls or self.awaited) and not all(root in self.fresh for root in self.roots):
            return "it waits for other nodes"
        if node._control_consumers:
            if not self.roots or has_switch or any(root.can_be_fed for root in self.roots):
                return "other nodes wait for it, and a control edge cannot name a tensor"
            if any(root._is_boundary for root in self.roots) and any(
                consumer._is_boundary for consumer in node._control_consumers
            ):
                return "it is a control output"
        if self.graph._colocation.is_anchor(node):
            return "other nodes are colocated with it"
        if any(new.is_ref and not old.is_ref for old, new in self._pairs()):
            return "it reads a variable"
        return None

    def _pairs(self) -> list[tuple[Value, Value]]:
        pairs = zip(self.node.outputs, self.given, strict=False)
        return [(old, new) for old, new in pairs if new is not None]

    def _check_fit(self) -> None:
        node = self.node
        if node._is_boundary:
            raise EditError(f"'{node._name}' belongs to the function's signature")
        if node.can_be_fed:
            raise EditError(f"'{node._name}' can be fed, so it cannot be replaced")
        if self.graph._by_name.get(node._name) is not node:
            raise EditError(f"another node is named '{node._name}' too")
        if node._output_slots() is None:
            raise EditError(f"the outputs of the op '{node._op}' are not known")
        outputs = node.outputs
        if len(self.given) != len(outputs):
            hint = "; give None for each that nothing reads" * (len(self.given) < len(outputs))
            raise EditError(
                f"'{node._name}' has {len(outputs)} outputs, not {len(self.given)}{hint}"
            )
        named = {ref.index: ref for ref in node._references() if ref.hold >= Hold.FOLLOW}
        for old, new in zip(outputs, self.given, strict=True):
            if new is None and (old._uses or old._index in named):
                user = f"'{old.consumers[0]._name}'" if old._uses else named[old._index].role
                raise EditError(f"{old.name} needs a replacement, since {user} uses it")
        if any(value._uses and value._slot() is None for value in node._outputs.values()):
            raise EditError(f"an output that '{node._name}' does not have is in use")
        for old, new in self._pairs():
            new._check_stands_for(old)
            for consumer, slot in old._uses:
                consumer._check_input(slot, new)

    def check(self) -> None:
        node = self.node
        if self.why_forwarded and any(value.is_ref for value in node.outputs):
            raise EditError(f"'{node._name}' must stay a reference: {self.why_forwarded}")
        stays_const = self.successor is not None and self.successor._op == "Const"
        if not stays_const and any(reference.needs_const for reference in node._references()):
            raise EditError(f"'{node._name}' must stay a Const for the object graph")
        if node._control_consumers and node._op in ops.SWITCHES and not self.successor:
            raise EditError(f"other nodes wait for the Switch '{node._name}'")
        if any(root in node._control_consumers for root in self.roots):
            raise EditError(f"the replacement waits for '{node._name}'")
        if (
            self.why_forwarded
            and node._op == ops.forwarding_op(len(self.given))
            and node._inputs == self.values
        ):
            raise EditError(f"'{node._name}' must stay: {self.why_forwarded}")

    def commit(self) -> None:
        graph, node = self.graph, self.node
        waits = [*self.controls, *graph.control_edges_for(self.awaited)]
        # Whatever else is fresh comes after these, and a Merge would not pass deadness on.
        entries = [n for n in self.fresh if not any(v._node in self.fresh for v in n._inputs)]
        for entry in entries:
            entry.add_control_inputs(waits)
        if graph._has_v1_loops():
            self._tie_into_loop([n for n in entries if not (n._inputs or n._control_inputs)])
        if self.why_forwarded:
            # An output that nothing reads only has to keep the places of those after it.
            forwarded = [value or self.values[0] for value in self.given]
            olds = zip(node.outputs, self.given, strict=False)
            dtypes = [(old if new else self.values[0]).dtype for old, new in olds]
            attrs = {"T": dtypes if len(dtypes) > 1 else dtypes[0]} if dtypes else {}
            waits += [] if self.values else self.roots
            self.successor = graph.add(
                ops.forwarding_op(len(self.given)),
                forwarded,
                attrs=attrs,
                control_inputs=waits,
            )
            self.fresh[self.successor] = None
            self.given, self.roots = list(self.successor.outputs), [self.successor]
        for new in self.fresh:
            inherit_placement(new, like=node)

        for old, new_value in self._pairs():
            for consumer, slot in list(old._uses):
                consumer._rewire(slot, new_value)
        for consumer in node.control_consumers:
            consumer.add_control_inputs(self.roots)
            consumer.remove_control_inputs([node])
        if self.successor:
            graph._colocation.move_followers(node, self.successor)
        takes_name = node.is_pinned or self.successor in graph._unnamed
        self._move_references()

        producers = [*(value._node for value in node._inputs), *node._control_inputs]
        origin, shapes = graph._origin(node), self._recorded_shapes()
        graph.remove(node)
        if self.successor and takes_name:
            graph._set_name(self.successor, node._name)
            graph._origins[self.successor] = origin
            if shapes and None not in shapes and OUTPUT_SHAPES not in self.successor.attrs:
                self.successor._store_attr(OUTPUT_SHAPES, encode(OUTPUT_SHAPES, shapes))
        graph.remove_unused(producer for producer in producers if producer not in self.roots)

    def _tie_into_loop(self, sources: list[Node]) -> None:
        """Only an edge puts a new node without inputs, such as a Const, into a TF1 loop."""
        node = self.node
        if not sources or any(n._op in ops.V1_CONTROL_FLOW for n in (node, *self.fresh)):
            return
        pivots = loop_pivots(node)
        for source in sources:
            source.add_control_inputs(pivots)

    def _recorded_shapes(self) -> list[Shape | None]:
        """Those of the old outputs that the successor has too; None where one is not recorded."""
        attrs = self.node._proto.attr
        if OUTPUT_SHAPES not in attrs or self.has_gaps:
            return []
        shapes = list(map(read_shape, attrs[OUTPUT_SHAPES].list.shape))
        return [*shapes, *[None] * len(self.given)][: len(self.given)]

    def _move_references(self) -> None:
        for reference in self.graph._references.pop(self.node, ()):
            if reference.hold < Hold.FOLLOW:
                reference.node = None
            elif self.successor:
                self.graph._hold(reference, self.successor)
            elif reference.index is not None and reference.index < len(self.given):
                value = self.given[reference.index]
                assert value is not None
                reference.index = value._index
                self.graph._hold(reference, value._node)


def _listed(replacement: Replacement) -> list[Value | None]:
    if isinstance(replacement, Node):
        return list(replacement.outputs)
    if isinstance(replacement, Value):
        return [replacement]
    if isinstance(replacement, Sequence) and not isinstance(replacement, str):
        check_values([item for item in replacement if item is not None])
        return list(replacement)
    raise EditError(f"a replacement is a node, a value or a list of values, not {replacement!r}")


def join_cluster(new: Node, *, like: Node) -> None:
    """Copies the XLA or TPU cluster marks of `like`, since a node without them splits a cluster."""
    marks = like._proto.attr
    for name in CLUSTER_ATTRS:
        if name in marks and name not in new._proto.attr:
            new._store_attr(name, marks[name])


def inherit_placement(new: Node, *, like: Node) -> None:
    """Gives a new node the cluster, TF1 context and, unless it has one, the device of another."""
    graph, marks = new._graph, like._proto.attr
    graph._model._names.join_contexts(new, like=like)
    join_cluster(new, like=like)
    # A node that follows its variable may request a device that it never runs on.
    if new.device or new.colocated_with or (like._touches_state() and not new._touches_state()):
        return
    device = parse_device(like.device)
    needs_host = new._op == "Const" and new.outputs[0].dtype in HOST_ONLY_DTYPES
    if needs_host and (like.colocated_with or (device and device.is_accelerator)):
        return
    new._proto.device = like.requested_device
    if like.assigned_device:
        new._store_attr(ASSIGNED_DEVICE, marks[ASSIGNED_DEVICE])
    graph._colocation.set(new, like.colocated_with)

from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, DType, Function, Graph, Model, ModelPass, Node, Shape, Value, ops
from graphrewrite.analysis.control_deps import ControlDeps, Dependency
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.node import producers
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.query.equivalence import special_marks
from graphrewrite.ir.types.attr_names import GRADIENT_OP_TYPE, OUTPUT_SHAPES
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ops import ARGUMENT, CONTROL_RESULT, RESULT
from graphrewrite.passes.cleanup._control_edges import (
    is_plain,
    redundant_control_edges,
)
from graphrewrite.transforms.control_edges import move_waiters

_REMOVABLE = frozenset({"Identity", "IdentityN", "NoOp"})
_SHAPE_ARITHMETIC = frozenset(
    {"Const", "Shape", "Cast", "Slice", "StridedSlice", "Pack", "ConcatV2"}
)
_OWN_RESULT = "it gives a function's result a tensor of its own"
_MAX_MOVED_EDGES = 16  # Moving more edges along a chain would be quadratic.


@dataclass(frozen=True, kw_only=True)
class RemoveIdentities(ModelPass):
    """Removes Identity, IdentityN and NoOp nodes and redundant control edges.

    The readers of such a node read its input instead, and wait for what it waited for, unless
    that takes more edges than it saves. A control edge goes when another path implies it, or when
    it comes from nodes that only compute values; such nodes then run only if something reads them.
    An edge from shape arithmetic that nothing reads moves to the tensor whose shape it is.

    A node stays if it is named by a signature, a collection or a colocation constraint; carries a
    custom gradient or another mark; reads a TF1 variable; stands for one side of a Switch or
    opens a TF1 loop's body; moves a tensor to another device; or records a more exact shape than
    its input has.
    """

    def run(self, model: Model, ctx: Context) -> None:
        deps = ControlDeps(Effects.of(model))
        for graph in model.graphs:
            kept: dict[Node, str] = {}
            _bypass_unread_shapes(graph)
            while _drop_control_edges(graph, deps, ctx) | _bypass_all(graph, deps, kept):
                _bypass_unread_shapes(graph)
                kept.clear()
            for node, reason in kept.items():
                ctx.skip(node, reason)


def _drop_control_edges(graph: Graph, deps: ControlDeps, ctx: Context) -> bool:
    redundant = list(redundant_control_edges(graph, deps))
    for node, controls in redundant:
        node.remove_control_inputs(controls)
        ctx.count("control edges", len(controls))
    graph.remove_unused(control for _, controls in redundant for control in controls)
    return bool(redundant)


def _bypass_unread_shapes(graph: Graph) -> None:
    """Moves control edges from unread shape arithmetic to the tensors whose shapes it reads."""
    pending = [node for node in graph.find(*_SHAPE_ARITHMETIC) if node.control_consumers]
    while pending:
        node = pending.pop()
        if node.is_removed or not _is_unread_shape(node):
            continue
        before = node.producers
        move_waiters(node, before)
        graph.remove(node)
        pending += before


def _is_unread_shape(node: Node) -> bool:
    if node.op not in _SHAPE_ARITHMETIC or node.consumers or not node.control_consumers:
        return False
    if node.named_by or node.colocated_nodes or special_marks(node) or not node.is_pure:
        return False
    before, waiters = node.producers, node.control_consumers
    return (
        node.outputs[0].dtype in (DType.INT32, DType.INT64)
        and 0 < len(before) * len(waiters) <= _MAX_MOVED_EDGES
        and all(is_plain(other) and other.op not in ops.V1_CONTROL_FLOW for other in before)
        and all(user in node.graph and user.op not in ops.IGNORE_DEADNESS for user in waiters)
    )


def _bypass_all(graph: Graph, deps: ControlDeps, kept: dict[Node, str]) -> bool:
    if not any(graph.find(*_REMOVABLE)):
        return False
    count = graph.node_count
    returned = set(graph.results if isinstance(graph, Function) else ())
    # Producers first, so that an edge moves once however long the chain above it was.
    for node in sort_nodes(graph)[0]:
        if node.op not in _REMOVABLE or node.is_removed or not _is_candidate(node):
            continue
        waits = _waits(node, deps)
        if reason := _why_it_is_needed(node, returned) or _why_edges_cannot_move(node, waits):
            kept[node] = reason
        else:
            pairs = zip(node.outputs, node.inputs, strict=True)
            returned.update([source for output, source in pairs if output in returned])
            _bypass(node, waits)
    return graph.node_count < count


def _is_candidate(node: Node) -> bool:
    """Outputs are not candidates, and what nothing uses is left to `prune`."""
    if not node.use_count or node.is_pinned or len(node.inputs) != len(node.outputs):
        return False
    return all(new.dtype is old.dtype for old, new in zip(node.outputs, node.inputs, strict=True))


def _waits(node: Node, deps: ControlDeps) -> dict[Node, Value | None]:
    """What the waiters of `node` would have to wait for, with the input that it stands for."""
    waits: dict[Node, Value | None] = dict.fromkeys(node.control_inputs)
    if len(node.inputs) > 1 or node.control_consumers:
        for value in node.inputs:
            if value.node.op == ARGUMENT and not node.control_consumers:
                continue
            if value.node.op == ARGUMENT or deps.on(value.node) is not Dependency.NOTHING:
                waits.setdefault(value.node, value)
    return waits


def _why_it_is_needed(node: Node, returned: set[Value]) -> str | None:
    if node.named_by:
        return f"{node.named_by[0]} names it"
    if marks := special_marks(node):
        return "it has a custom gradient" if GRADIENT_OP_TYPE in marks else f"it has {marks[0]}"
    if node.colocated_nodes:
        return "other nodes are colocated with it"
    if len(set(node.inputs)) < len(node.inputs) and not returned.isdisjoint(node.outputs):
        return _OWN_RESULT
    for output, source in zip(node.outputs, node.inputs, strict=True):
        if source.is_ref:
            return "it reads a variable"
        if source.node.op in ops.SWITCHES and _is_in_a_loop(source.node):
            return "TensorFlow's gradient of a TF1 loop needs it"
        if _moves_between_devices(source, output):
            return "it moves a tensor to another device"
        if OUTPUT_SHAPES in source.node.attrs and _is_more_exact(output.shape, source.shape):
            return "it records a more exact shape"
        if output in returned and (source.node.op == ARGUMENT or source in returned):
            return _OWN_RESULT
    return None


def _is_in_a_loop(switch: Node) -> bool:
    return any(value.node.op == "LoopCond" for value in switch.inputs)


def _moves_between_devices(source: Value, output: Value) -> bool:
    device = parse_device(output.node.device)
    if not device or device == parse_device(source.node.device):
        return False
    return any(parse_device(reader.device) != device for reader in output.consumers)


def _is_more_exact(shape: Shape, other: Shape) -> bool:
    if shape.dims is None or other.dims is None:
        return shape.dims is not None
    return any(a is not None and b is None for a, b in zip(shape.dims, other.dims, strict=False))


def _why_edges_cannot_move(node: Node, waits: dict[Node, Value | None]) -> str | None:
    if len(waits) > _MAX_MOVED_EDGES:
        return "removing it would add control edges"
    is_waited_for = len(node.inputs) > 1 or node.control_consumers
    for source in (value.node for value in node.inputs if is_waited_for and value.node in waits):
        if source.op in ops.SWITCHES:
            return "it stands for one side of a Switch, which a control edge cannot name"
        if source.op != ARGUMENT and not is_plain(source):
            return f"waiting for '{source.name}' is not the same as waiting for its output"
    inherited = _inherited_edges(node, waits)
    for user, controls in inherited.items():
        if user.op == RESULT:
            return "a function's result waits for its control inputs"
        if user.op == CONTROL_RESULT and any(c.op == ARGUMENT for c in controls):
            return "it is a control output"
        if user.op in ops.IGNORE_DEADNESS:
            return f"'{user.name}' would run even if its control inputs were dead"
    before = len(producers(node)) + len(node.control_consumers)
    if sum(map(len, inherited.values())) > before + len(inherited):
        return "removing it would add control edges"
    return None


def _inherited_edges(node: Node, waits: dict[Node, Value | None]) -> dict[Node, list[Node]]:
    """The control inputs that each user of `node` takes over."""
    if not waits:
        return {}
    inherited: dict[Node, list[Node]] = {}
    for output, source in zip(node.outputs, node.inputs, strict=True):
        if others := [wait for wait, value in waits.items() if value is not source]:
            inherited |= dict.fromkeys(output.consumers, others)
    return inherited | {user: [*waits] for user in node.control_consumers}


def _bypass(node: Node, waits: dict[Node, Value | None]) -> None:
    for user, controls in _inherited_edges(node, waits).items():
        user.add_control_inputs(controls)
    move_waiters(node, [])
    for output, source in zip(node.outputs, node.inputs, strict=True):
        output.redirect(source)
    before = producers(node)
    node.graph.remove(node)
    node.graph.remove_unused(before)

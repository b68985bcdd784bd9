"""Workarounds for TensorFlow bugs that valid graphs trigger. They run after every pass.

TensorFlow 2.22 needs them. For those about the effects of a Case or a call, and effects before a
feed, a test fails once the bug is fixed.
"""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.function import Function, any_is_stateful
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node, forward_producers
from graphrewrite.ir.core.tf1_frames import Frame
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value, is_handle
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER, MUST_COMPILE, NO_INLINE
from graphrewrite.ops import RESULT


def apply_workarounds(changes: Changes[Node]) -> None:
    _separate_results(changes)
    edited = (*changes.added, *changes.changed, *changes.released)
    for graph in dict.fromkeys(node._graph for node in edited):
        apply_workarounds_to(graph)


def apply_workarounds_to(graph: Graph) -> None:
    _separate_device_indices(graph)
    _guard_effects_of_cases(graph)
    _guard_ordered_gathers(graph)
    _tie_unread_enters_to_loop(graph)
    if isinstance(graph, Function):
        _guard_effects_of_calls(graph)
        _store_producers_first(graph)
    else:
        _guard_effects_before_feeds(graph)


def needs_distinct_results(graph: Graph) -> bool:
    """`tf.saved_model.load` names results by tensor, and a call by op name reads them by name."""
    return isinstance(graph, Function) and any(call.op == graph.name for call in graph.callers)


def _separate_results(changes: Changes[Node]) -> None:
    """Adds an Identity where edits have made a function return one tensor twice."""
    for graph in dict.fromkeys(node._graph for node in changes.changed if node._op == RESULT):
        if isinstance(graph, Function) and needs_distinct_results(graph):
            _separate(graph)


def _separate(function: Function) -> None:
    latest: dict[Value, Value] = {}  # A chain, so that no Identity duplicates another.
    for result, value in zip(function._results, function.results, strict=True):
        if value in latest and value.dtype is not None:
            result._rewire(0, function.add("Identity", [latest[value]]).outputs[0])
        latest[value] = result.inputs[0]


def _separate_device_indices(graph: Graph) -> None:
    """Grappler folds a DeviceIndex for each Case that reads it, and crashes at the second."""
    for index in graph.find("DeviceIndex"):
        uses = [use for value in index.outputs for use in value.uses if use[0].op in ops.CASES]
        for case, slot in [] if index.can_be_fed else uses[1:]:
            case.set_input(slot, graph.copy([index])[index].outputs[0])


def _guard_ordered_gathers(graph: Graph) -> None:
    """Grappler has a sparse segment reduction read the variable itself, without control edges."""
    for gather in graph.find("ResourceGather"):
        if gather._control_inputs or gather._control_consumers:
            for reader, slot in gather._output(0).uses:
                if reader._op.startswith("SparseSegment") and slot == 0:
                    reader.set_input(0, opaque(gather._output(0), f"{gather.name}/ordered"))


def _guard_effects_of_cases(graph: Graph) -> None:
    """Grappler folds a Case to a stateless call, which can lose its effects and its order."""
    for call in filter(None, map(Call.of, graph.find("Case"))):
        node, selector, branches = call.node, call.selector.node, call.functions
        # Grappler can also mangle a Case that it keeps, so one that may be folded is left to it.
        if type(index := call.selector.literal) is int and 0 <= index < len(branches):
            branches = [branches[index]]
        if node.attrs.get(ops.LOWERED) or not any(f.control_outputs for f in branches):
            continue
        if selector.op == "DeviceIndex":  # This one is meant to be folded while loading.
            node.attrs[KEPT_BY_GRAPPLER] = True
        elif selector.op != "Placeholder" and not selector.attrs.get(KEPT_BY_GRAPPLER):
            node.set_input(0, opaque(call.selector, f"{node.name}/selector"))


def is_guard(node: Node) -> bool:
    return node._op == "Const" and bool(node._control_inputs and node.attrs.get(KEPT_BY_GRAPPLER))


def _guard_effects_before_feeds(graph: Graph) -> None:
    """Grappler drops a control edge that a longer path implies, even if a feed cuts that path.

    No other path leads from a node to its only consumer, so each such edge gets a node of its own.
    """
    candidates = dict.fromkeys((*graph.find("PlaceholderWithDefault"), *graph._references))
    fed = [node for node in candidates if node._inputs and node.can_be_fed]
    cut_off = ancestors(producer for node in fed for producer in node.producers)
    effects = [n for n in cut_off if any(map(is_handle, n._inputs)) or any_is_stateful([n])]
    after_feeds = ancestors(fed if effects else (), lambda node: node.users)
    after_effects = ancestors(effects, lambda node: () if node in fed else node.users)
    for waiter in after_feeds:
        for control in waiter.control_inputs:
            is_exposed = control in after_effects and control not in after_feeds
            if is_exposed and not is_guard(control):
                guard_edge(control, waiter)


def _guard_effects_of_calls(function: Function) -> None:
    """Grappler drops a control edge beside a data edge, and the runtime then inlines the call.

    The effects that its results do not wait for are then lost. Traced functions have none.
    """
    for node in [node for node in function if node._control_consumers]:
        readers = [n for n in node._control_consumers if any(v._node is node for v in n._inputs)]
        call = Call.of(node) if readers else None
        if call and may_be_inlined(call) and not all(map(_awaits_effects, call.functions)):
            for reader in readers:
                guard_edge(node, reader)


def may_be_inlined(call: Call) -> bool:
    """Whether TensorFlow may put a callee's or a branch's nodes in the place of the call."""
    if call.kind in (CallKind.DIRECT, CallKind.PARTITIONED):
        return not (call.node.attrs.get(MUST_COMPILE) or call.functions[0].attrs.get(NO_INLINE))
    return call.kind is not CallKind.WHILE and bool(call.node.attrs.get(ops.LOWERED))


def _awaits_effects(function: Function) -> bool:
    effects = set(function.control_outputs)
    return not effects or all(effects <= ancestors([value.node]) for value in function.results)


def guard_edge(control: Node, waiter: Node) -> None:
    """Leads the edge through a Const, since Grappler bypasses even a NoOp that it must keep."""
    attrs = {"value": 0, KEPT_BY_GRAPPLER: True}
    name = f"{waiter.name}/after"
    guard = waiter.graph.add("Const", name=name, attrs=attrs, control_inputs=[control])
    waiter.control_inputs = tuple(
        guard if other is control else other for other in waiter.control_inputs
    )


def _tie_unread_enters_to_loop(graph: Graph) -> None:
    """A TF1 loop hangs if a device's only part in it is a control edge from a constant Enter.

    An Enter without data consumers stays on its own device, so it gets an Identity that waits for
    the loop's counter in every iteration.
    """
    invariants = (node for node in graph.find(*ops.ENTERS) if node.attrs.get("is_constant"))
    unread = [node for node in invariants if node._control_consumers and not node.consumers]
    if unread and not any(node.device for node in graph):
        unread = [node for node in unread if is_handle(node.outputs[0])]
    counters = _loop_counters(graph) if unread else {}
    for enter in unread:
        waiters = [node for node in enter.control_consumers if node._op not in ops.MERGES]
        if waiters and (counter := counters.get(graph._frames.of(enter))):
            paced = opaque(enter.outputs[0], f"{enter.name}/paced").node
            paced.add_control_inputs([counter])
            for waiter in waiters:
                waiter.add_control_inputs([paced])
                waiter.remove_control_inputs([enter])


def _loop_counters(graph: Graph) -> dict[Frame, Node]:
    """For each TF1 loop, a Merge that its condition needs, and that therefore always runs."""

    def inside(node: Node) -> list[Node]:
        return [] if node._op in ops.ENTERS else forward_producers(node)

    counters: dict[Frame, Node] = {}
    for condition in graph.find("LoopCond"):
        frame = graph._frames.of(condition)
        for node in ancestors([condition], inside):
            has_back_edge = any(value._node._op in ops.NEXT_ITERATIONS for value in node._inputs)
            if node._op in ops.MERGES and has_back_edge and graph._frames.of(node) == frame:
                counters.setdefault(frame, node)
    return counters


def opaque(value: Value, name: str) -> Value:
    """The value behind an Identity that Grappler neither folds nor bypasses."""
    bare = (n for n in value.consumers if n._op == "Identity" and not n._control_inputs)
    node = next((n for n in bare if n.attrs.get(KEPT_BY_GRAPPLER) and not n.can_be_fed), None)
    attrs = {KEPT_BY_GRAPPLER: True}
    return (node or value._node._graph.add("Identity", [value], name=name, attrs=attrs)).outputs[0]


def _store_producers_first(function: Function) -> None:
    """Grappler crashes when it sinks a node that is stored after the conditional into a branch."""
    if any(not node.attrs.get(ops.LOWERED) for node in function.find(*ops.IFS, *ops.CASES)):
        function._nodes = dict.fromkeys(function.sorted())
        places = {id(node._proto): place for place, node in enumerate(function._nodes)}
        function._protos.sort(key=lambda proto: places.get(id(proto), len(places)))

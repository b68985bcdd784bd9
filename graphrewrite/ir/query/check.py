"""The structural invariants of a model. What TensorFlow rejects is an error; the rest warns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.core import type_checks
from graphrewrite.ir.core.calls import Call, type_mismatch
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module, flush
from graphrewrite.ir.core.node import Node, forward_producers, producers
from graphrewrite.ir.core.tf1_frames import straddling
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.metadata.signatures import read_signatures
from graphrewrite.ir.types.attr_names import READ_ONLY_INPUTS
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.names import NODE_NAME
from graphrewrite.ops import MISSING

Severity = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A broken invariant. `function` is empty in the top graph, and `node` if none is to blame."""

    severity: Severity
    kind: str
    message: str
    function: str = ""
    node: str = ""
    _origin: tuple[str, str] = field(default=("", ""), repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.severity}: {describe_place(self.function, self.node)}{self.message}"


def describe_place(function: str, node: str) -> str:
    """The start of a message about a node or function; empty without either."""
    place = " in ".join(
        f"{what} '{name}'" for what, name in (("node", node), ("function", function)) if name
    )
    return f"{place}: " if place else ""


@collector_paused()
def check_model(model: Module) -> list[Problem]:
    flush(model)
    problems = list(_check_names(model))
    for graph in model.graphs:
        problems += _check_graph(graph, graph.nodes, with_cycles=True)
    if model.kind != "saved_model" and any(problem.function for problem in problems):
        # Only tf.saved_model.load looks into functions that nothing calls.
        live = {"", *(function.name for function in model.functions.reachable())}
        problems = [p if p.function in live else replace(p, severity="warning") for p in problems]
    return problems


def check_edits(model: Module) -> list[Problem]:
    """The errors in and next to what was edited, at a cost that suits the size of the edits."""
    flush(model)
    problems = list(_check_names(model))
    for graph in model.graphs:
        if graph._unchecked or graph._may_have_new_cycle:
            nodes = [node for node in graph._unchecked if node in graph._nodes]
            problems += _check_graph(graph, nodes, with_cycles=graph._may_have_new_cycle)
    errors = [problem for problem in problems if problem.severity == "error"]
    for graph in () if errors else model.graphs:  # So that the next check need not look again.
        graph._unchecked, graph._may_have_new_cycle = {}, False
    return errors


def first_error(node: Node) -> str | None:
    """What TensorFlow would reject about one node, if anything."""
    return next((text for severity, _, text in _node_faults(node) if severity == "error"), None)


def _check_names(model: Module) -> Iterator[Problem]:
    def problem(kind: str, name: str, message: str, severity: Severity = "error") -> Problem:
        return Problem(severity=severity, kind=kind, message=message, _origin=("", name))

    for node, references in model._graph._references.items():
        slots = node._output_slots()
        for reference in references:
            beyond = slots is not None and (reference.index or -1) >= len(slots)
            if node._op == MISSING or beyond:
                message = f"{reference.role} names '{reference.spelling}', which does not exist"
                yield problem("dangling_name", node._name, message)
    library = model._functions
    named = library._roots()
    named += [n for e in library._library.gradient for n in (e.function_name, e.gradient_func)]
    for name in named:
        if model._find_op(name) is None:
            yield problem("missing_function", name, f"the function '{name}' does not exist")
    for function in library._shadowed:
        is_same = function._proto == library.get(function.name, function)._proto
        message = f"two functions are named '{function.name}'"
        yield problem("duplicate_name", function.name, message, "warning" if is_same else "error")


def _check_graph(graph: Graph, nodes: Iterable[Node], *, with_cycles: bool) -> Iterator[Problem]:
    def problem(node: Node | None, severity: Severity, kind: str, message: str) -> Problem:
        origin = graph._origin(node) if node else (getattr(graph, "_copied_from", ""), "")
        name = node._name if node else ""
        return Problem(
            severity=severity,
            kind=kind,
            message=message,
            function=graph.name,
            node=name,
            _origin=origin,
        )

    for node in nodes:
        for fault in _node_faults(node):
            yield problem(node, *fault)
    if isinstance(graph, Function):
        for fault in _function_faults(graph):
            yield problem(None, *fault)
    if with_cycles and (cycle := _find_cycle(graph)):
        names = ", ".join(f"'{node._name}'" for node in cycle[:5])
        found = problem(None, "error", "cycle", f"a cycle that is no loop runs through {names}")
        yield replace(found, node=cycle[0]._name)
    elif with_cycles and graph._has_v1_loops():
        for node, one, other in straddling(graph._nodes):
            message = f"its inputs '{one._name}' and '{other._name}' are not in the same TF1 loop"
            yield problem(node, "error", "frame_mismatch", message)


Fault = tuple[Severity, str, str]


def _node_faults(node: Node) -> Iterator[Fault]:
    graph = node._graph
    if graph._by_name.get(node._name) is not node:
        yield "error", "duplicate_name", "another node has this name"
    if not NODE_NAME.fullmatch(node._name):
        is_internal = NODE_NAME.fullmatch(node._name.lstrip("_")) and not read_signatures(
            graph._model
        )
        yield "warning" if is_internal else "error", "illegal_name", "this is not a legal name"
    yield from _edge_faults(node)
    if node in graph._out_of_order and node not in graph._journal.total.changed:
        yield "error", "input_order", "a control input comes before a data input"
    for anchor in graph._colocation.missing_anchors(node):
        message = f"it is colocated with '{anchor._name}', which does not exist"
        yield "warning" if graph.name else "error", "dangling_colocation", message
    if parse_device(node.requested_device) is None:
        yield "error", "bad_device", f"'{node.requested_device}' is not a device name"
    if parse_device(node.assigned_device) is None:
        yield "warning", "bad_device", f"'{node.assigned_device}' is not a device name"

    op = node._definition()
    if op is None or not (op.is_registered or node._op in graph._model._functions):
        yield "error", "unregistered_op", f"the op '{node._op}' is not registered"
    if op is not None:
        for kind, message in type_checks.mismatches(op, node._inputs, node._proto.attr):
            yield "error", kind, message
        yield from _positional_faults(node)
    tensor = node._constant() if node._op == "Const" else None
    if tensor and (declared := node._output(0).dtype) and tensor.dtype is not declared:
        yield "error", "attr_type", f"it is declared {declared}, but holds {tensor.dtype}"
    if op is None or op.takes_functions:
        for name in node._called_functions():
            if name and graph._model._find_op(name) is None:
                yield "error", "missing_function", f"the function '{name}' does not exist"
        if (call := Call.of(node)) and (mismatch := type_mismatch(call)):
            yield "error", "call_mismatch", mismatch


def _edge_faults(node: Node) -> Iterator[Fault]:
    for producer in producers(node):
        if producer._op == MISSING:
            yield "error", "dangling_input", f"the input '{producer._name}' does not exist"
    for value in node._inputs:
        if value._slot() is None and value._node._output_slots() is not None:
            spelling = node._graph._spell(value)
            yield "error", "dangling_input", f"the input '{spelling}' names no output of its node"


def _positional_faults(node: Node) -> Iterator[Fault]:
    attrs, slots = node._proto.attr, node._output_slots()
    if slots is None:
        return
    if "_output_shapes" in attrs and (count := len(attrs["_output_shapes"].list.shape)) != len(
        slots
    ):
        message = f"'_output_shapes' has {count} shapes for {len(slots)} outputs"
        yield "error" if count < len(slots) else "warning", "stale_attr", message
    if "output_shapes" in attrs and Call.of(node):
        count = len(attrs["output_shapes"].list.shape)
        if count not in (0, len(slots)):
            yield (
                "error",
                "stale_attr",
                f"'output_shapes' has {count} shapes for {len(slots)} outputs",
            )
    if READ_ONLY_INPUTS in attrs and any(
        not 0 <= index < len(node._inputs) for index in attrs[READ_ONLY_INPUTS].list.i
    ):
        yield "warning", "stale_attr", f"'{READ_ONLY_INPUTS}' counts past the inputs"


def _function_faults(function: Function) -> Iterator[Fault]:
    function._index()
    proto = function._proto
    for node in function._arguments:
        if function._by_name[node._name] is not node:
            yield "error", "duplicate_name", f"two arguments are named '{node._name}'"
    for node in function._results:
        value, declared = node._inputs[0], node.attrs["T"]
        if any(_edge_faults(node)):
            yield "error", "dangling_result", f"the result '{node._name}' names no tensor"
        elif declared and value.dtype not in (None, declared):
            message = f"the result '{node._name}' must be {declared}; {value.name} is {value.dtype}"
            yield "error", "result_dtype", message
    if any(_edge_faults(function._exit)):
        yield "error", "dangling_result", "a control output names no node"
    for key in sorted(set(proto.control_ret) - set(proto.signature.control_output)):
        yield "warning", "lost_effect", f"'{key}' is in control_ret but is no control output"
    for node in function._references:
        if node._op == MISSING:
            message = f"a custom gradient names '{node._name}', which does not exist"
            yield "error", "dangling_name", message
    count, shapes = len(function._arguments), function._input_shapes()
    if shapes is not None and len(shapes) != count:
        message = f"'_input_shapes' has {len(shapes)} shapes for {count} arguments"
        yield "error" if len(shapes) < count else "warning", "stale_attr", message
    if any(index >= count for index in (*proto.arg_attr, *proto.resource_arg_unique_id)):
        yield "warning", "stale_attr", "it describes an argument that it does not have"


def _find_cycle(graph: Graph) -> list[Node]:
    stuck = dict.fromkeys(sort_nodes(graph)[1])
    path: dict[Node, int] = {}
    node = next(iter(stuck), None)
    while node is not None and node not in path:
        path[node] = len(path)
        node = next(producer for producer in forward_producers(node) if producer in stuck)
    return [] if node is None else list(path)[path[node] :]

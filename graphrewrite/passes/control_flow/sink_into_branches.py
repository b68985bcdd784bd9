from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from graphrewrite import (
    Call,
    Context,
    DType,
    Function,
    Graph,
    Model,
    ModelPass,
    Node,
    ops,
)
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.calls import check_editable
from graphrewrite.ir.core.library import functions_with_gradients
from graphrewrite.ir.core.node import producers
from graphrewrite.ir.types.attr_names import CLUSTER_ATTRS, GRADIENT_OP_TYPE, KEPT_BY_GRAPPLER
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import HOST_ONLY_DTYPES
from graphrewrite.transforms.control_edges import move_waiters

_CONDITIONALS = ops.IFS | ops.CASES
_SEVERAL = -1  # In place of a branch's index: needed by more than one.


@dataclass(frozen=True, kw_only=True)
class SinkIntoBranches(ModelPass):
    """Moves work that only one branch needs into that branch.

    TensorFlow computes every operand of an If or Case, whichever branch it takes. A node whose
    results only one branch needs moves into that branch's function, under the name
    `<node>_tfg_cf_sunk_<if node>`. Its producers follow where the same then holds, and it goes on
    into nested branches, but never into a loop. Operands that nothing needs any more are dropped.
    A function that anything else uses is copied first.

    These stay: nodes with effects, judged through the functions that they call; unknown ops; If,
    Case and While nodes; TPU replication ops; nodes that are named, can be fed, are colocated or
    have a custom gradient; nodes marked `_grappler_do_not_remove`; and nodes that would land on
    another accelerator or in another cluster.
    """

    def run(self, model: Model, ctx: Context) -> None:
        pending = [graph for graph in model.graphs if any(graph.find(*_CONDITIONALS))]
        if not pending:
            return
        effects, calls = Effects.of(model), CallGraph.of(model)
        recursive = calls.recursive()
        # TensorFlow cannot differentiate a branch that runs one of these.
        immovable = calls.leading_to(functions_with_gradients(model))
        outer: dict[Graph, None] = {}  # Their branches may no longer need some operands.
        while pending or outer:
            graph = pending.pop() if pending else outer.popitem()[0]
            for node in graph.find(*_CONDITIONALS):
                call = Call.of(node)
                if call is None:
                    continue
                with ctx.attempt(node):
                    ctx.require(recursive.isdisjoint(call.functions), "its branches are recursive")
                    check_editable(call)
                    if sunk := _find_sinkable(call, effects, immovable, ctx):
                        pending += _sink(call, sunk)
                        ctx.count("nodes sunk", len(sunk))
                        callers = graph.callers if isinstance(graph, Function) else ()
                        outer |= {c.graph: None for c in callers if c.op in _CONDITIONALS}


def _find_sinkable(
    call: Call, effects: Effects, immovable: set[Graph], ctx: Context
) -> dict[Node, int]:
    """The nodes that can move, each with the index of its branch; consumers before producers."""
    branch_of: dict[Node, int] = {}
    accounted: Counter[Node] = Counter()  # Edges that lead only into `branch_of[node]`.
    ready: list[Node] = []

    def account(producer: Node, branch: int | None) -> None:
        if branch is not None and branch_of.setdefault(producer, branch) != branch:
            branch_of[producer] = _SEVERAL
        accounted[producer] += 1
        if accounted[producer] == producer.use_count and branch_of.get(producer, _SEVERAL) >= 0:
            ready.append(producer)

    arguments = [function.arguments for function in call.functions]
    for position, operand in enumerate(call.operands):
        users = [index for index, args in enumerate(arguments) if args[position].node.use_count]
        account(operand.node, None if not users else users[0] if len(users) == 1 else _SEVERAL)

    sunk = {}
    for node in ready:  # It grows as the producers of sunk nodes become ready.
        if node not in node.graph or node.op in ops.PLACEHOLDERS:
            continue
        if reason := _why_it_stays(node, call.node, effects, immovable):
            ctx.skip(node, reason)
            continue
        sunk[node] = branch_of[node]
        for producer in producers(node):
            account(producer, sunk[node])
    return sunk


def _why_it_stays(
    node: Node, conditional: Node, effects: Effects, immovable: set[Graph]
) -> str | None:
    if node.named_by:
        return f"{node.named_by[0]} names it"
    if node.attrs.get(KEPT_BY_GRAPPLER):
        return "it keeps Grappler from a wrong rewrite"
    if node.op in _CONDITIONALS | ops.WHILES | ops.V1_CONTROL_FLOW:
        return "it is control flow"
    if not effects.is_free_of_effects(node):
        return "it has effects, reads state or is not known"
    if any(v.dtype in (None, DType.RESOURCE) or v.is_ref for v in node.inputs):
        return "it reads a handle or a tensor of unknown type"
    if node.colocated_with or node.colocated_nodes:
        return "it is colocated"
    call = Call.of(node)
    if immovable.intersection(call.functions) if call else GRADIENT_OP_TYPE in node.attrs:
        return "it has a custom gradient"
    if any(node.attrs.get(name) != conditional.attrs.get(name) for name in CLUSTER_ATTRS):
        return "the conditional is in another TPU or XLA cluster"
    device = parse_device(conditional.device)
    if device and device.is_accelerator and parse_device(node.device) != device:
        is_portable = node.op == "Const" and node.outputs[0].dtype not in HOST_ONLY_DTYPES
        if node.device or not is_portable:
            return "the conditional's accelerator may have no kernel for it"
    return None


def _sink(call: Call, sunk: dict[Node, int]) -> list[Graph]:
    """Moves the nodes, and returns the branches, which may be new copies."""
    conditional = call.node
    functions = call.make_private()
    passed = set(call.operands)
    outside = {v: None for node in sunk for v in node.inputs if v.node not in sunk}
    call.add_operands([value for value in outside if value not in passed])
    # The conditional waited for these through its operands, and so must go on waiting.
    waits = {c: None for node in sunk for c in node.control_inputs if c not in sunk}
    conditional.add_control_inputs(waits)

    by_branch: dict[int, list[Node]] = {}
    for node in reversed(sunk):
        by_branch.setdefault(sunk[node], []).append(node)
    for branch, nodes in by_branch.items():
        pairs = list(zip(call.operands, functions[branch].arguments, strict=True))
        copies = functions[branch].copy(
            nodes,
            rename=lambda name: f"{name}_tfg_cf_sunk_{conditional.name}",
            values={operand: argument for operand, argument in pairs if operand in outside},
            controls=dict.fromkeys(waits, ()),
        )
        for operand, argument in pairs:
            if operand.node in copies:
                argument.redirect(copies[operand.node].outputs[operand.index])
                move_waiters(argument.node, [copies[operand.node]])
    call.remove_operands([i for i, operand in enumerate(call.operands) if operand.node in sunk])
    conditional.graph.remove(*sunk)
    return list(functions)

from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Call, Context, Function, Graph, Model, ModelPass
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.control_deps import ControlDeps
from graphrewrite.analysis.effects import Effects
from graphrewrite.passes.cleanup import _unused_operands
from graphrewrite.transforms.dead_code import remove_dead_code, remove_dead_nodes


@dataclass(frozen=True, kw_only=True)
class Prune(ModelPass):
    """Removes the nodes, functions, arguments and results that nothing needs.

    Everything that the model names stays, with what it depends on: signatures, inputs and outputs,
    initializers, assets, the saver, collections and the object graph. So the model stays trainable;
    `freeze_variables` is what drops training state. In a bare GraphDef, which has nowhere to name
    them, the initializers of the tables, iterators and variables that stay are kept too.

    A call, If, Case or While whose functions serve it alone loses the arguments that they do not
    read and the results that nothing reads. A loop keeps its first two variables, which its
    gradient relies on. No effect inside a function is lost.
    """

    def run(self, model: Model, ctx: Context) -> None:
        remove_dead_code(model)
        while _narrow_calls(model, ctx):
            remove_dead_code(model)


def _narrow_calls(model: Model, ctx: Context) -> bool:
    """Unread results are found from the top down, and unread arguments from the bottom up."""
    if not model.functions:
        return False
    effects = Effects.of(model)
    calls, deps = CallGraph.of(model), ControlDeps(effects)
    ordered = calls.callees_first()
    ordered += [graph for graph in [model.graph] if graph not in ordered]
    private = set(filter(_unused_operands.is_private, model.functions.values()))
    dropped = 0
    for graph in reversed(ordered):
        if found := _calls_in(graph, calls, private):
            remove_dead_nodes(graph, effects)
        for call in found:
            if not call.node.is_removed:
                dropped += _unused_operands.drop_unused_results(call, effects)
    for graph in ordered:
        for call in _calls_in(graph, calls, private):
            dropped += _unused_operands.drop_unused_arguments(call, deps)
            dropped += _unused_operands.drop_unused_loop_variables(call, effects, deps)
        if dropped:
            remove_dead_nodes(graph, effects)
    if dropped:
        ctx.count("arguments and results", dropped)
    return bool(dropped)


def _calls_in(graph: Graph, calls: CallGraph, private: set[Function]) -> list[Call]:
    nodes = dict.fromkeys(node for node, _ in calls.calls_in(graph) if not node.is_removed)
    calls_made = filter(None, (Call.of(node, batched=True) for node in nodes))
    return [call for call in calls_made if _unused_operands.can_narrow(call, private)]

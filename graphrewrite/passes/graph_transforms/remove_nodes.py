"""Passes that take nodes or edges away on request, whatever that does to the results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee, Model, ModelPass, ancestors, ops
from graphrewrite.analysis.control_deps import ControlDeps, Dependency
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.saved_model.savers import saver_of


@dataclass(frozen=True, kw_only=True)
class RemoveNodes(GraphPass):
    """Removes the nodes of some ops, whose readers then read the first input.

    Inputs and outputs of the model stay. So does a node whose result has another dtype than its
    input, and an Identity that holds control edges or stands for one side of a Switch.

    Options:
        ops: Such as ['Identity', 'CheckNumerics'].
        max_inputs: Nodes with more data inputs stay.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    ops: Sequence[str]
    max_inputs: int = 1

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find(*self.ops):
            if not 0 < len(node.inputs) <= self.max_inputs or node.is_pinned or not node.outputs:
                continue
            source, *others = node.inputs
            is_pivot = source.node.op in ops.SWITCHES and node.control_consumers
            if node.op == "Identity" and (node.control_inputs or is_pivot):
                ctx.skip(node, "control edges depend on it")
                continue
            with ctx.attempt(node):
                graph.replace(node, [source, *[None] * (len(node.outputs) - 1)], ignoring=others)


@dataclass(frozen=True, kw_only=True)
class RemoveControlDependencies(ModelPass):
    """Removes control edges, so that assertions and updates no longer run before their dependents.

    An edge that keeps a node inside a TF1 loop or branch stays, since the graph would not run
    without it. So do the effects that a function lists, and the steps of the init op and saver.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, model: Model, ctx: Context) -> None:
        saver = saver_of(model)
        loading = ancestors([*model.initializers, *([saver.restore] if saver else ())])
        dependencies = ControlDeps(Effects.of(model))
        waiting = [node for graph in model.graphs for node in graph if node.control_inputs]
        kept = {
            node: [c for c in node.control_inputs if dependencies.on(c) is Dependency.CONTROL_FLOW]
            for node in waiting
            if node not in loading
        }
        for node, controls in kept.items():
            node.control_inputs = controls
            if controls:
                ctx.skip(node, "its control edges come from TF1 control flow")

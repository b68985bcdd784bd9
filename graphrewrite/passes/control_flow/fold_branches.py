from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass, ops
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.module import recording
from graphrewrite.passes.control_flow._tf1_conditionals import fold_switches
from graphrewrite.transforms.fold_conditionals import (
    fold_conditionals,
)


@dataclass(frozen=True, kw_only=True)
class FoldBranches(ModelPass):
    """Replaces a conditional whose choice is constant with the chosen branch.

    An If or Case whose selector is a constant, also through Identity nodes, becomes a call of the
    branch that it would take. A scalar predicate is true when it is not zero or empty, and any
    other when it has elements. An index out of range means the last branch. Functions that this
    leaves unused are removed. TensorFlow may inline the call, so where the conditional ran as one
    step, control edges now keep its effects in order. In a graph that is imported into a Session,
    `tf.gradients` knows few ops inside a call, and no custom gradients; to train there, follow with
    `inline_functions`.

    A TF1 Switch with a constant predicate, and the Merge behind it, become Identity nodes of the
    same names, and the branch that is never taken goes, loops included. Effects outside the
    conditional still run, even if only that branch read them. A dead node stays if the model names
    it, so fetching it fails as it did before.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if not any(any(graph.find(*ops.IFS, *ops.CASES, *ops.SWITCHES)) for graph in model.graphs):
            return
        effects, calls = Effects.of(model), CallGraph.of(model)
        overriding_devices = calls.placing_xla_with_state()
        # Folding in a branch can remove the effects that prevent turning it into a call.
        for graph in dict.fromkeys([*calls.callees_first(), *model.graphs]):
            fold_switches(graph, effects, ctx)
            with recording(model) as changes:
                fold_conditionals(
                    graph.find(*ops.IFS, *ops.CASES),
                    overriding_devices,
                    effects,
                    ctx,
                )
            if changes:  # A dead selector may have lost its last reader.
                fold_switches(graph, effects, ctx)

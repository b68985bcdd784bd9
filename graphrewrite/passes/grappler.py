from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    EditError,
    Graph,
    Guarantee,
    Model,
    ModelError,
    ModelPass,
    Node,
    PassError,
    UsageError,
    ops,
)
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.control_deps import ControlDeps, Dependency
from graphrewrite.analysis.effects import Effects
from graphrewrite.errors import suggestion
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.library import remove_orphaned_functions
from graphrewrite.ir.core.value import is_handle
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.saved_model import training_state
from graphrewrite.ir.serde.swap_graph_def import exchange_graph_def
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.workarounds.repeated_terms import repeated_terms
from graphrewrite.runtime import grappler, tf_import
from graphrewrite.transforms.call_ordering import Fencer
from graphrewrite.transforms.control_edges import move_waiters
from graphrewrite.transforms.fold_conditionals import fold_conditionals

_HIDDEN = "_graphrewrite_hidden"


@dataclass(frozen=True, kw_only=True)
class Grappler(ModelPass):
    """Runs TensorFlow's own optimizers, and stores their result.

    Inputs are never folded, and every tensor and node that the model names keeps its name and
    type: signatures, variables, the saver, initializers and assets work as before. The object
    graph and the records of TF1 control flow are dropped, since Grappler does not update them.
    TensorFlow must know every op.

    Grappler promises less than the other passes do. `arithmetic` and `constfold` reorder
    arithmetic, which can turn a finite result into infinity. `remap`, `layout` and mixed precision
    choose for the devices of this host, and `remap` brings in private ops. An optimizer that is
    known to get this model wrong is left out, with a warning. Verify the result.

    Options:
        optimizers: In order, out of arithmetic, auto_mixed_precision, auto_mixed_precision_cpu,
            auto_mixed_precision_onednn_bfloat16, common_subgraph_elimination, constfold,
            debug_stripper, dependency, function, layout, loop, memory, pin_to_host, pruning, remap
            and shape.
    """

    optimizers: Sequence[str] = ("function", "constfold", "arithmetic", "dependency")

    guarantee: ClassVar[Guarantee] = "edit"

    def __post_init__(self) -> None:
        if isinstance(self.optimizers, str) or not self.optimizers:
            raise UsageError("grappler needs a list of optimizers, such as ['constfold'].")
        for name in self.optimizers:
            if name not in grappler.OPTIMIZERS:
                hint = suggestion(name, grappler.OPTIMIZERS)
                hint = hint or f" It has: {', '.join(grappler.OPTIMIZERS)}."
                raise UsageError(f"Grappler has no optimizer '{name}'.{hint}")

    def run(self, model: Model, ctx: Context) -> None:
        nodes = (node for graph in model.graphs for node in graph)
        if unknown := sorted({node.op for node in nodes if not is_registered(node)}):
            raise ModelError(
                f"Grappler must know every op, and TensorFlow lacks {', '.join(unknown)}. "
                "Load their library with --op_library."
            )
        tf_import.check_not_withheld()  # A dry run ends here, with the model untouched.
        if warning := drop_object_graph(model):
            ctx.warn(warning)
        training_state.drop_bookkeeping(model, keeping=set(training_state.init_entries(model)))
        remove_orphaned_functions(model)
        optimizers = list(self.optimizers)
        for unsafe, reason in _hazards(model):
            if unsafe in optimizers:
                ctx.warn(f"`{unsafe}` is left out. {reason}")
                optimizers = [name for name in optimizers if name != unsafe]
        if not optimizers:  # Grappler would take an empty list for its defaults.
            return

        deps = ControlDeps(Effects.of(model))
        for graph in model.graphs:
            _tie_calls_to_branches(graph, deps)
            _hide_from_grappler(graph, deps)
        cuts = _cut_at_feeds(model.graph)
        _optimize(model, optimizers)
        _rejoin(model.graph, cuts)
        for graph in model.graphs:
            _restore_hidden(graph)
        effects, calls = Effects.of(model), CallGraph.of(model)
        overriding_devices = calls.placing_xla_with_state()
        for graph in model.graphs:
            _fence_calls(graph, Fencer(effects))
            if "constfold" in optimizers:
                fold_conditionals(graph.find("Case"), overriding_devices, effects, ctx)


def _optimize(model: Model, optimizers: list[str]) -> None:
    graph = model.graph
    named = {node.name: [v.dtype for v in node.outputs] for node in graph if node.named_by}
    ties = {n.name: [a.name for a in n.colocated_with] for n in graph if n.colocated_with}
    feeds = {v.name: int(v.dtype or 0) for node in graph if node.can_be_fed for v in node.outputs}
    exchange_graph_def(
        model, functools.partial(grappler.optimize, optimizers=optimizers, feeds=feeds, keep=named)
    )

    graph = model.graph
    for name, dtypes in named.items():
        if name not in graph or [value.dtype for value in graph[name].outputs] != dtypes:
            raise PassError(f"Grappler did not keep '{name}', which the model names")
    for name, anchors in ties.items():  # Grappler drops all colocation as it reads a graph.
        if name in graph:
            graph[name].colocated_with = tuple(graph[a] for a in anchors if a in graph)


def _cut_at_feeds(graph: Graph) -> dict[str, str]:
    """Grappler reads past an inner tensor that can be fed, so its readers get a Placeholder.

    Returns the name of the tensor that each Placeholder stands for.
    """
    cuts = {}
    for node in graph:
        for value in node.outputs if node.can_be_fed and node.op != "Placeholder" else ():
            if value.use_count and not is_handle(value):
                stand_in = graph.add("Placeholder", attrs={"dtype": value.dtype})
                value.redirect(stand_in.outputs[0])
                cuts[stand_in.name] = value.name
    return cuts


def _rejoin(graph: Graph, cuts: dict[str, str]) -> None:
    for stand_in in (graph[name] for name in cuts if name in graph):
        value = graph.value(cuts[stand_in.name])
        stand_in.outputs[0].redirect(value)
        if stand_in.control_consumers:
            move_waiters(stand_in, graph.control_edges_for([value]))
        graph.remove(stand_in, drop_bookkeeping=True)


def _tie_calls_to_branches(graph: Graph, deps: ControlDeps) -> None:
    """Only a control edge keeps the constants of an inlined body inside a TF1 branch."""
    for node in graph if graph.has_v1_control_flow else ():
        if plain_call(node) or node.attrs.get(ops.LOWERED):
            gates = [
                value for value in node.inputs if deps.on(value.node) is Dependency.CONTROL_FLOW
            ]
            node.add_control_inputs(graph.control_edges_for(gates))


def _hide_from_grappler(graph: Graph, deps: ControlDeps) -> None:
    """Hides from Grappler what it would simplify without keeping the order of effects.

    It folds a Case to a stateless call that no longer waits for the selector, and lets the reader
    of one output of an IdentityN skip the other inputs.
    """
    for node in graph.find("IdentityN"):
        if deps.on(node) and not node.attrs.get(KEPT_BY_GRAPPLER):
            node.attrs.update({_HIDDEN: True, KEPT_BY_GRAPPLER: True})
    for case in graph.find("Case"):
        copy = graph.add("DeepCopy", case.inputs[:1], attrs={_HIDDEN: True})  # It is stateful.
        case.set_input(0, copy.outputs[0])


def _restore_hidden(graph: Graph) -> None:
    for node in graph:
        if node.attrs.pop(_HIDDEN, None):
            node.attrs.pop(KEPT_BY_GRAPPLER, None)
            if node.op == "DeepCopy":
                node.op = "Identity"
                with contextlib.suppress(EditError):
                    graph.replace(node, node.inputs)


def _fence_calls(graph: Graph, fencer: Fencer) -> None:
    """Grappler drops a control edge beside a data edge, as if every node ran as one step."""
    for node in graph:
        if node.attrs.get(ops.LOWERED):
            fencer.add_edges(node)
        elif not node.can_be_fed:
            fencer.fence(node)


def _hazards(model: Model) -> Iterator[tuple[str, str]]:
    """The optimizers that are known to get a model like this one wrong, and how."""
    if any(map(_is_read_update, model.graph)):
        yield (
            "arithmetic",
            (
                "The model reads what it assigns to a TF1 variable, and that optimizer can move "
                "such a read past a later assignment."
            ),
        )
    if any(repeated_terms(n.outputs[1]) for graph in model.graphs for n in graph.find("Switch")):
        yield (
            "arithmetic",
            (
                "The model adds an output of a Switch to itself, and that optimizer would take the "
                "factor from the other branch."
            ),
        )


def _is_read_update(node: Node) -> bool:
    is_update = node.op.startswith(("Assign", "Scatter"))
    return is_update and any(value.is_ref and value.use_count for value in node.outputs)

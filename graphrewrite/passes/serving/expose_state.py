from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Tensor,
    UsageError,
    ancestors,
    ops,
)
from graphrewrite.analysis.state import identity_of
from graphrewrite.analysis.variable_uses import READERS
from graphrewrite.display import listed
from graphrewrite.errors import suggestion
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.object_graph.carry_over import call_signatures_without_outputs
from graphrewrite.ir.object_graph.objects import object_graph_of
from graphrewrite.ir.query.node_facts import called_functions, needs_reference
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.saved_model.resources import resource_id
from graphrewrite.passes.serving._endpoints import nodes_run_by
from graphrewrite.passes.serving._state.endpoints import ExposedVariable
from graphrewrite.passes.serving._state.initial_values import initial_values, store_initial_state
from graphrewrite.passes.serving._state.updates import UPDATES
from graphrewrite.passes.serving._warmup_requests import Translation, translate_requests


@dataclass(frozen=True, kw_only=True)
class ExposeState(ModelPass):
    """Makes each variable that a signature writes an input `NAME` and an output `new_NAME`.

    A client then holds the state: it sends each `new_NAME` as the `NAME` of its next request. The
    first request takes the values in `assets.extra/initial_state.npz`, which this pass writes, and
    so do the warm-up requests. `NAME` is the variable's name, with underscores for what cannot be
    in a Python name. A signature that only reads the variable gets only the input.

    Resource and TF1 ref variables may be assigned, added to, or updated by a scatter or a slice,
    also inside calls, conditionals and While loops. Each read gets the value that the edges of the
    graph give it. The pass refuses a read and a write that no edge orders, a write inside a TF1
    loop, and any other op that takes the variable, such as an optimizer's or a
    `tf.random.Generator`'s. The seed of a Keras 3 layer that draws random numbers is state like any
    other. Mutable tables stay as they are.

    The checkpoint stays whole, and the loaded object's other methods go on using the variables.

    Options:
        variables: The names of those to expose. By default, all that are written.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    variables: Sequence[str] | None = None

    def run(self, model: Model, ctx: Context) -> None:
        if object_graph_of(model):
            call_signatures_without_outputs(model)
        before = served_signatures(model)
        candidates = self._chosen(_written_variables(model, ctx))
        # This refuses before anything is edited.
        states = [each for each in candidates if ExposedVariable(model, *each).is_written]
        if not states:
            return
        initial: dict[str, Tensor | None] = {}
        added: dict[str | None, dict[str, Tensor | None]] = {}
        for state, value in zip(states, initial_values(model, states), strict=True):
            variable = ExposedVariable(model, *state)
            key = variable.expose(taken=initial)
            initial[key] = value
            for endpoint in variable.orders:
                added.setdefault(endpoint.key, {})[key] = value
            ctx.count("variables exposed")
        translate_requests(model, before, {key: _adding(state) for key, state in added.items()})
        store_initial_state(initial, ctx)

    def _chosen(self, written: list[tuple[str, list[Node]]]) -> list[tuple[str, list[Node]]]:
        if self.variables is None:
            return written
        names = [name for name, _ in written]
        for name in (name for name in self.variables if name not in names):
            hint = suggestion(name, names) or f" They write {listed(names, 10) or 'none'}."
            raise UsageError(f"The model's outputs write no variable '{name}'.{hint}")
        return [each for each in written if each[0] in self.variables]


def _written_variables(model: Model, ctx: Context) -> list[tuple[str, list[Node]]]:
    """The name of each variable that an endpoint may write, and the nodes that make its handle."""
    run = _with_callees(model, (n for e in endpoints_of(model) for n in nodes_run_by(e)))
    for node in (node for node in run if node.op in ops.TABLE_WRITES):
        ctx.warn(f"The model still has state: '{node.name}' writes a table.")
    handles: dict[Hashable, list[Node]] = {}
    for node in run:
        if node.op in ops.VARIABLES and node.attrs["shared_name"] != ops.ANONYMOUS_VARIABLE:
            handles.setdefault(identity_of(node), []).append(node)

    def is_written(handle: Node) -> bool:
        uses = ctx.aliases(handle.outputs[0], direction="forward").uses
        return any(node in run and _may_write(node, slot) for node, slot in uses)

    written = (nodes for nodes in handles.values() if any(map(is_written, nodes)))
    named = ((resource_id(nodes[0]).name or nodes[0].name, nodes) for nodes in written)
    return sorted(named, key=lambda each: each[0])


def _with_callees(model: Model, nodes: Iterable[Node]) -> Set[Node]:
    def bodies(node: Node) -> list[Node]:
        functions = filter(None, map(model.functions.get, called_functions(node)))
        return [inner for function in functions for inner in function.nodes]

    return ancestors(nodes, bodies)


def _may_write(node: Node, slot: int) -> bool:
    handle = node.inputs[slot]
    if handle.dtype is not DType.RESOURCE:
        return handle.is_ref and needs_reference(node, slot) and node.op not in READERS
    if called_functions(node):  # Such as a BatchFunction, which mostly just reads weights.
        return any(inner.op in UPDATES for inner in _with_callees(node.graph.model, [node]))
    return node.op not in READERS


def _adding(state: Mapping[str, Tensor | None]) -> Translation:
    def translate(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # A request that lacks a value no longer fits, and is dropped.
        return inputs | {key: tensor for key, tensor in state.items() if tensor is not None}

    return translate

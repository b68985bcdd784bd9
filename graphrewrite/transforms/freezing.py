"""Turns the variables that nothing writes into constants, and drops training."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping

from graphrewrite.analysis.state import identity_of, makes_handle, state_touched_by
from graphrewrite.analysis.variable_uses import Web, find_webs
from graphrewrite.errors import ModelError
from graphrewrite.ir.core.module import checkpoint_of, source_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import is_handle
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.object_graph.objects import object_graph_of
from graphrewrite.ir.saved_model import savers, training_state
from graphrewrite.ir.saved_model.repair import add_implied_setup
from graphrewrite.ir.saved_model.restore_spec import RestoreSpec
from graphrewrite.ir.saved_model.training_state import InitEntry
from graphrewrite.ir.serde.check_loading import checkpoint_problems
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.opaque_constants import hide_weights
from graphrewrite.transforms.restore_op import Restorer
from graphrewrite.transforms.variable_to_const import make_constant, why_not_constant
from graphrewrite.transforms.weight_storage import stored_weights, undo_storing


def freeze_variables(model: Model, ctx: Context) -> None:
    _require_something_to_run(model)
    if warning := drop_object_graph(model, listing_variables=False):
        ctx.warn(warning)
    add_implied_setup(model)
    training_state.drop_gradients(model)
    stored = stored_weights(model)
    has_saver = savers.saver_of(model) is not None
    is_restored = has_saver and not checkpoint_of(model).is_empty
    needed_entries = _needed_entries(model, is_restored=is_restored)
    listings = [entry for entry in training_state.init_entries(model) if entry.only_lists]
    training_state.drop_bookkeeping(model, keeping={*needed_entries, *listings})
    restorer = Restorer(model) if has_saver else None
    remove_dead_code(model)
    if restorer is None:
        _freeze(model, {}, _state_in(model, model.graph), stored, ctx)
        return
    live = ancestors(_roots(model, needed_entries))
    if restorer.steps and all(step in live for step in restorer.steps):
        ctx.warn("The restore op counts as an output, so training stays. Declare the outputs.")
    restored = (v.node for step in restorer.steps for v in step.inputs if not is_handle(v))
    state = _state_in(model, [*live, *ancestors(restored, lambda n: (v.node for v in n.inputs))])
    own_steps = [step for step in restorer.steps if step not in live and not step.consumers]
    restorer.drop(step for step in own_steps if _is_in_vain(step, state))
    sources = {s: restorer.source_of(s) for s in own_steps if not s.is_removed}
    restorer.drop(
        _freeze(model, {s: found for s, found in sources.items() if found}, state, stored, ctx)
    )
    restorer.finish()
    staying = [e for e in listings if e.state.op == "VarHandleOp" and restorer.steps]
    staying = [entry for entry in staying if identity_of(entry.state) in state]
    training_state.drop_bookkeeping(model, keeping={*needed_entries, *staying})
    if not restorer.steps and not any(entry.collection == "variables" for entry in needed_entries):
        savers.drop_saver(model)
    remove_dead_code(model)
    undo_storing(stored)
    if is_restored:
        training_state.list_unlisted_variables(model)


def _require_something_to_run(model: Model) -> None:
    if object_graph_of(model) and not (model.signatures or model.outputs or model.targets):
        raise ModelError(
            "The model has no signature, so nothing would be left to call. Begin the pipeline "
            "with add_signature, which makes one of `__call__` or another function."
        )
    if model.kind == "saved_model" and source_of(model).file:
        for problem in checkpoint_problems(model):
            raise ModelError(f"The weights cannot be read: {problem.message}.")


def _roots(model: Model, needed_entries: Iterable[InitEntry]) -> list[Node]:
    return [
        *training_state.interface_nodes(model),
        *(node for entry in needed_entries for node in entry.nodes),
    ]


def _state_in(model: Model, nodes: Iterable[Node]) -> set[Hashable]:
    """The state that some nodes of the top graph use, and any that a function names itself."""
    inner = (node for function in model.functions.values() for node in function.nodes)
    named = (node for node in inner if "shared_name" in node.attrs)
    return {identity_of(node) for node in (*nodes, *named) if makes_handle(node)}


def _needed_entries(model: Model, *, is_restored: bool) -> dict[InitEntry, None]:
    """The entries for the queues in use, and for the variables in use that nothing restores."""
    unrestored = ("local_variables", "queue_runners")
    entries = [
        e
        for e in training_state.init_entries(model)
        if e.collection in unrestored or not is_restored
    ]
    needed: dict[InitEntry, None] = {}
    while entries:
        state = _state_in(model, ancestors(_roots(model, needed)))
        found = [entry for entry in entries if identity_of(entry.state) in state]
        needed.update(dict.fromkeys(found))
        entries = [entry for entry in entries if found and entry not in needed]
    return needed


def _is_in_vain(step: Node, live_state: Container[Hashable]) -> bool:
    touched = state_touched_by(step)
    return bool(touched) and not any(identity_of(node) in live_state for node in touched)


def _freeze(
    model: Model,
    sources: Mapping[Node, tuple[Node, RestoreSpec]],
    used: Container[Hashable],
    stored: Container[Node],
    ctx: Context,
) -> list[Node]:
    """Freezes what it can, given each restoring step's source. Returns the steps left idle."""
    steps: dict[Hashable, dict[Node, RestoreSpec]] = {}
    for step, (variable, entry) in sources.items():
        steps.setdefault(identity_of(variable), {})[step] = entry
    checkpoint = checkpoint_of(model)
    frozen: list[Web] = []
    tensors: dict[Node, Tensor] = {}
    for web in find_webs(model, ignored=sources):
        restored_by = {node: steps.get(identity_of(node), {}) for node in web.variables}
        values = _values(web, restored_by, checkpoint)
        if isinstance(values, str):
            for variable in (node for node in web.variables if identity_of(node) in used):
                ctx.skip(variable, values)
        else:
            frozen.append(web)
            tensors.update(values)
            ctx.count("variables frozen", len(values))
    idle = [step for variable in tensors for step in steps[identity_of(variable)]]
    make_constant(frozen, tensors)
    if new := [variable for variable in tensors if variable not in stored]:
        hide_weights(model, new)
    return list(dict.fromkeys(idle))


def _values(
    web: Web, restored_by: Mapping[Node, Mapping[Node, RestoreSpec]], checkpoint: Checkpoint
) -> dict[Node, Tensor] | str:
    """The value of each variable, or why the web must stay."""
    if checkpoint.is_empty and checkpoint.prefix is None:
        return "there is no checkpoint to take its value from"
    if web.obstacle:
        return web.obstacle
    values = {}
    for variable, steps in restored_by.items():
        entries = list({spec.value_id(checkpoint): spec for spec in steps.values()}.values())
        if len(entries) != 1:
            return f"the saver restores '{variable.name}' from {len(entries)} entries, not one"
        (entry,) = entries
        if (tensor := entry.fetch(checkpoint)) is None:
            return f"the checkpoint has no {entry.dtype} array '{entry.name}' that fits"
        values[variable] = tensor
    return why_not_constant(web, values) or values

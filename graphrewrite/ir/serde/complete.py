"""The model as it is written: with an object graph that agrees with its top graph."""

from __future__ import annotations

import warnings
from typing import TypeVar, cast

from graphrewrite.errors import EditError, ModelError, ModelWarning
from graphrewrite.ir.core.module import Kind, Module, is_modified
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.derive import derive_object_graph
from graphrewrite.ir.object_graph.refresh import (
    graphs_agree,
    refresh_signatures,
    settle_object_graph,
    stale_signatures,
)
from graphrewrite.ir.saved_model.init_op import add_initializers, implied_initializers
from graphrewrite.ir.saved_model.warmup import check_warmup, update_warmup
from graphrewrite.ir.serde.check_loading import check_loading
from graphrewrite.ir.serde.convert_kind import check_convertible
from graphrewrite.ir.serde.inlined_names import name_conflicts, resolve_name_conflicts
from graphrewrite.ir.serde.op_constructor import prepare_for_copying, survives_copying
from graphrewrite.ir.serde.serialize import check_writable, refuse_new_problems

ModelT = TypeVar("ModelT", bound=Module)


def for_files(model: ModelT, kind: Kind) -> ModelT:
    """Checks a model for the loaders, and gives it or a completed copy of it."""
    model._checkpoint.check_unreplaced()
    check_convertible(model, kind)
    model = for_message(model, kind)
    if kind != "saved_model" or model.kind == "graph_def":
        return model
    if is_modified(model) and any(check_warmup(model)):  # After edits outside any pass.
        model = _copy(model)
        if warning := update_warmup(model, served_signatures(model._original())):
            _warn(warning)
    if model.kind != kind and implied_initializers(model):
        add_initializers(model := _copy(model), [])
    lacks_objects = model._object_links and objects.object_graph_of(model) is None
    if not lacks_objects or not objects.is_only_meta_graph(model):
        return _for_op_constructor(model)
    try:
        derive_object_graph(derived := _copy(model))
    except EditError as obstacle:
        if model._signature_targets:
            key = next(iter(model._signature_targets))
            raise ModelError(
                f"The signature '{key}' has no outputs, so it needs an object graph, but "
                f"{obstacle}. Leave it out with keep_signatures."
            ) from None
        _warn(f"The model is written without an object graph, because {obstacle}.")
        return _for_op_constructor(model)
    resolve_name_conflicts(derived)
    return derived


def for_message(model: ModelT, kind: Kind | None = None) -> ModelT:
    """Like `for_files`, but a new object graph is not made, since it needs a checkpoint."""
    check_writable(model)
    if kind != "graph_def" and objects.object_graph_of(model) and not graphs_agree(model):
        model = _copy(model)
        for warning in settle_object_graph(model):
            _warn(warning)
        if stale_signatures(model):
            refresh_signatures(model)
    if is_modified(model) and any(name_conflicts(model)):
        resolve_name_conflicts(model := _copy(model))
    if kind != "graph_def":
        _check_loading(model, is_converted=kind == "saved_model" != model.kind)
    return model


def _for_op_constructor(model: ModelT) -> ModelT:
    if (
        is_modified(model)
        and not objects.object_graph_of(model)
        and not survives_copying(model.graph)
    ):
        prepare_for_copying((model := _copy(model)).graph)
    return model


def _check_loading(model: Module, *, is_converted: bool) -> None:
    """Faults that the input had pass through with a warning."""
    if problems := check_loading(model, as_saved_model=is_converted):
        refuse_new_problems(problems, check_loading(model._original()))
        for problem in (problem for problem in problems if problem.severity == "error"):
            _warn(f"The input has a fault that the output keeps: {str(problem).partition(' ')[2]}.")


def _copy(model: ModelT) -> ModelT:
    return cast(ModelT, model.copy())


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)

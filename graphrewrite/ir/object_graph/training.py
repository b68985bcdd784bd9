"""What fine-tuning needs of an object graph, kept for the one that is derived in its place."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.captures import Captures
from graphrewrite.ir.saved_model.resources import ResourceId, resource_id, resource_of
from graphrewrite.ir.saved_model.training_state import init_entries
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class Gradient:
    """A custom gradient, which captures tensors of the function that it belongs to."""

    trace: Proto  # Its SavedConcreteFunction.
    captures: tuple[tuple[str, str], ...]  # The function and the name of each tensor.


@dataclass(frozen=True)
class Training:
    variables: frozenset[ResourceId] = frozenset()
    """The trainable ones."""
    gradients: Mapping[str, Gradient] = field(default_factory=dict)
    """By the name of their function."""

    def __or__(self, other: Training) -> Training:
        return Training(self.variables | other.variables, {**self.gradients, **other.gradients})

    def renamed(self, scope: str, functions: Mapping[str, str]) -> Training:
        """As in a model that has imported those functions, and the variables under a scope."""
        variables = frozenset(key._replace(name=f"{scope}/{key.name}") for key in self.variables)
        gradients = {
            functions[name]: Gradient(
                g.trace, tuple((functions.get(f, ""), t) for f, t in g.captures)
            )
            for name, g in self.gradients.items()
            if name in functions
        }
        return Training(variables, gradients)


def training_of(model: Module) -> Training:
    """What the object graph and the TF1 collections say, or said before they were dropped."""
    entries = (e for e in init_entries(model) if e.collection == "trainable_variables")
    variables, gradients = [entry.state for entry in entries], {}
    if graph := objects.object_graph_of(model):
        handles = Captures(model).handles.items()
        marked = (handle for handle, i in handles if graph.nodes[i].variable.trainable)
        variables += filter(None, map(resource_of, marked))
        for entry in model._graph_def.library.registered_gradients:
            if trace := graph.concrete_functions.get(entry.gradient_func):
                bound = (
                    graph.nodes[i].captured_tensor
                    for i in trace.bound_inputs
                    if i < len(graph.nodes)
                )
                captures = tuple((tensor.concrete_function, tensor.name) for tensor in bound)
                gradients[entry.gradient_func] = Gradient(copy.copy(trace), captures)
    return (model._training or Training()) | Training(
        frozenset(map(resource_id, variables)), gradients
    )


def add_gradients(model: Module, graph: Proto) -> None:
    """Lists those whose tensors are still there. TensorFlow refuses to use any other."""
    library = model.functions
    for name, gradient in model._training.gradients.items() if model._training else ():
        pairs = [(f, split_tensor_name(tensor)[0]) for f, tensor in gradient.captures]
        if name in library and all(f in library and node in library[f] for f, node in pairs):
            trace = graph.concrete_functions[name]
            trace.CopyFrom(gradient.trace)
            trace.bound_inputs[:] = range(len(graph.nodes), len(graph.nodes) + len(pairs))
            for function, tensor in gradient.captures:
                graph.nodes.add(captured_tensor={"concrete_function": function, "name": tensor})

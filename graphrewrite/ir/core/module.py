"""The state of a model, below the methods that join the rest of the graph view."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.library import Functions
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.journal import Changes, Journal
from graphrewrite.ir.storage.side_files import Source
from graphrewrite.ir.storage.weights import Checkpoint, Scratch
from graphrewrite.ir.types.op_defs import Op
from graphrewrite.runtime import registry
from graphrewrite.runtime.schema import Proto

Kind: TypeAlias = Literal["saved_model", "meta_graph", "graph_def"]

KIND_OF_MESSAGE: dict[str, Kind] = {
    "SavedModel": "saved_model",
    "MetaGraphDef": "meta_graph",
    "GraphDef": "graph_def",
}


@dataclass
class DeclaredIO:
    """Inputs and outputs besides those of signatures.

    A tensor is spelled with its index, and a node that is run for its effect without.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]


class StoredNames(Protocol):
    """What the core needs of the table of names that a MetaGraph holds."""

    object_graph_functions: list[str]
    captured_tensors: dict[str, list[str]]

    def scan(self) -> None: ...
    def flush(self) -> None: ...
    def join_contexts(self, node: Node, *, like: Node) -> None: ...


class Module(abc.ABC):
    """A message with its graphs and files. `Model` is the one subclass, and adds the methods."""

    _graph: Graph
    _names: StoredNames

    def __init__(
        self, message: Proto, source: Source, meta_graph_index: int, declared: DeclaredIO
    ) -> None:
        self._message = message
        self._kind = KIND_OF_MESSAGE[message.DESCRIPTOR.name]
        self._meta_graph_index = meta_graph_index
        self._meta_graph: Proto | None = message if self._kind == "meta_graph" else None
        if self._kind == "saved_model":
            self._meta_graph = message.meta_graphs[meta_graph_index]
        self._graph_def = message if self._meta_graph is None else self._meta_graph.graph_def
        self._declared = declared
        self._source = source
        self._failure: str | None = None
        self._journal: Journal[Node] = Journal()
        is_shared = self._kind == "saved_model" and len(message.meta_graphs) > 1
        self._checkpoint = Checkpoint(source.checkpoint, self._journal, is_shared=is_shared)
        self._scratch = Scratch()
        self._ops: dict[str, Op | None] = {}
        self._functions = Functions(self)
        self._object_links: Any = None  # See `object_graph/links.py`.
        self._training: Any = None  # See `object_graph/training.py`.
        # What a signature without outputs runs, while no object graph says so.
        self._signature_targets: dict[str, str] = {}

    @property
    def kind(self) -> Kind:
        """What was loaded: `saved_model`, `meta_graph` or `graph_def`."""
        return self._kind

    @property
    def graph(self) -> Graph:
        """The top graph."""
        return self._graph

    @property
    def functions(self) -> Functions:
        """The function library, by name."""
        return self._functions

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The top graph, and then every function."""
        return (self._graph, *self._functions.values())

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags of the MetaGraph, such as `serve`."""
        return () if self._meta_graph is None else tuple(self._meta_graph.meta_info_def.tags)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs besides those of signatures: as declared, or else the placeholders."""
        return tuple(map(self._graph.value, self._declared_io.inputs))

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The outputs besides those of signatures: as declared, or else what nothing reads."""
        return tuple(self._graph.value(name) for name in self._declared_io.outputs if ":" in name)

    @property
    def targets(self) -> tuple[Node, ...]:
        """Like `outputs`, the nodes without any tensor that are run for their effects."""
        return tuple(self._graph[name] for name in self._declared_io.outputs if ":" not in name)

    @property
    def _declared_io(self) -> DeclaredIO:
        self._graph._index()  # This fills in what the user left open.
        return self._declared

    @abc.abstractmethod
    def copy(self) -> Module:
        """An independent model."""

    @abc.abstractmethod
    def _original(self) -> Module:
        """The model as it was before any edit, to tell old faults from new ones."""

    def _find_op(self, name: str) -> Op | None:
        if function := self._functions._functions.get(name):
            return function._definition()
        if name not in self._ops:
            definition = registry.find_op(name)
            is_registered = definition is not None
            if definition is None and self._meta_graph is not None:
                listed = self._meta_graph.meta_info_def.stripped_op_list.op
                definition = next((op for op in listed if op.name == name), None)
            self._ops[name] = definition and Op(definition, is_registered=is_registered)
        return self._ops[name]


def flush(model: Module) -> None:
    """Brings the model's message up to date, but for the elements of lazy constants."""
    if model._graph._is_dirty:
        model._graph._flush()
    model._functions._flush()
    model._names.flush()


@contextlib.contextmanager
def recording(model: Module) -> Iterator[Changes[Node]]:
    """Collects the edits made to `model` inside the block."""
    changes: Changes[Node] = Changes()
    model._journal.records.append(changes)
    try:
        yield changes
    finally:
        model._journal.records.pop()


def watch(model: Module) -> Changes[Node]:
    """Collects the edits made to `model` from now on, for as long as the result is held."""
    changes: Changes[Node] = Changes()
    model._journal.watchers.append(weakref.ref(changes))
    return changes


def is_modified(model: Module) -> bool:
    return bool(model._journal.total)


def source_of(model: Module) -> Source:
    return model._source


def checkpoint_of(model: Module) -> Checkpoint:
    return model._checkpoint


def scratch_of(model: Module) -> Scratch:
    return model._scratch


def meta_graph_of(model: Module) -> Proto | None:
    """The MetaGraphDef, only to read, and only where its names are pinned."""
    return model._meta_graph

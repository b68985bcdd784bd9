"""A whole model: its message, its graphs and its side files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.journal import Journal
from graphrewrite.ir.core.library import Functions
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import INIT_COLLECTIONS, INIT_SIGNATURE, Names
from graphrewrite.ir.metadata.signatures import Signature, read_signatures
from graphrewrite.ir.metadata.top_graph import Interface, TopGraph
from graphrewrite.ir.query import check, printer
from graphrewrite.ir.serde import serialize
from graphrewrite.ir.storage.side_files import Source
from graphrewrite.ir.storage.weights import Checkpoint, Scratch
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.ir.types.op_defs import Op
from graphrewrite.runtime import registry
from graphrewrite.runtime.schema import Proto

Kind: TypeAlias = Literal["saved_model", "meta_graph", "graph_def"]

KIND_OF_MESSAGE: dict[str, Kind] = {
    "SavedModel": "saved_model",
    "MetaGraphDef": "meta_graph",
    "GraphDef": "graph_def",
}


class Model:
    """A model that can be edited. Get one from `graphrewrite.load` or `graphrewrite.from_proto`."""

    @collector_paused()
    def __init__(
        self,
        message: Proto,
        *,
        reread: Callable[[], Proto],
        source: Source,
        meta_graph_index: int = 0,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
    ) -> None:
        self._message = message
        self._kind = KIND_OF_MESSAGE[message.DESCRIPTOR.name]
        self._meta_graph_index = meta_graph_index
        self._meta_graph: Proto | None = message if self._kind == "meta_graph" else None
        if self._kind == "saved_model":
            self._meta_graph = message.meta_graphs[meta_graph_index]
        self._graph_def = message if self._meta_graph is None else self._meta_graph.graph_def
        self._reread = reread  # Gives the message as it was, to tell old faults from new ones.
        self._source = source
        self._failure: str | None = None
        self._journal = Journal()
        is_shared = self._kind == "saved_model" and len(message.meta_graphs) > 1
        self._checkpoint = Checkpoint(source.checkpoint, self._journal, is_shared=is_shared)
        self._scratch = Scratch()
        self._ops: dict[str, Op | None] = {}
        self._names = Names(self)
        self._functions = Functions(self)
        self._graph = TopGraph(self, Interface(inputs, outputs))
        # A bare graph can wait, like a function. A MetaGraph's names matter to the library too.
        if self._meta_graph is not None or not self._graph._has_declared_tensors():
            self._graph._index()

    def __repr__(self) -> str:
        return f"<Model {self._kind} with {self._graph.node_count} nodes on top>"

    def __str__(self) -> str:
        """The whole model, one line for each node."""
        return printer.format_model(self)

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def graph(self) -> Graph:
        """The top graph."""
        return self._graph

    @property
    def functions(self) -> Functions:
        return self._functions

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The top graph, and then every function."""
        return (self._graph, *self._functions.values())

    @property
    def tags(self) -> tuple[str, ...]:
        return () if self._meta_graph is None else tuple(self._meta_graph.meta_info_def.tags)

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """The signatures that users call, by key."""
        return {} if self._meta_graph is None else read_signatures(self._graph, self._meta_graph)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs besides those of signatures: as declared, or else the placeholders."""
        return tuple(map(self._graph.value, self._graph._interface.inputs))

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The outputs besides those of signatures: as declared, or else what nothing reads."""
        names = self._graph._interface.outputs
        return tuple(self._graph.value(name) for name in names if ":" in name)

    @property
    def targets(self) -> tuple[Node, ...]:
        """Like `outputs`, the nodes without any tensor that are run for their effects."""
        names = self._graph._interface.outputs
        return tuple(self._graph[name] for name in names if ":" not in name)

    @property
    def initializers(self) -> tuple[Node, ...]:
        """What is run once after the weights are restored, such as the filling of tables."""
        meta, names = self._meta_graph, []
        if meta is not None:
            if INIT_SIGNATURE in meta.signature_def:
                names += [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
            for key in INIT_COLLECTIONS:
                if key in meta.collection_def:
                    names += meta.collection_def[key].node_list.value
        names = list(dict.fromkeys(split_tensor_name(name)[0] for name in names))
        return tuple(self._graph[name] for name in names if name in self._graph)

    def check(self) -> list[check.Problem]:
        """The invariants that the model breaks, whether it came that way or was edited so."""
        return check.check_model(self)

    def to_proto(self) -> Proto:
        """A new message of the kind that was loaded. Refuses to be broken or lack weights."""
        return serialize.standalone_message(self)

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


def require_model(given: object) -> None:
    if not isinstance(given, Model):
        raise UsageError(f"Expected a Model, not a {type(given).__name__}. Use load or from_proto.")


def source_of(model: Model) -> Source:
    return model._source


def checkpoint_of(model: Model) -> Checkpoint:
    return model._checkpoint


def scratch_of(model: Model) -> Scratch:
    return model._scratch


def meta_graph_of(model: Model) -> Proto | None:
    """The MetaGraphDef, only to read, and only where its names are pinned."""
    return model._meta_graph

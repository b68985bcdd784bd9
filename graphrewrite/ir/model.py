"""A whole model: its message, its graphs and its side files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir import compose
from graphrewrite.ir.core.module import (
    DeclaredIO,
    Module,
    flush,
    is_modified,
)
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import NameTable
from graphrewrite.ir.metadata.signatures import ReadOnly, Signature, read_signatures
from graphrewrite.ir.metadata.top_graph import TopGraph
from graphrewrite.ir.object_graph.links import read_links
from graphrewrite.ir.query import check, printer
from graphrewrite.ir.saved_model import endpoints
from graphrewrite.ir.saved_model.init_op import initializers_of
from graphrewrite.ir.saved_model.warmup import check_warmup
from graphrewrite.ir.serde import complete, serialize
from graphrewrite.ir.serde.check_loading import check_loading
from graphrewrite.ir.storage.side_files import Source
from graphrewrite.ir.variables import Variable, find_variables
from graphrewrite.runtime.schema import Proto


class Model(Module):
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
        super().__init__(message, source, meta_graph_index, DeclaredIO(inputs, outputs))
        self._open(reread, is_complete=False)
        self._object_links = read_links(self)
        self._loaded_from = source

    def _open(self, reread: Callable[[], Proto], *, is_complete: bool) -> None:
        self._reread = reread
        self._names = NameTable(self)
        self._graph = top = TopGraph(self, is_complete=is_complete)
        # A bare graph is indexed on first use, like a function. A MetaGraph's names pin functions.
        if self._meta_graph is not None or not top._has_declared_tensors():
            self._graph._index()

    def __repr__(self) -> str:
        return f"<Model {self._kind} with {self._graph.node_count} nodes on top>"

    def __str__(self) -> str:
        """The whole model, one line for each node."""
        return printer.format_model(self)

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """The signatures that users call, by key."""
        return ReadOnly(read_signatures(self))

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables that have a value in the checkpoint, by name."""
        return MappingProxyType(find_variables(self))

    @property
    def initializers(self) -> tuple[Node, ...]:
        """What is run once after the weights are restored, such as the filling of tables."""
        return initializers_of(self)

    def set_signature(
        self, key: str, *, inputs: endpoints.Tensors, outputs: endpoints.Tensors
    ) -> None:
        """Adds or replaces a signature, for every loader. Its tensors are values of the top graph.

        A sparse or ragged tensor of an existing signature is given as its entry in `signatures`.
        """
        endpoints.set_signature(self, key, inputs, outputs)

    def remove_signature(self, key: str) -> None:
        """Removes a signature from every loader. Its nodes stay until they are pruned."""
        endpoints.remove_signature(self, key)

    def import_model(
        self, other: Model, *, inputs: Mapping[str, Value], signature: str = "serving_default"
    ) -> dict[str, Value]:
        """Copies in what a signature of `other` needs, and returns its outputs by key.

        `inputs` has a value of the top graph for each input key. Functions, weights, tables and
        assets come along under names of their own, and stay in the files of `other` until this
        model is saved. A sparse or ragged tensor is the tuple of its components.
        """
        require_model(other)
        outputs = compose.import_model(self, other, compose.as_inputs(inputs), signature)
        return {
            key: cast(Value, t.values[0] if t.is_dense else t.values) for key, t in outputs.items()
        }

    def copy(self) -> Model:
        """An independent model, as `copy.deepcopy` also gives. Weights on disk are shared."""
        flush(self)
        message = type(self._message)()
        message.CopyFrom(self._message)
        other = object.__new__(Model)
        declared = DeclaredIO(list(self._declared.inputs), list(self._declared.outputs))
        Module.__init__(other, message, self._source, self._meta_graph_index, declared)
        other._signature_targets = dict(self._signature_targets)
        other._open(self._reread, is_complete=self._graph._is_indexed)
        other._failure, other._loaded_from = self._failure, self._loaded_from
        other._checkpoint = self._checkpoint.copy(other._journal)
        for ours, theirs in zip(self.graphs, other.graphs, strict=True):
            theirs._take_state_from(ours)
        if is_modified(self):
            other._journal.other_changed()
        other._object_links, other._training = self._object_links, self._training
        other._journal.revision = self._journal.revision
        return other

    def __copy__(self) -> Model:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, object]) -> Model:
        return self.copy()

    def check(self) -> list[check.Problem]:
        """The invariants that the model breaks, whether it came that way or was edited so."""
        return [*check.check_model(self), *check_loading(self), *check_warmup(self)]

    def to_proto(self) -> Proto:
        """A new message of the kind that was loaded. Refuses to be broken or lack weights."""
        return serialize.standalone_message(complete.for_message(self))

    def to_callable(self, signature: str = "serving_default") -> Callable[..., Mapping[str, Any]]:
        """A signature as a function, with the model as it is now. Its keys are the keywords."""
        from graphrewrite.execution.callables import SignatureFunction

        return SignatureFunction(self, signature)

    def _repr_html_(self) -> str:
        from graphrewrite.views.results import model_html

        return model_html(self)

    def _original(self) -> Model:
        index, reread = self._meta_graph_index, self._reread
        return Model(reread(), reread=reread, source=self._loaded_from, meta_graph_index=index)


def require_model(given: object) -> None:
    if not isinstance(given, Model):
        raise UsageError(f"Expected a Model, not a {type(given).__name__}. Use load or from_proto.")

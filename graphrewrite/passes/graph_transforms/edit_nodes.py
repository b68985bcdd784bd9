"""Passes that respell ops and attributes for another version of TensorFlow, or another parser."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    DType,
    EditError,
    Graph,
    GraphPass,
    Guarantee,
    Model,
    ModelError,
    ModelPass,
    Node,
    Rules,
    rule,
)
from graphrewrite.errors import suggestion
from graphrewrite.ir.saved_model.endpoints import DeclaredEndpoint, write_endpoints
from graphrewrite.ir.serde.spelling import has_stored_attr, move_attr
from graphrewrite.ir.types.attr_names import COLOCATION


@dataclass(frozen=True, kw_only=True)
class RemoveAttribute(GraphPass):
    """Removes an attribute from all nodes. It refuses one that an op cannot do without.

    Options:
        attribute: Such as '_class' or '_output_shapes'.
        op: Only from the nodes of this op. '*' stands for all.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    attribute: str
    op: str | None = None

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in _having(graph, self.attribute, self.op):
            with _blaming(node):
                if self.attribute == COLOCATION:
                    node.colocated_with = ()
                else:
                    del node.attrs[self.attribute]


@dataclass(frozen=True, kw_only=True)
class RenameAttribute(GraphPass):
    """Renames an attribute on all nodes. It refuses one that an op cannot do without.

    Options:
        old: The attribute's name.
        new: Its new name. The installed TensorFlow need not know it.
        op: Only on the nodes of this op. '*' stands for all.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    old: str
    new: str
    op: str | None = None

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in _having(graph, self.old, self.op) if self.old != self.new else ():
            with _blaming(node):
                move_attr(node, self.old, self.new)


@dataclass(frozen=True, kw_only=True)
class RenameOp(GraphPass):
    """Gives the nodes of one op another op. Attributes that the new op lacks are dropped.

    It refuses an op that is not registered, or that does not fit the inputs and readers.

    Options:
        old: Such as 'AddV2'.
        new: Such as 'Add'.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    old: str
    new: str

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find(self.old):
            with _blaming(node):
                node.op = self.new


@dataclass(frozen=True, kw_only=True)
class RenameNode(ModelPass):
    """Renames one node of the top graph, which may be an input or an output of a bare graph.

    It refuses a name that is taken, and a node that a signature or the saver names.

    Options:
        old: The node's name.
        new: Its new name.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    old: str
    new: str

    def run(self, model: Model, ctx: Context) -> None:
        if self.old not in model.graph:
            names = (node.name for node in model.graph)
            raise ModelError(f"There is no node '{self.old}'.{suggestion(self.old, names)}")
        node, declared = model.graph[self.old], DeclaredEndpoint(model)
        ends = declared.top
        is_declared = self.old in (*ends.inputs, *ends.outputs) and len(node.outputs) <= 1
        if is_declared and self.new not in model.graph:
            for side in (ends.inputs, ends.outputs):
                renamed = {self.new if key == self.old else key: io for key, io in side.items()}
                side.clear()
                side.update(renamed)
            write_endpoints(model, [declared])
        with _blaming(node):
            node.name = self.new


@dataclass(frozen=True, kw_only=True)
class BackportConcat(GraphPass):
    """Turns ConcatV2 into Concat, which takes its axis first, for TensorFlow before 1.0."""

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_backport_concat]).run(graph, ctx)


@rule("ConcatV2")
def _backport_concat(node: Node, ctx: Context) -> None:
    *values, axis = node.inputs
    if axis.dtype is not DType.INT32:
        axis = Builder(node).Cast(axis, DstT=DType.INT32)
    node.become("Concat", [axis, *values])


def _having(graph: Graph, attribute: str, op: str | None) -> list[Node]:
    nodes = graph if op is None or op == "*" else graph.find(op)
    return [node for node in nodes if has_stored_attr(node, attribute)]


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    """The user asked for this very edit, so a refusal is an error and no skip."""
    try:
        yield
    except EditError as refusal:
        raise ModelError(f"the {node.op} '{node.name}' would no longer work: {refusal}") from None

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.edits.change_op import cut_to_placeholder
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import DeclaredEndpoint, write_endpoints
from graphrewrite.ir.types.attr_names import OUTPUT_SHAPES
from graphrewrite.ir.types.shapes import Shape, are_compatible
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.dead_code import remove_dead_code


@dataclass(frozen=True, kw_only=True)
class StripUnusedNodes(ModelPass):
    """Makes the declared inputs placeholders, and removes what the outputs do not need.

    A new placeholder has the name and the dtype of the tensor that it replaces. Placeholders that
    are there stay as they are. To cut inside functions, or a model with signatures, use `extract`.

    Options:
        shapes: The shape of a new placeholder, by its name. None or -1 is a free dimension.
        shape: The shape of the others. By default, and where the rank differs, it is inferred.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    shape: Sequence[int | None] | None = None

    def run(self, model: Model, ctx: Context) -> None:
        inner = [value for value in model.inputs if value.node.op != "Placeholder"]
        shapes = {
            value: (ctx.shape(value, trust_batch_size=True), self._shape_of(value, ctx))
            for value in inner
        }
        names = {value: value.node.name for value in inner if value.index == 0}
        cuts, endpoint = {}, DeclaredEndpoint(model)
        for value, (old, new) in shapes.items():
            for node in () if are_compatible(old, new) else ancestors([value.node], _consumers):
                node.attrs.pop(OUTPUT_SHAPES, None)
            if value.node.op == "PlaceholderWithDefault":
                ctx.warn(f"'{value.node.name}' loses its default, and must now be fed.")
            cuts[value] = cut_to_placeholder(value, new)
        if moved := {old: new for old, new in cuts.items() if old is not new}:
            for side in (endpoint.top.inputs, endpoint.top.outputs):
                for key in [key for key, tensor in side.items() if tensor.values[0] in moved]:
                    placeholder = moved[side.pop(key).values[0]]
                    side[placeholder.node.name] = IOTensor.of(placeholder)
            write_endpoints(model, [endpoint])
        remove_dead_code(model)
        _restore_names(model, {moved[v].node.name: name for v, name in names.items() if v in moved})

    def _shape_of(self, value: Value, ctx: Context) -> Shape:
        name, inferred = value.name.removesuffix(":0"), ctx.shape(value, trust_batch_size=True)
        named = self.shapes.get(name, self.shapes.get(value.name))
        given = Shape(self.shape if named is None else named)
        if given.rank is not None and inferred.rank not in (None, given.rank):
            ctx.warn(f"'{name}' is {inferred}, so it does not get the shape {given}.")
            return inferred
        return inferred if given.rank is None else given


def _consumers(node: Node) -> Sequence[Node]:
    return node.consumers


def _restore_names(model: Model, names: Mapping[str, str]) -> None:
    """The first output of a node with several gets that node's name, once the node is gone."""
    if free := {old: new for old, new in names.items() if new not in model.graph}:
        endpoint = DeclaredEndpoint(model)
        endpoint.top.inputs = {free.get(key, key): t for key, t in endpoint.top.inputs.items()}
        write_endpoints(model, [endpoint])

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from graphrewrite import Context, Guarantee, Model, ModelPass, Shape, UsageError, Value, ops
from graphrewrite.ir.core.edits.change_op import cut_to_placeholder
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import DeclaredEndpoint, write_endpoints
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.input_shapes.change_shapes import (
    change_input_shapes,
    derive_shapes_again,
    may_set_sizes,
)


@dataclass(frozen=True, kw_only=True)
class StripUnusedNodes(ModelPass):
    """Makes the declared inputs placeholders, and removes what the outputs do not need.

    A new placeholder has the name and the dtype of the tensor that it replaces. Placeholders that
    are there stay as they are, with any default. A shape that differs from the tensor's is set as
    by `set_input_shapes`. To cut inside functions, or a model with signatures, use `extract`.

    Options:
        shapes: The shape of a new placeholder, by its name. None or -1 is a free dimension.
        shape: The shape of the others. By default, and where the rank differs, it is left open.
        constants: As for `set_input_shapes`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    shape: Sequence[int | None] | None = None
    constants: Literal["follow", "keep"] | Mapping[str, Literal["follow", "keep"]] | None = None

    def run(self, model: Model, ctx: Context) -> None:
        inner = [value for value in model.inputs if value.node.op not in ops.PLACEHOLDERS]
        computed = {value: _computed_shape(value, ctx) for value in inner}
        shapes = {value: self._shape_of(value, old, ctx) for value, old in computed.items()}
        names = {value: value.node.name for value in inner if value.index == 0}
        sizes = [value for value, old in computed.items() if may_set_sizes(value, old)]
        endpoint = DeclaredEndpoint(model)
        cuts = {
            value: cut_to_placeholder(value, computed[value] if new.dims else new)
            for value, new in shapes.items()
        }
        if moved := {old: new for old, new in cuts.items() if old is not new}:
            for side in (endpoint.top.inputs, endpoint.top.outputs):
                for key in [key for key, tensor in side.items() if tensor.values[0] in moved]:
                    placeholder = moved[side.pop(key).values[0]]
                    side[placeholder.node.name] = IOTensor.of(placeholder)
            write_endpoints(model, [endpoint])
        remove_dead_code(model)
        wanted = {cuts[value]: new for value, new in shapes.items()}
        change_input_shapes(wanted, ctx, constants=self.constants)
        derive_shapes_again((cuts[value] for value in sizes), ctx, only_pins=False)
        _restore_names(model, {moved[v].node.name: name for v, name in names.items() if v in moved})

    def _shape_of(self, value: Value, computed: Shape, ctx: Context) -> Shape:
        name = value.name.removesuffix(":0")
        named = self.shapes.get(name, self.shapes.get(value.name))
        given = Shape(self.shape if named is None else named)
        if given.rank is None or computed.rank in (None, given.rank):
            return given
        if named is not None:
            raise UsageError(f"'{name}' is {computed}, so it cannot get the shape {given}.")
        ctx.warn(f"'{name}' is {computed}, so it does not get the shape {given}.")
        return Shape()


def _computed_shape(value: Value, ctx: Context) -> Shape:
    """Infers the shape on a copy, since that of a tensor that can be fed counts as unknown."""
    graph = value.node.graph
    copy = graph.copy([value.node])[value.node]
    shape = ctx.shape(copy.outputs[value.index], trust_batch_size=True)
    graph.remove(copy)
    return shape


def _restore_names(model: Model, names: Mapping[str, str]) -> None:
    """The first output of a node with several gets that node's name, once the node is gone."""
    if free := {old: new for old, new in names.items() if new not in model.graph}:
        endpoint = DeclaredEndpoint(model)
        endpoint.top.inputs = {free.get(key, key): t for key, t in endpoint.top.inputs.items()}
        write_endpoints(model, [endpoint])

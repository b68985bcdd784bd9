from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from graphrewrite import Context, Guarantee, Model, ModelPass, Shape, UsageError, Value, ops
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.types.shapes import are_compatible
from graphrewrite.passes.interface._shared import check_nobody_computes, find_inputs
from graphrewrite.transforms.input_shapes.change_shapes import change_input_shapes


@dataclass(frozen=True, kw_only=True)
class SetInputShapes(ModelPass):
    """Pins or frees the dimensions of inputs.

    An input is named as for `bind_inputs`. The shapes of outputs, and those recorded in every
    function on the way, are inferred anew. Of the loaded object's methods, only Keras's endpoints
    get the new shapes.

    An exporter writes the sizes that it knows into constants. Where the graph tells that one is a
    size, it is computed from the new size instead: the steps of a recurrent layer, the target of a
    Reshape, the sizes of a transposed or dilated convolution. Where it may be one, as in `sum / 5`
    or `x[:, 4]` after a length of 5, the pass refuses until `constants` says. It also refuses a
    shape that some op rejects, and a free size where weights allow only the old one.

    Options:
        shapes: A shape for each input, as in `{'x': [None, 224, 224, 3]}`. None or -1 is a free
            dimension, and None for a shape frees the rank.
        constants: What the constants that may be old sizes are to do: 'follow' the new size, or
            'keep' their value. One word for all, or one for each node that the refusal names, as
            in `{'truediv': 'follow'}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    shapes: Mapping[str, Sequence[int | None] | None]
    constants: Literal["follow", "keep"] | Mapping[str, Literal["follow", "keep"]] | None = None

    def run(self, model: Model, ctx: Context) -> None:
        endpoints = endpoints_of(model)
        wanted = self._wanted(model, endpoints)
        inner = (value for value in wanted if value.node.op not in ops.PLACEHOLDERS)
        check_nobody_computes(inner, endpoints)
        change_input_shapes(wanted, ctx, constants=self.constants)

    def _wanted(self, model: Model, endpoints: Sequence[Endpoint]) -> dict[Value, Shape]:
        wanted: dict[Value, Shape] = {}
        for name, dims in self.shapes.items():
            if any(size is not None and not -1 <= size < 2**63 for size in dims or ()):
                raise UsageError(f"The shape of '{name}' takes sizes and None, not {dims}.")
            for value in find_inputs(model, endpoints, name):
                shape = Shape(dims)
                if wanted.setdefault(value, shape) != shape:
                    raise UsageError(f"{value.name} is given two shapes.")
                default = (
                    value.node.inputs[0] if value.node.op == "PlaceholderWithDefault" else None
                )
                if default and not are_compatible(default.shape, shape):
                    raise UsageError(f"The default of '{name}' has the shape {default.shape}.")
        return wanted

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.passes.compatibility._list_shapes import pin_element_shapes
from graphrewrite.passes.compatibility._static_lists import replace_static_lists


@dataclass(frozen=True, kw_only=True)
class LowerTensorLists(ModelPass):
    """Turns TensorArrays into plain ops, or else tells them the shape of their elements.

    A list that is written and read at constant indices, outside a loop, becomes Pack, ConcatV2 and
    GatherV2. Any other, such as those of an RNN, gets as its `element_shape` the one shape that all
    its elements have, which the TFLite converter needs. That follows from the model's inputs, so
    pin a free batch first, with `set_input_shapes`. That shape holds a declared batch of 1 too,
    so TensorFlow then refuses requests that a server has concatenated.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        has_changed = True
        while has_changed:  # What one list gives is what the next is filled with.
            replaced = [replace_static_lists(graph, ctx) for graph in model.graphs]
            has_changed = pin_element_shapes(model, ctx) or any(replaced)

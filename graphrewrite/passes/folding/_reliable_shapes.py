"""The shapes that may be baked into a model, which are fewer than those that it declares."""

from __future__ import annotations

from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.op_families import PLACEHOLDERS
from graphrewrite.ir.types.shapes import Shape


class ReliableShapes(Shapes):
    """Distrusts two declarations that TensorFlow does not enforce.

    An assignment may change a variable's shape. TF Serving concatenates requests, also where an
    input declares a batch of one, unless the caller vouches for that with `trust_batch_size`.
    """

    def __init__(self, model: Model, *, trust_batch_size: bool = False) -> None:
        inputs = [value for node in model.graph.find(*PLACEHOLDERS) for value in node.outputs]
        batched = {
            value: Shape([None, *dims[1:]])
            for value in inputs
            if not trust_batch_size and (dims := value.shape.dims) and dims[0] == 1
        }
        super().__init__(model, given=batched, trust_variables=False)

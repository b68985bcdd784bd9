"""What `expose` and `extract` need to know about a tensor that the user names."""

from __future__ import annotations

import functools

from graphrewrite import DType, Model, Shape, UsageError, Value
from graphrewrite.analysis.addresses import Address
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.ir.interprocedural.expose_values import Route


def route_to(address: Address) -> Route:
    return tuple(hop.node.name for hop in address.path), address.value.name


def check_usable(address: Address, role: str) -> None:
    """Refuses a tensor that a caller could not fetch or feed."""
    reason = address.why_not_an_output()
    if address.value.dtype is None:
        reason = f"the op '{address.value.node.op}' is not known, nor is its type"
    elif address.value.dtype in (DType.RESOURCE, DType.VARIANT):
        reason = f"it is a {address.value.dtype}, which cannot leave the model"
    elif any(hop.function.is_generic for hop in address.path):
        reason = "it is inside a generic function"
    if reason:
        raise UsageError(f"{address} cannot be an {role}: {reason}.")


class ShapeFinder:
    """Shapes as the model records them, and inferred, which takes TensorFlow, where it does not."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def of(self, value: Value) -> Shape:
        return self._inferred.of(value) if value.shape.dims is None else value.shape

    @functools.cached_property
    def _inferred(self) -> Shapes:
        return Shapes(self._model, trust_batch_size=True)

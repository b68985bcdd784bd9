from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import (
    Context,
    DType,
    EditError,
    Guarantee,
    Model,
    ModelPass,
    Shape,
    Tensor,
    UsageError,
    Value,
    ops,
)
from graphrewrite.ir.core.edits.change_op import cut_to_constant
from graphrewrite.ir.interprocedural.specialize_calls import push_constants
from graphrewrite.ir.saved_model.endpoint_io import EndpointIO
from graphrewrite.ir.saved_model.endpoints import endpoints_of, write_endpoints
from graphrewrite.ir.types.shapes import are_compatible
from graphrewrite.passes.interface._shared import (
    check_nobody_computes,
    find_inputs,
    keys_feeding,
)
from graphrewrite.transforms.input_shapes.change_shapes import derive_shapes_again
from graphrewrite.transforms.warmup.retry import retries_warmup


@dataclass(frozen=True, kw_only=True)
class BindInputs(ModelPass):
    """Replaces inputs with constants.

    An input is named by its key, in every signature that has it, or by its placeholder, which need
    not be in any signature. The constant is repeated inside the calls, branches and loops that it
    is passed to, so that `fold_branches` can follow. Keras's endpoints lose the input too; the
    loaded object's other methods keep it.

    Options:
        values: A value for each input, as in `{'training': False}`. It must have the input's
            shape, and fit its type.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    values: Mapping[str, Any]

    @retries_warmup
    def run(self, model: Model, ctx: Context) -> None:
        endpoints = endpoints_of(model)
        tensors: dict[Value, Tensor] = {}
        for name, given in self.values.items():
            by_dtype: dict[DType | None, Tensor] = {}  # One object, so that copies are shared.
            for value in find_inputs(model, endpoints, name):
                if value in tensors:
                    raise UsageError(f"{value.name} is given two values.")
                tensors[value] = by_dtype.setdefault(value.dtype, _as_tensor(name, given, value))
        check_nobody_computes(tensors, endpoints)
        bound = {e: keys for e in endpoints if (keys := keys_feeding(e, tensors))}
        for endpoint, keys in bound.items():
            for key, value in keys.items():
                _check_shape(key, tensors[value], endpoint.top.inputs[key].shape)

        for endpoint, keys in bound.items():
            for key in keys:
                del endpoint.top.inputs[key]
        tops = [endpoint.top for endpoint in bound]
        # An inner tensor may have been a constant, from which the recorded shapes followed.
        inner = [value for value in tensors if value.node.op not in ops.PLACEHOLDERS]
        sizes = [v for v, t in tensors.items() if t.dtype.is_integer or Shape(t.shape) != v.shape]
        constants = {value: _bind(value, tensor, tops) for value, tensor in tensors.items()}
        write_endpoints(model, bound)
        derive_shapes_again((constants[v] for v in (*inner, *sizes)), ctx, only_pins=not inner)
        push_constants({constants[value]: tensor for value, tensor in tensors.items()})


def _bind(value: Value, tensor: Tensor, tops: Iterable[EndpointIO]) -> Value:
    sources = [source.node for source in value.node.inputs]
    constant = cut_to_constant(value, tensor)
    constant.node.graph.remove_unused(sources)
    for top in tops:
        top.follow(value, constant)
    return constant


def _as_tensor(name: str, given: Any, value: Value) -> Tensor:
    dtype = value.dtype
    if dtype is None or dtype.numpy is None or value.is_ref:
        raise UsageError(f"The input '{name}' is of a type that no constant can stand for.")
    try:
        tensor = _convert(given, dtype)
    except (TypeError, ValueError, OverflowError, FloatingPointError, EditError):
        raise UsageError(f"The input '{name}' is {dtype}, which cannot hold {given!r}.") from None
    _check_shape(name, tensor, value.shape)
    return tensor


def _convert(given: Any, dtype: DType) -> Tensor:
    """Floats may be rounded; nothing else may change."""
    if dtype is DType.STRING:
        strings = np.asarray(given, object)
        if not all(isinstance(item, str | bytes) for item in strings.flat):
            raise TypeError
        return Tensor(strings)
    array = np.asarray(given)
    is_complex = dtype in (DType.COMPLEX64, DType.COMPLEX128)
    if array.dtype.kind not in ("biufc" if is_complex else "biuf"):
        raise TypeError
    with np.errstate(over="raise", invalid="raise"):
        converted = array.astype(dtype.numpy)
    if not (dtype.is_floating or is_complex or np.array_equal(array, converted)):
        raise ValueError
    return Tensor(converted)


def _check_shape(name: str, tensor: Tensor, shape: Shape) -> None:
    if not are_compatible(actual := Shape(tensor.shape), shape):
        raise UsageError(f"The input '{name}' has the shape {shape}, and its value {actual}.")

"""The dtypes that numbers and arrays take when they are operands of an op."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.storage.weights import Scratch
from graphrewrite.ir.types.attrs import decode, encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_defs import Op, Port
from graphrewrite.ir.types.tensors import Array, Tensor, as_array


def typed_operands(
    op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]
) -> list[tuple[Any, DType | None]]:
    """One operand for each input tensor, with the dtype that `op` asks for there, if any."""
    if len(operands) != len(op.inputs):
        wanted = ", ".join(f"[{p.name}...]" if _is_list(p) else p.name for p in op.inputs)
        raise EditError(
            f"{op.name} is written {op.name}({wanted}), with attributes as keywords; "
            f"it was given {len(operands)} operands"
        )
    pairs: list[tuple[Port, Any]] = []
    for port, operand in zip(op.inputs, operands, strict=True):
        if _is_list(port) and not isinstance(operand, list | tuple):
            raise EditError(f"the input '{port.name}' of {op.name} is a list; write it in brackets")
        pairs += [(port, item) for item in (operand if _is_list(port) else [operand])]
    chosen = {
        name: as_dtype(attrs.get(name))
        or _common_dtype(op, name, [item for port, item in pairs if port.type_attr == name])
        for name in {port.type_attr for port, _ in pairs} - {""}
    }
    return [(item, DType(p.dtype) if p.dtype else chosen.get(p.type_attr)) for p, item in pairs]


def list_attrs(op: Op, operands: Sequence[Any], inputs: Sequence[Value]) -> dict[str, Any]:
    """Where each list ends, which the flat `inputs` do not show if an op takes several."""
    attrs: dict[str, Any] = {}
    remaining = iter(inputs)
    for port, operand in zip(op.inputs, operands, strict=True):
        dtypes = [next(remaining).dtype for _ in range(len(operand) if _is_list(port) else 1)]
        if port.number_attr:
            attrs.setdefault(port.number_attr, len(dtypes))
        elif port.type_list_attr and None not in dtypes:
            attrs.setdefault(port.type_list_attr, dtypes)
    return attrs


def values_in(operand: Any) -> Iterator[Value]:
    """The values in an operand, at any depth of lists."""
    return (item for item in _leaves(operand) if isinstance(item, Value))


def as_dtype(given: Any) -> DType | None:
    return None if given is None else DType(encode("dtype", given, "type").type)


def as_tensor(literal: Any, dtype: DType | None, scratch: Scratch) -> Tensor:
    """Refuses a literal that `dtype` cannot hold. Floats may be rounded."""
    if isinstance(literal, Tensor):
        return literal
    if any(item is None or isinstance(item, Value) for item in _leaves(literal)):
        raise EditError(f"{reprlib.repr(literal)} is not a number, a string or an array")
    try:
        with np.errstate(over="ignore"):
            array = as_array(literal, dtype)
        dtype = DType.from_numpy(array.dtype)
        if array is not literal and _loses_meaning(np.asarray(literal), array, dtype):
            raise EditError(f"{dtype} cannot hold {reprlib.repr(literal)}")
        return scratch.hold(array)
    except (TypeError, ValueError):
        raise EditError(f"{reprlib.repr(literal)} cannot be a {dtype or 'constant'}") from None


def _loses_meaning(given: Array, converted: Array, dtype: DType) -> bool:
    """Whether NumPy has parsed a string, dropped an imaginary part or overflowed."""
    if not dtype.is_floating:
        return False
    if given.dtype.kind in "SUc":
        return True
    is_infinite = np.isinf(converted)
    return bool(is_infinite.any() and (is_infinite != np.isinf(given.astype(float))).any())


def _leaves(operand: Any) -> Iterator[Any]:
    if isinstance(operand, Node):
        raise EditError(f"'{operand.name}' is a node, not a value; write `node.outputs[0]`")
    if isinstance(operand, list | tuple):
        for item in operand:
            yield from _leaves(item)
    else:
        yield operand


def _is_list(port: Port) -> bool:
    return bool(port.number_attr or port.type_list_attr)


def _common_dtype(op: Op, attr: str, operands: list[Any]) -> DType | None:
    """That of a value among the operands; else of an array; else one that suits the op."""
    typed: list[Value | Tensor] = [*values_in(operands)]
    typed += [item for item in operands if isinstance(item, Tensor)]
    if typed:
        return next((item.dtype for item in typed if item.dtype), None)
    limits = op.limited_attrs.get(attr)
    allowed: list[DType] = (decode(limits.allowed_values) if limits else []) or list(DType)
    arrays = [item for item in operands if isinstance(item, np.ndarray | np.generic)]
    try:
        own = [DType.from_numpy(as_array(item, None).dtype) for item in arrays or operands]
    except (TypeError, ValueError):
        return None
    widest = max(own, key=lambda dtype: (dtype.is_floating, dtype is DType.INT64))
    fallbacks = (DType.INT32, DType.INT64, DType.FLOAT32)
    return next((dtype for dtype in (widest, *fallbacks) if dtype in allowed), None)

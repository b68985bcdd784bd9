"""Constant values, decoded only on demand."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, write_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

Array: TypeAlias = "np.ndarray[Any, Any]"
RowLoader: TypeAlias = Callable[[int], Iterator[Array]]

MAX_EXPANDED_BYTES = 2**30
"""How far a constant may grow when its last stored element is repeated to fill its shape."""

_ELEMENT_FIELDS = {
    DType.FLOAT32: "float_val",
    DType.FLOAT64: "double_val",
    DType.FLOAT16: "half_val",
    DType.BFLOAT16: "half_val",
    DType.COMPLEX64: "scomplex_val",
    DType.COMPLEX128: "dcomplex_val",
    DType.INT64: "int64_val",
    DType.UINT32: "uint32_val",
    DType.UINT64: "uint64_val",
    DType.BOOL: "bool_val",
    DType.STRING: "string_val",
}


class Tensor:
    """An immutable constant. Its elements may be in the model, or outside it until written."""

    __slots__ = ("_load", "_load_rows", "_proto")

    def __init__(self, value: Any, dtype: DType | None = None) -> None:
        """Holds an array, or anything that NumPy turns into one."""
        self._load: Callable[[], Array] | None = None
        self._load_rows: RowLoader | None = None
        self._proto = schema.TensorProto()
        _encode(as_array(value, dtype), self._proto)

    @classmethod
    def lazy(cls, dtype: DType, shape: Sequence[int], load: Callable[[], Array]) -> Tensor:
        """A tensor whose elements `load` fetches each time that they are needed."""
        tensor = wrap_tensor(schema.TensorProto(dtype=dtype))
        write_shape(Shape(shape), tensor._proto.tensor_shape)
        tensor._load = load
        return tensor

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{Shape(self.shape)}>"

    @property
    def dtype(self) -> DType:
        """The element type."""
        return DType(self._proto.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return tuple(dim.size for dim in self._proto.tensor_shape.dim)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the elements take when the model runs."""
        dtype = self.dtype.numpy
        if dtype is None or (self.dtype is DType.STRING and self._load is None):
            return max(self._proto.ByteSize(), self.size)
        return self.size * dtype.itemsize

    def numpy(self) -> Array:
        """The elements, read-only; strings are `bytes`. Refuses a malformed tensor."""
        if self._load is not None:
            return self._load()
        try:
            array = _decode(self._proto, self.dtype, self.size).reshape(self.shape)
        except (ValueError, OverflowError, IndexError) as error:
            raise EditError(f"the constant {self!r} cannot be decoded: {error}") from None
        array.flags.writeable = False
        return array


def wrap_tensor(proto: Proto) -> Tensor:
    """A view of a TensorProto that nothing will change."""
    tensor = object.__new__(Tensor)
    tensor._proto, tensor._load, tensor._load_rows = proto, None, None
    return tensor


def is_lazy(tensor: Tensor) -> bool:
    return tensor._load is not None


def with_row_loader(tensor: Tensor, load_rows: RowLoader) -> Tensor:
    """Gives a new lazy tensor a way to serve `row_blocks` without being read whole."""
    tensor._load_rows = load_rows
    return tensor


def row_blocks(tensor: Tensor, rows: int) -> Iterator[Array]:
    """The elements of a tensor that is no scalar, that many rows of its first axis at a time."""
    if tensor._load_rows is not None:
        return tensor._load_rows(rows)
    array = tensor.numpy()
    return (array[start : start + rows] for start in range(0, len(array), rows))


def stored_bytes(tensor: Tensor) -> int:
    """The bytes that a tensor takes in a graph: few, if one element is repeated to fill it."""
    if is_lazy(tensor):
        return tensor.nbytes
    return min(tensor.nbytes, tensor._proto.ByteSize())


def write_tensor(tensor: Tensor, proto: Proto) -> None:
    """Stores a tensor with its elements, fetching them if it is lazy."""
    if is_lazy(tensor):
        _encode(as_array(tensor.numpy(), tensor.dtype), proto)
    else:
        proto.CopyFrom(tensor._proto)


def as_array(value: Any, dtype: DType | None) -> Array:
    if dtype is not None and dtype.numpy is None:
        raise EditError(f"a {dtype} constant cannot be made from an array")
    if dtype is not None and (dtype.is_integer or dtype is DType.BOOL):
        return _converted_exactly(value, dtype)
    array = np.asarray(value, dtype=None if dtype is None else dtype.numpy)
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        # Python's own numbers and strings get the types that TensorFlow gives them.
        if array.dtype.kind in "SU":
            return np.asarray(value, dtype=object)
        if array.dtype == np.float64:
            return array.astype(np.float32)
        if array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
            return array.astype(np.int32)
    return array


def _converted_exactly(value: Any, dtype: DType) -> Array:
    """Refuses a conversion in which NumPy would silently round or wrap around."""
    if isinstance(value, np.ndarray) and value.dtype == dtype.numpy:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            array = value.astype(dtype.numpy)
        if np.array_equal(array, value) and np.array_equal(array.astype(value.dtype), value):
            return array
    given = np.asarray(value, dtype=object)  # Python's own numbers compare exactly.
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        array = given.astype(dtype.numpy)
        if np.array_equal(array.astype(object), given):
            return array
    raise EditError(f"{dtype} cannot hold {reprlib.repr(value)}")


def _encode(array: Array, proto: Proto) -> None:
    proto.Clear()
    proto.dtype = dtype = DType.from_numpy(array.dtype)
    write_shape(Shape(array.shape), proto.tensor_shape)
    if dtype is DType.STRING:
        proto.string_val.extend(s.encode() if isinstance(s, str) else s for s in array.flat)
    elif array.ndim == 0 and dtype in (DType.INT32, DType.INT64, DType.BOOL, DType.FLOAT32):
        # Other tools expect a scalar in the typed field, where TensorFlow writes it.
        getattr(proto, _ELEMENT_FIELDS.get(dtype, "int_val")).append(array.item())
    else:
        proto.tensor_content = array.astype(dtype.numpy, copy=False).tobytes()


def _decode(proto: Proto, dtype: DType, size: int) -> Array:
    numpy_type = dtype.numpy
    if numpy_type is None:
        raise ValueError("NumPy has no such type")
    if any(dim.size < 0 for dim in proto.tensor_shape.dim):
        raise ValueError("a dimension is negative")
    if content := proto.tensor_content:
        if dtype is DType.STRING:
            return _unpack_strings(content, size)
        return np.frombuffer(content, numpy_type)
    stored = _stored_elements(proto, dtype, numpy_type)[:size]
    if len(stored) == size:
        return stored
    repeated = len(stored[-1]) if dtype is DType.STRING and len(stored) else 0
    if size * (numpy_type.itemsize + repeated) > MAX_EXPANDED_BYTES:
        raise ValueError(f"it would expand past {MAX_EXPANDED_BYTES >> 30} GiB")
    array = np.zeros(size, numpy_type)
    array[: len(stored)] = stored
    if len(stored):
        array[len(stored) :] = stored[-1]
    elif dtype is DType.STRING:
        array[:] = b""
    return array


def _stored_elements(proto: Proto, dtype: DType, numpy_type: np.dtype[Any]) -> Array:
    field = _ELEMENT_FIELDS.get(dtype, "int_val")
    elements = list(getattr(proto, field))
    if field == "half_val":
        return np.array(elements, np.int32).astype(np.uint16).view(numpy_type)
    if field == "int_val":
        plain = numpy_type[0] if numpy_type.names else numpy_type
        return np.array(elements, np.int32).astype(plain).view(numpy_type)
    if numpy_type.kind == "c":
        return np.array(elements, f"f{numpy_type.itemsize // 2}").view(numpy_type)
    return np.array(elements, numpy_type)


def _unpack_strings(content: bytes, count: int) -> Array:
    """Reads `count` varint lengths, and then that many strings."""
    lengths, position = [], 0
    for _ in range(count):
        length = shift = 0
        while True:
            byte = content[position]
            position += 1
            length |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        lengths.append(length)
    if position + sum(lengths) != len(content):
        raise ValueError("its strings do not fill their buffer")
    strings = np.empty(count, object)
    for index, length in enumerate(lengths):
        strings[index] = content[position : position + length]
        position += length
    return strings

"""Element types and shapes."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.runtime.schema import Proto

REF_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT plus this.


class DType(enum.IntEnum):
    """An element type, under NumPy's name and TensorFlow's number."""

    INVALID = 0
    FLOAT32 = 1
    FLOAT64 = 2
    INT32 = 3
    UINT8 = 4
    INT16 = 5
    INT8 = 6
    STRING = 7
    COMPLEX64 = 8
    INT64 = 9
    BOOL = 10
    QINT8 = 11
    QUINT8 = 12
    QINT32 = 13
    BFLOAT16 = 14
    QINT16 = 15
    QUINT16 = 16
    UINT16 = 17
    COMPLEX128 = 18
    FLOAT16 = 19
    RESOURCE = 20
    VARIANT = 21
    UINT32 = 22
    UINT64 = 23

    @classmethod
    def _missing_(cls, value: object) -> DType | None:
        # TensorFlow keeps adding narrow types; they pass through under their numbers.
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"DTYPE_{value}", value
        return cls._value2member_map_.setdefault(value, member)  # type: ignore[return-value]

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @classmethod
    def from_numpy(cls, dtype: Any) -> DType:
        dtype = np.dtype(dtype)
        if dtype.kind in "OSU":
            return cls.STRING
        name = dtype.names[0] if dtype.names else dtype.name  # Quantized types are records.
        if name.upper() not in cls.__members__:
            raise EditError(f"NumPy's {dtype} has no TensorFlow type here")
        return cls[name.upper()]

    @property
    def numpy(self) -> np.dtype[Any] | None:
        """The NumPy type that holds such elements, if there is one."""
        if self is DType.STRING:
            return np.dtype(object)
        if self is DType.BFLOAT16:
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        if self in (DType.RESOURCE, DType.VARIANT) or not DType.FLOAT32 <= self <= DType.UINT64:
            return None
        name = str(self)
        return np.dtype([(name, name[1:])] if name.startswith("q") else name)

    @property
    def is_floating(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)

    @property
    def is_integer(self) -> bool:
        return self.name.startswith(("INT", "UINT"))


@dataclass(frozen=True, init=False)
class Shape:
    """A tensor's dimensions. An unknown one is None, and so is `dims` when the rank is unknown."""

    dims: tuple[int | None, ...] | None

    def __init__(self, dims: Iterable[int | None] | None = None) -> None:
        if dims is not None:
            dims = tuple(None if size is None or size < 0 else int(size) for size in dims)
        object.__setattr__(self, "dims", dims)

    def __str__(self) -> str:
        if self.dims is None:
            return "[...]"
        return f"[{','.join('?' if size is None else str(size) for size in self.dims)}]"

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    @property
    def size(self) -> int | None:
        """The number of elements, if every dimension is known."""
        if self.dims is None or None in self.dims:
            return None
        return math.prod(size or 0 for size in self.dims)


def read_shape(proto: Proto) -> Shape:
    return Shape(None if proto.unknown_rank else [dim.size for dim in proto.dim])


def write_shape(shape: Shape, proto: Proto) -> None:
    proto.Clear()
    proto.unknown_rank = shape.dims is None
    for size in shape.dims or ():
        proto.dim.add(size=-1 if size is None else size)

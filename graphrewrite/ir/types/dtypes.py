"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.runtime import numpy_types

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
        """The type for a NumPy dtype, or for anything that `np.dtype` takes."""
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
        return numpy_types.to_numpy(self)

    @property
    def is_floating(self) -> bool:
        """Whether it is float16, bfloat16, float32 or float64."""
        return self in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)

    @property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer type. Quantized types are not."""
        return self.name.startswith(("INT", "UINT"))


HOST_ONLY_DTYPES = (DType.STRING, DType.RESOURCE, DType.VARIANT)
"""No accelerator has a Const kernel for all values of these types."""

HALF_EPSILONS = {DType.FLOAT16: 2.0**-10, DType.BFLOAT16: 2.0**-7}
"""The distance from 1 to the next number, in the floating types of 16 bits."""

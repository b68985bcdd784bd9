"""The NumPy type for each of TensorFlow's DataType numbers, without importing TensorFlow."""

import functools
from typing import Any

import numpy as np

_BFLOAT16 = 14
_TYPES: dict[int, Any] = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: object,
    8: "complex64",
    9: "int64",
    10: "bool",
    11: [("qint8", "int8")],
    12: [("quint8", "uint8")],
    13: [("qint32", "int32")],
    15: [("qint16", "int16")],
    16: [("quint16", "uint16")],
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}


@functools.cache
def to_numpy(data_type: int) -> np.dtype[Any] | None:
    """None for a resource, a variant, and the types that are narrower than these."""
    if data_type == _BFLOAT16:
        import ml_dtypes  # It can take longer to import than a small rewrite takes.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_TYPES[data_type]) if data_type in _TYPES else None


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> int | None:
    """The DataType of an array in the machine's byte order."""
    return next((number for number in (*_TYPES, _BFLOAT16) if to_numpy(number) == dtype), None)

"""The NumPy type for each of TensorFlow's DataType numbers, without importing TensorFlow."""

from typing import Any

import ml_dtypes
import numpy as np

NUMPY_TYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("float32"),
    2: np.dtype("float64"),
    3: np.dtype("int32"),
    4: np.dtype("uint8"),
    5: np.dtype("int16"),
    6: np.dtype("int8"),
    7: np.dtype(object),
    8: np.dtype("complex64"),
    9: np.dtype("int64"),
    10: np.dtype("bool"),
    11: np.dtype([("qint8", "int8")]),
    12: np.dtype([("quint8", "uint8")]),
    13: np.dtype([("qint32", "int32")]),
    14: np.dtype(ml_dtypes.bfloat16),
    15: np.dtype([("qint16", "int16")]),
    16: np.dtype([("quint16", "uint16")]),
    17: np.dtype("uint16"),
    18: np.dtype("complex128"),
    19: np.dtype("float16"),
    22: np.dtype("uint32"),
    23: np.dtype("uint64"),
}

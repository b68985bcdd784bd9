"""How the value of a tensor is laid out in the data file of a checkpoint. Damage: ValueError."""

import io
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from graphrewrite.runtime import numpy_types, tf_import
from graphrewrite.runtime.checkpoint import crc32c
from graphrewrite.runtime.varints import read_varint, take, varint

Array = npt.NDArray[Any]

STRING, RESOURCE, VARIANT = 7, 20, 21


def encode(array: Array) -> tuple[int, memoryview, int]:
    """The DataType, bytes and checksum of an array. Contiguous numbers are not copied."""
    if array.dtype.kind in "OSU":
        strings = [item.encode() if isinstance(item, str) else item for item in array.flat]
        lengths = [len(string) for string in strings]
        tail = _checksum_of_lengths(lengths) + b"".join(strings)
        data = b"".join(map(varint, lengths)) + tail
        return STRING, memoryview(data), crc32c.masked(_fixed_width(lengths) + tail)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    view = array.ravel().view(np.uint8).data
    return _data_type(array.dtype), view, crc32c.masked(view)


def decode(data: Array, dtype: int, shape: tuple[int, ...], checksum: int) -> Array:
    """The array that `data` encodes. A numeric one shares its memory."""
    count = math.prod(shape)
    if dtype == STRING:
        return _decode_strings(data, count, checksum).reshape(shape)
    element = numpy_type(dtype)
    if len(data) != count * element.itemsize:
        raise ValueError(f"{len(data)} bytes do not fit the shape {list(shape)}")
    _verify(data.data, checksum)
    return data.view(element).reshape(shape)


def _decode_strings(data: Array, count: int, checksum: int) -> Array:
    stream = io.BytesIO(data.data)
    lengths = [read_varint(stream) for _ in range(count)]
    _verify(_fixed_width(lengths) + data[stream.tell() :].tobytes(), checksum)
    take(stream, 4)  # The checksum of the lengths, which the one above covers.
    return np.array([take(stream, length) for length in lengths], dtype=object)


def _verify(data: bytes | memoryview, checksum: int) -> None:
    if crc32c.masked(data) != checksum:
        raise ValueError("it does not match its checksum")


def _fixed_width(lengths: Sequence[int]) -> bytes:
    """String lengths are stored as varints, but enter checksums in this form."""
    return b"".join(length.to_bytes(4 if length < 2**32 else 8, "little") for length in lengths)


def _checksum_of_lengths(lengths: Sequence[int]) -> bytes:
    return struct.pack("<I", crc32c.masked(_fixed_width(lengths)))


def numpy_type(dtype: int) -> np.dtype[Any]:
    if (known := numpy_types.to_numpy(dtype)) is not None:
        return known
    try:
        return np.dtype(tf_import.tensorflow().as_dtype(dtype).as_numpy_dtype)
    except (KeyError, TypeError):
        raise ValueError(f"its data type, number {dtype}, is unknown") from None


def _data_type(element: np.dtype[Any]) -> int:
    return (
        numpy_types.from_numpy(element) or tf_import.tensorflow().as_dtype(element).as_datatype_enum
    )

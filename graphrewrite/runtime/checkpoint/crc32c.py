"""The checksum of TensorFlow's files."""

import google_crc32c
import numpy as np

_MASK_DELTA = 0xA282EAD8


def masked(data: bytes | memoryview) -> int:
    """The CRC-32C of `data`, rotated and offset as TensorFlow stores it."""
    return mask(extend(0, data))


def extend(value: int, data: bytes | memoryview) -> int:
    """The CRC-32C of some bytes whose own is `value`, followed by `data`."""
    # Older releases of google-crc32c refuse a memoryview, but take an array.
    return int(google_crc32c.extend(value, np.frombuffer(data, np.uint8)))


def mask(value: int) -> int:
    return ((value >> 15 | value << 17) + _MASK_DELTA) & 0xFFFFFFFF

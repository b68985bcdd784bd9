"""The checksum of TensorFlow's files."""

import google_crc32c
import numpy as np

_MASK_DELTA = 0xA282EAD8


def masked(data: bytes | memoryview) -> int:
    """The CRC-32C of `data`, rotated and offset as TensorFlow stores it."""
    # Older releases of google-crc32c refuse a memoryview, but take an array.
    value = google_crc32c.value(np.frombuffer(data, np.uint8))
    return ((value >> 15 | value << 17) + _MASK_DELTA) & 0xFFFFFFFF

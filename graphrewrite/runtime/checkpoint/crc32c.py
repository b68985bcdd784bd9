"""The checksum of TensorFlow's files. Neither Python nor TensorFlow exposes it; zlib's differs.

A CRC is linear over XOR, so NumPy can work on a whole row of words at once: moving a word
`n` places towards the end of the message is a fixed linear map, held in lookup tables.
"""

import functools

import numpy as np
import numpy.typing as npt

_Words = npt.NDArray[np.uint32]

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
_MASK_OFFSET = 0xA282EAD8
_ROW_WORDS = 2**14  # Large enough to hide NumPy's overhead, small enough to stay in the cache.


def masked(data: bytes | memoryview) -> int:
    """The CRC-32C of `data`, rotated and offset as TensorFlow stores it."""
    value = checksum(data)
    return ((value >> 15 | value << 17) + _MASK_OFFSET) & _ALL_ONES


def checksum(data: bytes | memoryview) -> int:
    state, start = _ALL_ONES, 0
    while remaining := (len(data) - start) // 4:
        width = min(_ROW_WORDS, 1 << remaining.bit_length() - 1)
        rows = np.frombuffer(data, "<u4", remaining // width * width, start).reshape(-1, width)
        state = _absorb(state, rows)
        start += rows.nbytes
    for byte in data[start:]:
        state = _advance_bits(state ^ byte, 8)
    return state ^ _ALL_ONES


def _absorb(state: int, rows: _Words) -> int:
    lanes = rows[0].copy()
    lanes[0] ^= np.uint32(state)
    for row in rows[1:]:
        lanes = _advance(lanes, len(row)) ^ row
    while half := len(lanes) // 2:
        lanes = _advance(lanes[:half], half) ^ lanes[half:]
    return int(_advance(lanes, 1)[0])


def _advance(states: _Words, words: int) -> _Words:
    """What each state becomes after that many zero words, a power of two."""
    low, high = _tables(words)
    return low.take(states & 0xFFFF) ^ high.take(states >> 16)


@functools.cache
def _tables(words: int) -> tuple[_Words, _Words]:
    bits = np.uint32(1) << np.arange(32, dtype=np.uint32)
    if words == 1:
        images = np.array([_advance_bits(int(bit), 32) for bit in bits], np.uint32)
    else:
        images = _advance(_advance(bits, words // 2), words // 2)
    return _span(images[:16]), _span(images[16:])


def _span(images: _Words) -> _Words:
    table = np.zeros(1, np.uint32)
    for image in images:
        table = np.concatenate([table, table ^ image])
    return table


def _advance_bits(state: int, count: int) -> int:
    for _ in range(count):
        state = state >> 1 ^ (_POLYNOMIAL if state & 1 else 0)
    return state

"""Reads and writes uncompressed TFRecord files.

A record is its length, the checksum of that length, its data, and the checksum of the data.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from graphrewrite.runtime.checkpoint import crc32c

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEADER_SIZE = _LENGTH.size + _CHECKSUM.size


def is_tfrecord(data: bytes) -> bool:
    """Whether `data` starts with the header of a record."""
    return data[:_HEADER_SIZE] == _with_checksum(data[: _LENGTH.size])


def read_records(data: bytes) -> Iterator[bytes]:
    """The records of a file. Raises ValueError at the first one that is damaged."""
    position, number = 0, 1
    while position < len(data):
        header = data[position : position + _HEADER_SIZE]
        if len(header) < _HEADER_SIZE or not is_tfrecord(header):
            raise ValueError(
                f"record {number} is damaged" if position else "it is no uncompressed TFRecord file"
            )
        start = position + _HEADER_SIZE
        end = start + _LENGTH.unpack_from(header)[0]
        position = end + _CHECKSUM.size
        if position > len(data):
            raise ValueError(f"record {number} is cut short")
        record = data[start:end]
        if data[end:position] != _checksum(record):
            raise ValueError(f"record {number} is damaged")
        yield record
        number += 1


def write_records(records: Iterable[bytes]) -> bytes:
    """The contents of a file that holds `records`."""
    return b"".join(_with_checksum(_LENGTH.pack(len(r))) + _with_checksum(r) for r in records)


def _with_checksum(data: bytes) -> bytes:
    return data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    return _CHECKSUM.pack(crc32c.masked(data))

"""The file format of a checkpoint's index: LevelDB's sorted table of byte strings.

A file is a series of blocks of records, a block that locates those blocks, and a footer that
locates that one. Damage raises ValueError.
"""

import io
import struct
from collections.abc import Iterator, Mapping, Sequence

from graphrewrite.runtime.checkpoint import crc32c
from graphrewrite.runtime.varints import read_varint, take, varint

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = b"\0", b"\1"
_RECORDS_PER_BLOCK = 1024


def parse(content: bytes) -> dict[bytes, bytes]:
    if len(content) < _FOOTER_BYTES or not content.endswith(MAGIC):
        raise ValueError("it does not end as an index does")
    footer = io.BytesIO(content[-_FOOTER_BYTES:])
    read_varint(footer), read_varint(footer)  # The place of a block that TensorFlow leaves empty.
    table: dict[bytes, bytes] = {}
    for _, place in _records(_block_at(content, footer)):
        table.update(_records(_block_at(content, io.BytesIO(place))))
    return table


def serialize(table: Mapping[bytes, bytes]) -> bytes:
    out = bytearray()
    records = sorted(table.items())
    places = []
    for start in range(0, len(records), _RECORDS_PER_BLOCK):
        block = records[start : start + _RECORDS_PER_BLOCK]
        places.append((block[-1][0], _append_block(out, block)))
    footer = _append_block(out, []) + _append_block(out, places)
    return bytes(out) + footer.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _block_at(content: bytes, place: io.BytesIO) -> bytes:
    start, size = read_varint(place), read_varint(place)
    end = start + size + 1
    if content[end : end + 4] != struct.pack("<I", crc32c.masked(content[start:end])):
        raise ValueError("a block does not match its checksum")
    block, compression = content[start : end - 1], content[end - 1 : end]
    if compression not in (_PLAIN, _SNAPPY):
        raise ValueError("a block is compressed in an unknown way")
    return _decompress(block) if compression == _SNAPPY else block


def _records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    seek_points = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (seek_points + 1)
    stream = io.BytesIO(block)
    key = b""
    while stream.tell() < end:
        shared, fresh, size = (read_varint(stream) for _ in range(3))
        key = key[:shared] + take(stream, fresh)
        yield key, take(stream, size)


def _append_block(out: bytearray, records: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Returns the block's place. Keys are spelled in full, so a reader can seek to any record."""
    block = bytearray()
    starts = []
    for key, value in records:
        starts.append(len(block))
        block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    place = varint(len(out)) + varint(len(block))
    block += _PLAIN
    out += block + struct.pack("<I", crc32c.masked(bytes(block)))
    return place


def _decompress(block: bytes) -> bytes:
    """Undoes Snappy, which early releases of TensorFlow applied to the index."""
    stream = io.BytesIO(block)
    size = read_varint(stream)

    def number(width: int) -> int:
        return int.from_bytes(take(stream, width), "little")

    out = bytearray()
    while len(out) < size:
        length, kind = divmod(number(1), 4)
        if kind == 0:
            out += take(stream, 1 + (length if length < 60 else number(length - 59)))
            continue
        if kind == 1:
            length, distance = 4 + length % 8, length // 8 << 8 | number(1)
        else:
            length, distance = 1 + length, number(2 if kind == 2 else 4)
        if not 0 < distance <= len(out):
            raise ValueError("a compressed block refers outside itself")
        for _ in range(length):
            out.append(out[-distance])
    return bytes(out)

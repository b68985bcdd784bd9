"""Where a checkpoint keeps the pieces of a partitioned variable. Damage raises ValueError."""

from typing import TypeAlias

from graphrewrite.runtime.schema import Proto

Part: TypeAlias = tuple[slice, ...]
"""A block of a tensor: a start and a stop along each axis."""

MARK = b"\0"
"""What the key of every piece starts with."""

_ESCAPES = {0: b"\0\xff", 0xFF: b"\xff\0"}
_WHOLE_AXIS = b"\x7f"  # The length -1.


def key_of(whole: bytes, piece: Proto) -> bytes:
    """Sorts as its fields do: the whole's key, the rank, and each start and length."""
    rank = len(piece.extent)
    escaped = b"".join(_ESCAPES.get(byte, bytes([byte])) for byte in whole)
    fields = [MARK, escaped, b"\0\1", bytes([1, rank])]
    for extent in piece.extent:
        length = _sortable(extent.length) if extent.HasField("length") else _WHOLE_AXIS
        fields += [_sortable(extent.start), length]
    return b"".join(fields)


def _sortable(number: int) -> bytes:
    """As many one bits as there are bytes, a zero, and the number."""
    if number < 0:
        raise ValueError("a piece has a negative extent")
    width = number.bit_length() // 7 + 1
    return ((2**width - 1) << 7 * width | number).to_bytes(width, "big")


def part_of(piece: Proto, shape: tuple[int, ...]) -> Part:
    return tuple(
        slice(extent.start, extent.start + extent.length if extent.HasField("length") else size)
        for extent, size in zip(piece.extent, shape, strict=True)
    )


def sizes(part: Part) -> list[int]:
    return [max(0, axis.stop - axis.start) for axis in part]


def overlap(one: Part, other: Part) -> Part:
    pairs = zip(one, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def within(inner: Part, outer: Part) -> Part:
    """`inner`, counted from the start of `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)

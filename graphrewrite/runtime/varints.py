"""Protobuf's variable-length integers, which checkpoints use too. Damage raises ValueError."""

import io


def varint(number: int) -> bytes:
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def read_varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 63, 7):
        [byte] = take(stream, 1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


def take(stream: io.BytesIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise ValueError("it is cut short")
    return data

"""TensorFlow's 64-bit fingerprints, in int64 arithmetic that wraps around.

TFLite has no bitwise op and no division for int64. So a bit is read by multiplying it into the
sign, and a digit from two remainders. All values are vectors.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from graphrewrite import Builder, DType, Value

MAX_BUCKETS = 2**31
"""The product of two remainders must fit an int64."""

_MAX_LENGTH = len(str(-(2**63)))


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


_CONCAT_FACTOR = _signed(0xC6A4A7935BD1E995)
_K0, _K1, _K2 = map(_signed, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))


def concat_fingerprints(b: Builder, first: Value, second: Value) -> Value:
    """FingerprintCat64, with which a cross joins its features."""
    mixed = b.Mul(_shift_mix(b, b.Mul(second, _CONCAT_FACTOR)), _CONCAT_FACTOR)
    joined = _xor(b, _xor(b, first, b.constant([_CONCAT_FACTOR], DType.INT64)), mixed)
    return _shift_mix(b, b.Mul(_shift_mix(b, b.Mul(joined, _CONCAT_FACTOR)), _CONCAT_FACTOR))


def fingerprint_of_decimal(b: Builder, x: Value, *, fits_int32: bool) -> Value:
    """FarmHash's Fingerprint64 of a number's text. It has one formula for each range of lengths."""
    characters, length = _decimal(b, x)
    weights = b.GatherV2(_word_weights(), length, 0)
    halves = _column_sums(b, b.Mul(weights, b.ExpandDims(characters, 1)), 8)
    head, tail, second, last_but_one = (_join(b, *halves[i : i + 2]) for i in range(0, 8, 2))
    factor = b.AddV2(b.Mul(length, 2), _K2)

    start = b.AddV2(head, _K2)
    formulas = {
        8: (
            b.AddV2(b.Mul(_rotate(b, tail, 37), factor), start),
            b.Mul(b.AddV2(_rotate(b, start, 25), tail), factor),
        )
    }
    if not fits_int32:
        start, end = b.Mul(head, _K1), b.Mul(tail, factor)
        rotated = b.AddV2(_rotate(b, b.AddV2(start, second), 43), _rotate(b, end, 30))
        formulas[17] = (
            b.AddV2(rotated, b.Mul(last_but_one, _K2)),
            b.AddV2(b.AddV2(start, end), _rotate(b, b.AddV2(second, _K2), 18)),
        )
    u, v = b.AddV2(length, b.Mul(head, 8)), tail
    for least, (long_u, long_v) in formulas.items():
        applies = b.GreaterEqual(length, least)
        u, v = b.SelectV2(applies, long_u, u), b.SelectV2(applies, long_v, v)
    for word in (v, v):
        u = _shift_mix(b, b.Mul(_xor(b, u, word), factor))

    short = _xor(b, b.Mul(head, _K2), b.Mul(b.AddV2(length, b.Mul(tail, 4)), _K0))
    short = b.Mul(_shift_mix(b, short), _K2)
    result: Value = b.SelectV2(b.GreaterEqual(length, 4), b.Mul(u, factor), short)
    return result


def unsigned_remainder(b: Builder, x: Value, divisor: int) -> Value:
    low, high = _halves(b, _bits(b, x, range(64)))
    reduced = b.AddV2(b.Mul(b.FloorMod(high, divisor), 2**32 % divisor), low)
    result: Value = b.FloorMod(reduced, divisor)
    return result


def _decimal(b: Builder, x: Value) -> tuple[Value, Value]:
    """The characters of each number, the last one first, and how many of them count."""
    column = b.ExpandDims(x, 1)
    is_negative = b.Cast(b.Less(column, 0), DstT=DType.INT64)
    magnitude = b.Mul(column, b.Sub(1, b.Mul(is_negative, 2)))
    powers = 10 ** np.arange(19, dtype=np.int64)
    # The least int64 has no positive magnitude until 1 is taken off.
    lowered = b.FloorMod(b.Sub(magnitude, is_negative), powers)
    remainders = b.FloorMod(b.AddV2(lowered, is_negative), powers)
    is_longer = b.Cast(b.NotEqual(remainders, magnitude), DstT=DType.INT64)
    is_zero = b.Cast(b.Equal(column, 0), DstT=DType.INT64)
    digit_count = b.AddV2(b.Sum(is_longer, 1, keep_dims=True), is_zero)

    steps = b.Sub(
        b.ConcatV2([b.Slice(remainders, [0, 1], [-1, -1]), magnitude, magnitude], 1),
        b.ConcatV2([remainders, magnitude], 1),
    )
    places = np.arange(_MAX_LENGTH, dtype=np.int64)
    digits = b.Round(b.Mul(b.Cast(steps, DstT=DType.FLOAT32), 0.1**places))
    signs = b.Mul(b.Cast(b.Equal(digit_count, places), DstT=DType.INT64), ord("-") - ord("0"))
    characters = b.AddV2(b.AddV2(b.Cast(digits, DstT=DType.INT64), ord("0")), signs)
    return characters, b.Reshape(b.AddV2(digit_count, is_negative), [-1])


def _word_weights() -> NDArray[np.int64]:
    """By length, the weight of each character in the halves of the four words that are hashed."""
    weights = np.zeros((_MAX_LENGTH + 1, 8, _MAX_LENGTH), np.int64)
    for length in range(1, _MAX_LENGTH + 1):
        words: list[Iterable[int]] = [(0, length // 2), (length - 1,)]
        if length >= 4:
            size = 8 if length >= 8 else 4
            starts = (0, length - size, 8, length - 16)[: 4 if length > 16 else 2]
            words = [range(start, start + size) for start in starts]
        for word, positions in enumerate(words):
            for byte, position in enumerate(positions):
                weights[length, 2 * word + byte // 4, length - 1 - position] += 256 ** (byte % 4)
    return weights


def _bits(b: Builder, x: Value, positions: Iterable[int]) -> Value:
    """A row of flags for each number. A position past 63 gives false."""
    factors = [_signed(2 ** (63 - position)) if position < 64 else 0 for position in positions]
    flags: Value = b.Less(b.Mul(b.ExpandDims(x, 1), np.array(factors, np.int64)), 0)
    return flags


def _halves(b: Builder, bits: Value) -> tuple[Value, Value]:
    """A sum of all 64 would overflow, and a runtime may saturate a reduction."""
    rows = b.Reshape(b.Cast(bits, DstT=DType.INT64), [-1, 2, 32])
    low, high = _column_sums(b, b.Mul(rows, 2 ** np.arange(32, dtype=np.int64)), 2)
    return low, high


def _column_sums(b: Builder, terms: Value, count: int) -> list[Value]:
    """TFLite cannot Unpack int64."""
    sums = b.Sum(terms, 2)
    return [b.GatherV2(sums, column, 1) for column in range(count)]


def _join(b: Builder, low: Value, high: Value) -> Value:
    number: Value = b.AddV2(low, b.Mul(high, 2**32))
    return number


def _xor(b: Builder, x: Value, y: Value, shift: int = 0) -> Value:
    """x ^ (y >> shift)"""
    differ = b.NotEqual(_bits(b, x, range(64)), _bits(b, y, range(shift, shift + 64)))
    return _join(b, *_halves(b, differ))


def _shift_mix(b: Builder, x: Value) -> Value:
    return _xor(b, x, x, 47)


def _rotate(b: Builder, x: Value, right: int) -> Value:
    return _join(b, *_halves(b, _bits(b, x, [(bit + right) % 64 for bit in range(64)])))

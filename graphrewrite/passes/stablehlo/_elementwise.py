"""Arithmetic, comparisons and conversions."""

from __future__ import annotations

import numpy as np

from graphrewrite import Declined, DType
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._translator import Translation, Translator
from graphrewrite.passes.stablehlo._views import View, dtype_of, is_unsigned, limits_of, numpy_of
from graphrewrite.runtime.stablehlo.program import Operation

_DIRECTIONS = {
    "EQ": "Equal",
    "NE": "NotEqual",
    "LT": "Less",
    "LE": "LessEqual",
    "GT": "Greater",
    "GE": "GreaterEqual",
}
_COMPLEX_PARTS = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


def plain(name: str, for_bools: str | None = None) -> Translation:
    """For an op that means the same in TensorFlow."""

    def translate(t: Translator, op: Operation, *operands: View) -> View:
        return t.map(
            for_bools if for_bools and operands[0].dtype is DType.BOOL else name, *operands
        )

    return translate


def identity(t: Translator, op: Operation, *operands: View) -> tuple[View, ...]:
    return operands


def negate(t: Translator, op: Operation, x: View) -> View:
    return t.map("Sub", 0, x) if is_unsigned(x.dtype) else t.map("Neg", x)


def absolute(t: Translator, op: Operation, x: View) -> View:
    if x.dtype in _COMPLEX_PARTS:
        return t.map("ComplexAbs", x, Tout=_COMPLEX_PARTS[x.dtype])
    return t.map("Abs", x)


def sign(t: Translator, op: Operation, x: View) -> View:
    """A zero keeps its sign, and NaN stays."""
    signs = t.map("Sign", x)
    return t.where(t.map("Greater", t.map("Abs", x), 0), signs, x) if x.dtype.is_floating else signs


def divide(t: Translator, op: Operation, x: View, y: View) -> View:
    if not x.dtype.is_integer:
        return t.map("RealDiv", x, y)
    return t.where(t.map("Equal", y, 0), _all_ones(x.dtype), _quotient(t, x, y))


def remainder(t: Translator, op: Operation, x: View, y: View) -> View:
    """It has the sign of `x`, and is `x` where `y` is the integer 0."""
    if x.dtype.is_integer:
        return t.map("Sub", x, t.map("Mul", _quotient(t, x, y), y))
    rest = t.map("FloorMod", t.map("Abs", x), t.map("Abs", y))
    return t.map("Mul", rest, sign(t, op, x))


def _quotient(t: Translator, x: View, y: View) -> View:
    """Rounded towards zero. The kernel fails on a divisor of 0, and may overflow on one of -1."""
    if isinstance(y.scalar, int) and y.scalar > 0:
        return t.map("Div", x, y)
    divisor = t.where(t.map("Equal", y, 0), 1, y)
    if is_unsigned(x.dtype):
        return t.map("Div", x, divisor)
    negates = t.map("Equal", y, -1)
    return t.where(negates, t.map("Neg", x), t.map("Div", x, t.where(negates, 1, divisor)))


def power(t: Translator, op: Operation, x: View, y: View) -> View:
    if not x.dtype.is_integer or x.dtype is DType.UINT64:
        return t.map("Pow", x, y)
    if is_unsigned(x.dtype):
        return t.cast(t.map("Pow", t.cast(x, DType.INT64), t.cast(y, DType.INT64)), x.dtype)
    # The kernel fails on a negative exponent, which gives 0 unless the base is 1 or -1.
    is_negative = t.map("Less", y, 0)
    result = t.map("Pow", x, t.where(is_negative, t.map("BitwiseAnd", y, 1), y))
    vanishes = t.map("LogicalAnd", is_negative, t.map("NotEqual", t.map("Abs", x), 1))
    return t.where(vanishes, 0, result)


def cube_root(t: Translator, op: Operation, x: View) -> View:
    wide = t.cast(x, DType.FLOAT64)  # A third is too inexact in float32.
    root = t.map("Pow", t.map("Abs", wide), 1 / 3)
    return t.cast(t.map("Mul", root, sign(t, op, wide)), x.dtype)


def round_away_from_zero(t: Translator, op: Operation, x: View) -> View:
    whole = t.map("Floor", size := t.map("Abs", x))
    goes_up = t.map("GreaterEqual", t.map("Sub", size, whole), 0.5)
    return t.map("Mul", t.where(goes_up, t.map("AddV2", whole, 1), whole), sign(t, op, x))


def clamp(t: Translator, op: Operation, low: View, x: View, high: View) -> View:
    return t.map("Minimum", t.map("Maximum", x, low), high)


def compare(t: Translator, op: Operation, x: View, y: View) -> View:
    if op.attrs.get("compare_type") == "TOTALORDER":
        x, y = total_order(t, x), total_order(t, y)
    return t.map(_DIRECTIONS[op.attrs["comparison_direction"]], x, y)


def total_order(t: Translator, x: View) -> View:
    """Integers in the order of some floats, with -0 before 0, and NaNs at the ends by sign."""
    if not x.dtype.is_floating:
        return x
    bits = t.map("Bitcast", x, type=DType[f"INT{_width(x.dtype)}"])
    return t.where(
        t.map("Less", bits, 0), t.map("BitwiseXor", bits, limits_of(bits.dtype)[1]), bits
    )


# Bits. TensorFlow clamps the distance of a shift, and XLA shifts everything out.


def shift_left(t: Translator, op: Operation, x: View, distance: View) -> View:
    return _unless_too_far(t, distance, t.map("LeftShift", x, distance), 0)


def shift_right_logical(t: Translator, op: Operation, x: View, distance: View) -> View:
    unsigned = DType[f"UINT{_width(x.dtype)}"]
    shifted = t.map("RightShift", t.cast(x, unsigned), t.cast(distance, unsigned))
    return _unless_too_far(t, distance, t.cast(shifted, x.dtype), 0)


def shift_right_arithmetic(t: Translator, op: Operation, x: View, distance: View) -> View:
    signed = DType[f"INT{_width(x.dtype)}"]
    distance = _unless_too_far(t, distance, distance, _width(x.dtype) - 1)
    return t.cast(t.map("RightShift", t.cast(x, signed), t.cast(distance, signed)), x.dtype)


def _unless_too_far(t: Translator, distance: View, result: View, otherwise: int) -> View:
    width = _width(distance.dtype)
    if isinstance(distance.scalar, int) and 0 <= distance.scalar < width:
        return result
    return t.where(t.map("Less", t.cast(distance, DType[f"UINT{width}"]), width), result, otherwise)


def count_ones(t: Translator, op: Operation, x: View) -> View:
    return t.cast(t.map("PopulationCount", x), x.dtype)


def count_leading_zeros(t: Translator, op: Operation, x: View) -> View:
    bits = t.cast(x, DType[f"UINT{_width(x.dtype)}"])
    for step in range(_width(x.dtype).bit_length() - 1):
        bits = t.map("BitwiseOr", bits, t.map("RightShift", bits, 2**step))
    return t.cast(t.map("PopulationCount", t.map("Invert", bits)), x.dtype)


# Conversions


def convert(t: Translator, op: Operation, x: View) -> View:
    to = dtype_of(op.types[0])
    if to is DType.BOOL and x.dtype is not DType.BOOL:
        return t.map("NotEqual", x, 0)
    if x.dtype in _COMPLEX_PARTS and to not in _COMPLEX_PARTS:
        x = real(t, op, x)
    return _saturated(t, x, to) if x.dtype.is_floating and to.is_integer else t.cast(x, to)


def _saturated(t: Translator, x: View, to: DType) -> View:
    """A number that is out of range becomes the nearest in range, and NaN becomes 0."""
    x = widened(t, x)
    (low, high), number = limits_of(to), numpy_of(x.dtype).type
    beyond = number(high + 1)  # A power of two, which a float holds exactly.
    inside = t.map("Maximum", t.map("Minimum", x, np.nextafter(beyond, number(0))), low)
    whole = t.cast(t.where(t.map("Equal", x, x), inside, 0), to)
    return t.where(t.map("GreaterEqual", x, beyond), high, whole)


def widened(t: Translator, x: View) -> View:
    """Half precision as float32."""
    return t.cast(x, DType.FLOAT32) if x.dtype in (DType.FLOAT16, DType.BFLOAT16) else x


def bitcast(t: Translator, op: Operation, x: View) -> View:
    to = dtype_of(op.types[0])
    if to is x.dtype:
        return x
    if DType.BOOL in (x.dtype, to):
        raise Declined("a bool has one bit in XLA, and eight in TensorFlow")
    old, new = _width(x.dtype), _width(to)
    if old == new:
        return t.map("Bitcast", x, type=to)
    dims = (*x.dims, old // new) if old > new else x.dims[:-1]
    return View.of(t.emit("Bitcast", t.dense(x), type=to), dims)


def reduce_precision(t: Translator, op: Operation, x: View) -> View:
    """Rounds the mantissa to even, and sends what the exponent cannot hold to 0 or infinity."""
    import ml_dtypes

    info, kept = ml_dtypes.finfo(numpy_of(x.dtype)), op.attrs["mantissa_bits"]
    result = x
    if (dropped := info.nmant - kept) > 0:
        bits = t.map("Bitcast", x, type=DType[f"INT{info.bits}"])
        is_odd = t.map("BitwiseAnd", t.map("RightShift", bits, dropped), 1)
        bits = t.map("AddV2", bits, t.map("AddV2", is_odd, 2 ** (dropped - 1) - 1))
        result = t.map("Bitcast", t.map("BitwiseAnd", bits, -(2**dropped)), type=x.dtype)
    if op.attrs["exponent_bits"] < info.nexp:
        bias, size = 2 ** (op.attrs["exponent_bits"] - 1) - 1, t.map("Abs", result)
        overflows = t.map("GreaterEqual", size, 2.0 ** (bias + 1))
        result = t.where(overflows, t.map("Mul", result, np.inf), result)
        result = t.where(t.map("Less", size, 2.0 ** (1 - bias)), 0, result)
    return t.where(t.map("Equal", x, x), result, x)


def real(t: Translator, op: Operation, x: View) -> View:
    return t.map("Real", x, Tout=_COMPLEX_PARTS[x.dtype]) if x.dtype in _COMPLEX_PARTS else x


def imaginary(t: Translator, op: Operation, x: View) -> View:
    if x.dtype in _COMPLEX_PARTS:
        return t.map("Imag", x, Tout=_COMPLEX_PARTS[x.dtype])
    return View.of_array(0, x.dtype).broadcast(x.dims, ())


def complex_number(t: Translator, op: Operation, x: View, y: View) -> View:
    return t.map("Complex", x, y, Tout=dtype_of(op.types[0]))


def index_type(t: Translator, x: View) -> View:
    """Indices as int32 or int64."""
    if x.dtype is DType.UINT64:
        x = t.map("Minimum", x, limits_of(DType.INT64)[1])
    return x if x.dtype in sizes.DTYPES else t.cast(x, DType.INT64)


def _width(dtype: DType) -> int:
    return numpy_of(dtype).itemsize * 8


def _all_ones(dtype: DType) -> int:
    return limits_of(dtype)[1] if is_unsigned(dtype) else -1

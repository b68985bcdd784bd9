import json

import numpy as np
import pytest

from graphrewrite.execution.tolerance import Tolerance, compare, emptiness
from graphrewrite.verification.results import Comparison, Outcome, Verification

VALUES = np.random.default_rng(0).standard_normal(100).astype(np.float32)


def mismatch(a, b, **tolerance):
    return compare([np.asarray(a)], [np.asarray(b)], Tolerance(**tolerance)).mismatch


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1, 1e20])
def test_the_tolerance_follows_the_scale(scale):
    a = VALUES * np.float32(scale)
    assert mismatch(a, a + np.float32(1e-6 * scale)) is None
    assert mismatch(a, a + np.float32(1e-3 * scale))


@pytest.mark.parametrize(
    ("dtype", "agrees"),
    [("float16", True), ("float32", False), ("float64", False), ("complex64", False)],
)
def test_the_tolerance_follows_the_dtype(dtype, agrees):
    a = VALUES.astype(dtype)
    assert (mismatch(a, (a * 1.002).astype(dtype)) is None) == agrees


def test_float64_is_not_allowed_the_rounding_of_float32():
    a = VALUES.astype(np.float64)
    assert mismatch(a, a * (1 + 1e-7))


def test_a_mask_does_not_hide_the_other_elements():
    a = np.array([-1e9] * 50 + [0.25], np.float32)
    b = np.array([-1e9] * 50 + [0.26], np.float32)
    assert mismatch(a, b) == "1 of 51 elements differ; at [50] A gives 0.25, B gives 0.26"


def test_a_scalar_near_zero_borrows_the_scale_of_other_calls_within_limits():
    def series(last):
        return [np.array(value, np.float32) for value in (1, 2, last)]

    assert compare(series(1e-4), series(1e-4 + 2e-7), Tolerance()).mismatch is None
    assert compare(series(1e-9), series(2e-9), Tolerance()).call == 2


def test_explicit_tolerances_replace_the_defaults():
    assert mismatch(VALUES, VALUES + np.float32(0.01), atol=0.02) is None
    assert mismatch(VALUES, VALUES * np.float32(1.01), rtol=0.02) is None
    assert mismatch(VALUES, np.nextafter(VALUES, np.float32(9)), rtol=0)


def test_what_is_not_a_float_must_be_identical():
    assert mismatch([2**62], [2**62 + 1], rtol=1)
    assert mismatch([True], [False], atol=5)
    assert mismatch(np.array(b"a\0", object), np.array(b"a", object))
    assert mismatch(np.zeros(2), np.zeros((2, 1))) == "A gives float64[2], B gives float64[2, 1]"
    assert mismatch(np.zeros(2, np.int32), np.zeros(2, np.int64))


def test_nan_and_infinity_must_be_in_the_same_places():
    odd = [np.nan, np.inf, 1.0]
    assert mismatch(odd, odd) is None
    assert mismatch(odd, [1.0, np.inf, 1.0], atol=1e9)
    assert mismatch(odd, [np.nan, -np.inf, 1.0], rtol=1e9)
    assert mismatch(odd, [np.nan, np.inf, np.nan], atol=1e9)


def test_the_largest_errors_are_reported():
    agreement = compare([np.array([100.0, 1, 0])], [np.array([102.0, 1.5, 0.25])], Tolerance())
    assert (agreement.max_absolute_error, agreement.max_relative_error) == (2, 0.5)


def test_emptiness():
    assert emptiness([np.zeros((0, 3))]) == "empty"
    assert emptiness([np.zeros(0), np.full(2, np.nan)]) == "all NaN"
    assert emptiness([np.array([np.inf, np.nan])]) == "never finite"
    assert emptiness([np.full(2, np.nan), np.array([np.nan, 0])]) is None


def test_a_result_that_compared_nothing_is_not_equal():
    assert Verification().outcome is Outcome.UNVERIFIED
    assert not Verification()


def test_a_result_is_strict_json_and_plain_text():
    row = Comparison(
        name="y\x1b[2J", loader="x", outcome=Outcome.DIFFERENT, calls=2, max_absolute_error=np.inf
    )
    result = Verification(differences=("one\ntwo",), comparisons=(row,))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["outcome"] == "different"
    assert data["comparisons"][0]["max_absolute_error"] == "inf"
    assert "y\\x1b[2J" in str(result)
    assert "one\\ntwo" in str(result)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-3}])
@pytest.mark.parametrize(("small", "wrong"), [(0.95, 0.9), (0, 0.01), (0.002, 0.0021)])
def test_a_small_column_is_judged_on_its_own_scale(small, wrong, tolerance, transposed):
    a, b = (np.float32([[3e5, 2e5, x], [4e5, 1e5, x / 2]]) for x in (small, wrong))
    assert mismatch(*((a.T, b.T) if transposed else (a, b)), **tolerance)


def test_a_column_that_is_small_by_cancellation_has_the_noise_of_the_others():
    a, b, nudged = (np.float32([[3e5, 2e5, x]]) for x in (0.5, 0.53, 0.49))
    assert compare([a], [b], Tolerance()).mismatch
    assert not compare([a], [b], Tolerance(), [nudged]).mismatch


def test_the_tail_of_a_sigmoid_may_differ_by_the_last_place_of_one():
    assert mismatch(np.float32([[0.9, 0.8, 2e-9]]), np.float32([[0.9, 0.8, 6e-8]])) is None


@pytest.mark.parametrize("offsets", [5e5, np.float32([5e5, 0, -3e5, 2e6])])
def test_the_tolerance_follows_how_much_an_output_varies(offsets):
    varying = 5 * VALUES.reshape(-1, 4)
    a = varying + np.float32(offsets)
    flat = np.where(np.float32(offsets) == 5e5, np.float32(offsets), a)
    assert mismatch(a, flat)
    assert mismatch(a, np.nextafter(np.nextafter(a, np.inf), np.inf)) is None
    assert mismatch(a, flat, rtol=1e-4) is None


def test_a_constant_output_is_judged_by_its_size():
    a = np.full((20, 3), 7, np.float32)
    assert mismatch(a, a * np.float32(1 + 5e-5)) is None

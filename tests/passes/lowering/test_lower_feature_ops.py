import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import placeholder
from tests.support.lowering import assert_lowered, reasons_to_stay

check = functools.partial(assert_lowered, "lower_feature_ops")
POINTS = np.array([-np.inf, -3, 0, 0.1, 0.5, 1, 7, np.inf, np.nan])


def integers(dtype):
    """Of every length, at both ends of it."""
    limits = np.iinfo(dtype)
    sizes = [n for k in range(19) for n in (10**k - 1, 10**k, 10**k * 77 // 9) if n <= limits.max]
    return np.array([*sizes, *(-n for n in sizes), limits.min, limits.max], dtype)


@pytest.mark.parametrize("x", [POINTS, np.float32(POINTS), np.int64([0, 1, 2**24 + 3, 2**24 + 1])])
def test_bucketize(x):
    def build(x):
        boundaries = [0, 0.1, 1, 1, 2**24 + 4]
        return [tf.raw_ops.Bucketize(input=x, boundaries=each) for each in (boundaries, [])]

    check(build, [None], [[x], [x[:0]], [np.array(x[1])]], ["Bucketize"])


def test_a_search_among_constants():
    def build(x):
        searches = (tf.raw_ops.LowerBound, tf.raw_ops.UpperBound)
        return [search(sorted_inputs=[[0, 1, 1, 5.0]], values=x) for search in searches]

    check(build, [[1, None]], [[np.float32([POINTS])]], ["UpperBound", "LowerBound"])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_one_hot(dtype):
    def build(x, depth):
        return [
            tf.one_hot(x, 300),
            tf.one_hot(x, depth, np.inf, 2.0, axis=0),
            tf.one_hot(x, 3, True, False, axis=1),
        ]

    x = np.array([[-1, 0, 2], [3, 1, 44]]).astype(dtype)
    check(build, [None, []], [[each, np.int32(3)] for each in (x, x[0], x[:0])], ["OneHot"])


@pytest.mark.parametrize("width", [1, 3])
def test_bincount_by_rows(width):
    def build(x):
        bins = {"minlength": 4, "maxlength": 4, "axis": -1, "dtype": tf.float32}
        return [tf.math.bincount(x, binary_output=binary, **bins) for binary in (False, True)]

    x = np.int32([[1, 1, 3], [9, 0, 2]])[:, :width]
    check(build, [[None, width]], [[x], [x[:1]]], ["DenseBincount"])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_hash_of_integers(dtype):
    def build(x):
        return tf.strings.to_hash_bucket_fast(tf.as_string(x), 2**31 - 1)

    x = integers(dtype).reshape(-1, 2)
    check(build, [[None, 2]], [[x], [x[:0]]], ["AsString", "StringToHashBucketFast"])


def test_the_cross_of_integers():
    def build(x, y):
        return tf.sparse.to_dense(tf.sparse.cross_hashed([x, y, x], 1000003))

    x = integers(np.int64)[:108]
    check(
        build, [[None, 2], [None, 3]], [[x[:72].reshape(-1, 2), x.reshape(-1, 3)]], ["SparseCross"]
    )


def test_text_stays():
    def build():
        tf.strings.to_hash_bucket_fast(placeholder("text", tf.string), 5)
        tf.strings.to_hash_bucket_fast(tf.as_string(placeholder("x", tf.int32), width=4), 5)
        tf.sparse.to_dense(tf.sparse.cross_hashed([placeholder("y", tf.string, [None, 1])] * 2, 5))

    assert sorted(reasons_to_stay("lower_feature_ops", build)) == [
        "it crosses strings",
        "its numbers are padded",
        "no converter has an op that hashes strings",
    ]

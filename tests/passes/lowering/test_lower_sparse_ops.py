import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import placeholder
from tests.support.lowering import assert_lowered, reasons_to_stay

SPARSE = ["SparseReshape", "SparseFillEmptyRows"]
SPARSE += [f"SparseSegment{kind}" for kind in ("Sum", "Mean", "SqrtN")]


@pytest.mark.parametrize("shape", [(4, 3), (2, 2, 3)])
def test_embeddings_of_rows_with_and_without_ids(shape):
    table = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)

    def build(x):
        ids = tf.sparse.from_dense(x)
        return [
            tf.nn.safe_embedding_lookup_sparse(table, ids, combiner=combiner)
            for combiner in ("sum", "mean", "sqrtn")
        ]

    x = np.int64([[0, 0, 0], [4, 0, 4], [1, 2, -3], [0, 0, 0]]).reshape(shape)
    calls = [[x], [x * 0], [x[:1] * 0 + 1], [x[:0]]]
    assert_lowered(
        "fold_constants,lower_sparse_ops", build, [[None, *shape[1:]]], calls, SPARSE, rtol=1e-6
    )


def test_rows_that_are_out_of_order_are_sorted():
    def build(indices, values):
        return tf.raw_ops.SparseFillEmptyRows(
            indices=indices, values=values, dense_shape=[5, 9], default_value=7
        )[:3]

    calls = [[np.int64([[3, 8], [0, 1], [3, 2]]), np.int32([1, 2, 3])]]
    assert_lowered("lower_sparse_ops", build, [[None, 2], [None]], calls, SPARSE)


def test_another_reshape_stays():
    def build():
        indices = placeholder("indices", tf.int64, [None, 2])
        tf.raw_ops.SparseReshape(input_indices=indices, input_shape=[2, 6], new_shape=[4, 3])

    reasons = reasons_to_stay("lower_sparse_ops", build)
    assert reasons == ["it does more than merge all axes but the last"]

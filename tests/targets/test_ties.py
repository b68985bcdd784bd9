import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import graph, placeholder, worker  # noqa: F401

pytest.importorskip("tf2onnx")
pytest.importorskip("onnxruntime")

# Candidates 0 and 1 always tie, and so do 2 and 3.
SCORES = np.float32([[3, 3, 2, 2, 1]])


def retriever(ids, k):
    scores = (1 + tf.sigmoid(placeholder(shape=[None, 1]))) * SCORES
    return tf.gather(ids, tf.math.top_k(scores, k).indices)


@pytest.mark.parametrize(
    ("ids", "k", "outcome"),
    [
        ([11, 10, 13, 12, 14], 4, "equal"),
        ([10, 11, 13, 12, 14], 3, "equal"),
        ([10, 12, 11, 13, 14], 4, "different"),
        ([10, 10, 12, 13, 14], 3, "different"),
        ([11, 10, 12, 13, 14], 1, "unverified"),
    ],
)
def test_only_results_with_equal_scores_may_swap(ids, k, outcome, tmp_path):
    assert gr.convert(graph(retriever, ids, k), tmp_path / "model.onnx")
    result = gr.verify(graph(retriever, [10, 11, 12, 13, 14], k), tmp_path / "model.onnx")
    assert result.outcome.value == outcome, str(result)

"""Detectors that find nothing in noise."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder

KERNEL = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)


def candidates(x, column):
    """Boxes, and scores that stay below any threshold. One column of the weights may be wrong."""
    features = tf.tanh(x @ (KERNEL + np.float32(0.1) * (np.arange(5) == column)))
    return features[:, :4], tf.sigmoid(features[:, 4] - 5)


def suppressed(x, column=None, threshold=0.5):
    boxes, scores = candidates(x, column)
    return tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 10, 0.5, threshold))


def masked(x, column=None, threshold=0.5):
    boxes, scores = candidates(x, column)
    return tf.boolean_mask(boxes, scores > threshold)


def padded(x, column=None, threshold=0.5):
    boxes, scores = candidates(x, column)
    return tf.image.combined_non_max_suppression(
        boxes[None, :, None], scores[None, :, None], 5, 5, score_threshold=threshold
    ).nmsed_boxes


def in_a_loop(x, column=None, threshold=0.5):
    def count(row):
        return suppressed(row[None], column, threshold)

    return tf.map_fn(count, x)


@pytest.mark.parametrize("detect", [suppressed, masked, padded, in_a_loop])
def test_the_tensors_before_the_selection_are_compared(detect):
    def model(**fault):
        return graph(lambda: detect(placeholder(), **fault), tf1_control_flow=True)

    result = gr.verify(model(), model())
    assert result, str(result)
    assert "the tensors before the selection were compared" in str(result)
    for fault in ({"column": 0}, {"column": 4}, {"threshold": 0.6}):
        assert gr.verify(model(), model(**fault)).outcome == "different", fault


def test_they_are_found_again_after_a_rewrite(tmp_path):
    spec = tf.TensorSpec([None, 3], name="x")
    path = export(tmp_path / "a", {"s": (lambda x: tf.function(suppressed)(x * 2.0), spec)})
    model = gr.load(path)
    gr.run(model, "serve")
    result = gr.verify(path, model)
    assert result, str(result)

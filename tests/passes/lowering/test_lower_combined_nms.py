import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import placeholder
from tests.support.lowering import assert_lowered, reasons_to_stay


@pytest.mark.parametrize(
    ("box_sets", "options"),
    [
        (1, {"max_output_size_per_class": 50, "max_total_size": 12}),
        (3, {"max_output_size_per_class": 2, "max_total_size": 9, "pad_per_class": True}),
        (3, {"max_output_size_per_class": 9, "max_total_size": 70, "score_threshold": 0.6}),
        (1, {"max_output_size_per_class": 3, "max_total_size": 20, "clip_boxes": False}),
    ],
)
def test_it_picks_what_the_kernel_picks(box_sets, options):
    def build(boxes, scores):
        return tuple(
            tf.image.combined_non_max_suppression(boxes, scores, iou_threshold=0.2, **options)
        )

    random = np.random.default_rng(0)
    boxes = random.uniform(-0.2, 1.2, (4, 20, box_sets, 4)).astype(np.float32)
    boxes[:, :3, :, 2] = boxes[:, :3, :, 0]  # No area.
    scores = random.uniform(-1, 1, (4, 20, 3)).astype(np.float32)
    scores[1] = -0.5 - abs(scores[1])
    shapes, calls = (
        [[None, 20, box_sets, 4], [None, 20, 3]],
        [[boxes, scores], [boxes[:1], scores[:1]]],
    )
    assert_lowered("lower_combined_nms", build, shapes, calls, ["CombinedNonMaxSuppression"])


def test_a_free_number_of_boxes_stays():
    def build():
        boxes, scores = (
            placeholder("x", shape=[1, None, 1, 4]),
            placeholder("y", shape=[1, None, 2]),
        )
        tf.image.combined_non_max_suppression(boxes, scores, 3, 3)

    reasons = reasons_to_stay("lower_combined_nms", build)
    assert reasons == ["its numbers of boxes, classes or detections vary"]

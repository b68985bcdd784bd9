import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import placeholder

PASS = "fuse_dilated_convs"
NONE = [[0, 0], [0, 0]]


def fuse(build, shape, declared=None):
    def graph():
        return build(placeholder("x", shape=declared or [None, *shape[1:]]))

    model, skips = rewrite(graph, PASS, random(*shape), tolerance=1e-5, grappler=True)
    return computing_ops(model), " ".join(skips.values())


def spelled(x, pads=NONE, crops=NONE, padding="VALID", conv=tf.nn.conv2d):
    y = conv(tf.space_to_batch(x, [2, 3], pads), random(3, 2, 2, 2), [1] * 4, padding)
    return tf.batch_to_space(y, [2, 3], crops)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("window", [(3, 3), (2, 4)])
def test_an_atrous_convolution_becomes_one_node(padding, window):
    ops, _ = fuse(
        lambda x: tf.nn.atrous_conv2d(x, random(*window, 2, 4), 3, padding), (2, 11, 13, 2)
    )
    assert ops == {"Conv2D": 1}


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_one_dimension(padding):
    ops, _ = fuse(
        lambda x: tf.nn.convolution(x, random(3, 2, 4), 1, padding, dilations=4), (2, 13, 2)
    )
    assert ops == {"ExpandDims": 2, "Conv2D": 1, "Squeeze": 1}  # One is that of the filter.


def test_other_padding_becomes_a_pad():
    ops, _ = fuse(lambda x: spelled(x, [[4, 2], [0, 3]], [[1, 0], [0, 1]]), (2, 6, 6, 2))
    assert ops == {"Pad": 1, "Conv2D": 1}


@pytest.mark.parametrize(
    ("build", "declared", "reason"),
    [
        (lambda x: spelled(x, crops=[[1, 0], [0, 0]]), None, "crops more"),
        (lambda x: spelled(x, padding="SAME"), None, "pads, strides"),
        (lambda x: spelled(x, conv=tf.nn.depthwise_conv2d), None, "depthwise"),
        (
            lambda x: tf.nn.atrous_conv2d(x, random(3, 3, 2, 4), 2, "SAME"),
            [None, None, None, 2],
            "set_input_shapes",
        ),
    ],
)
def test_what_one_convolution_cannot_do_stays(build, declared, reason):
    ops, reasons = fuse(build, (2, 6, 6, 2), declared)
    assert ops["BatchToSpaceND"] == 1 and reason in reasons

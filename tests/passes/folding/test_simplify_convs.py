import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import placeholder
from tests.support.loaders import run_graph


def simplify(image, weights, strides=1, padding="SAME", *, declared=None, dilations=1):
    def build():
        x = placeholder("x", shape=[None, *(declared or image)])
        y = tf.nn.conv2d(x, random(*weights) / 8, strides, padding, dilations=dilations)
        return tf.nn.elu(tf.nn.bias_add(y, random(weights[-1])))

    extremes = random(3, *image)
    extremes[0, 0, 0, 0], extremes[1, -1, -1, -1] = np.nan, np.inf
    model, _ = rewrite(build, "simplify_convs", extremes, tolerance=1e-4)
    if "Reshape" in computing_ops(model):  # With oneDNN, the original gets this shape wrong.
        full, empty = (run_graph(model.to_proto(), "y:0", {"x:0": extremes[:n]}) for n in (1, 0))
        assert empty.shape == (0, *full.shape[1:])
    return computing_ops(model)


@pytest.mark.parametrize(
    ("image", "window", "strides", "padding"),
    [
        ([1, 1], [1, 1], 1, "SAME"),
        ([1, 1], [3, 2], 2, "SAME"),
        ([2, 2], [3, 3], 1, "SAME"),
        ([2, 3], [3, 5], [1, 2], "SAME"),
        ([2, 1], [4, 3], 1, "SAME"),
        ([4, 3], [4, 3], 2, "VALID"),
    ],
)
def test_windows_that_cover_the_image_are_one_matrix(image, window, strides, padding):
    found = simplify([*image, 3], [*window, 3, 4], strides, padding)
    assert found == {"Reshape": 2, "MatMul": 1, "BiasAdd": 1, "Elu": 1}


@pytest.mark.parametrize(
    ("image", "weights", "options"),
    [
        ([3, 3, 3], [3, 3, 3, 4], {}),
        ([2, 2, 3], [2, 2, 3, 4], {}),
        ([2, 2, 3], [3, 3, 3, 4], {"dilations": 2}),
        ([2, 2, 3], [3, 3, 3, 4], {"declared": [2, None, 3]}),
        ([2, 2, 80], [3, 3, 80, 80], {}),
        ([16, 16, 16], [3, 3, 16, 1], {}),
        ([8, 8, 16], [3, 3, 16, 2], {"declared": [None, None, 16]}),
        ([8, 8, 16], [3, 3, 16, 1], {"declared": [None, None, 16], "strides": 2}),
    ],
)
def test_other_convolutions_stay(image, weights, options):
    assert simplify(image, weights, **options) == {"Conv2D": 1, "BiasAdd": 1, "Elu": 1}


@pytest.mark.parametrize(
    ("image", "weights", "options"),
    [
        ([48, 48, 32], [5, 3, 32, 3], {}),
        ([48, 48, 32], [4, 4, 32, 1], {"padding": "VALID"}),
        ([7, 64, 16], [4, 5, 16, 2], {"declared": [None, 64, 16], "strides": [1, 2]}),
        ([1, 1, 16], [3, 3, 16, 1], {"declared": [None, None, 16]}),
    ],
)
def test_the_rows_of_few_filters_become_filters(image, weights, options):
    assert simplify(image, weights, **options)["AddN"] == 1

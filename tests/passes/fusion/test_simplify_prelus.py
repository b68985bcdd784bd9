import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import placeholder

relu = tf.nn.relu
SLOPES = np.float32([0.25, -0.5, 1])
FEEDS = [random(5, 3), random(0, 3)]
EXTREMES = np.float32([[np.nan] * 3, [np.inf] * 3, [-np.inf] * 3, [0] * 3])
SPELLINGS = {
    "keras": lambda x, a: relu(x) + -a * relu(-x),
    "difference": lambda x, a: relu(x) - relu(-x) * a,
    "extremes": lambda x, a: tf.maximum(0.0, x) + a * tf.minimum(x, tf.zeros_like(x)),
    "where": lambda x, a: tf.where(x < 0, a * x, x),
    "abs": lambda x, a: relu(x) + a * (x - abs(x)) / 2,
}


def simplify(build, *feeds):
    def graph():
        return build(placeholder("x", shape=[None, 3]))

    model, _ = rewrite(graph, "simplify_prelus", *FEEDS, *feeds, tolerance=1e-6, grappler=True)
    return computing_ops(model)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_takes_two_kernels(spelling):
    extremes = EXTREMES[[0, 2, 3]] if spelling == "abs" else EXTREMES
    assert simplify(lambda x: SPELLINGS[spelling](x, SLOPES), extremes) == {"Maximum": 1, "Mul": 1}


def test_a_scalar_slope_makes_a_leaky_relu():
    assert simplify(lambda x: SPELLINGS["keras"](x, 0.1), EXTREMES) == {"LeakyRelu": 1}


@pytest.mark.parametrize("slope", [0, 1.5])
def test_slopes_that_a_maximum_would_get_wrong(slope):
    slopes = np.float32([0.5, slope, 0.5])
    assert "Maximum" not in simplify(lambda x: SPELLINGS["keras"](x, slopes), EXTREMES)
    found = simplify(lambda x: SPELLINGS["abs"](x, slopes))
    assert found == {"AddV2": 1, "Relu": 1, "Mul": 1, "Minimum": 1}


def test_constants_still_broadcast_the_result():
    assert "Maximum" in simplify(lambda x: relu(x) * np.ones([2, 1, 1], "f") - relu(-x) * 0.5)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: 2 * relu(x) - SLOPES * relu(-x),
        lambda x: relu(x) - SLOPES * relu(1 - x),
        lambda x: relu(x) - x * relu(-x),
        lambda x: relu(x) - SLOPES * relu(-tf.sin(x)),
        lambda x: tf.where(x < 1, SLOPES * x, x),
        lambda x: tf.where(x > 0, x, 0.0),
        lambda x: ((y := relu(x)) - SLOPES * relu(-x)) * y,
    ],
)
def test_other_functions_and_shared_parts_stay(build):
    assert not {"Maximum", "Minimum", "LeakyRelu"} & simplify(build, EXTREMES).keys()

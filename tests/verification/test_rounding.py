"""Rounding may tip a near tie. That is no difference, and no cover for one."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder

KERNEL = np.random.default_rng(0).uniform(1, 1.02, (8, 300)).astype(np.float32)
SPEC = tf.TensorSpec([None, 8], tf.uint8, name="x")


def ranking(x, kernel=KERNEL, *, folded=False):
    x = tf.cast(x, tf.float32)
    scores = x @ (kernel * np.float32(0.7)) if folded else (x * 0.7) @ kernel
    return tf.argsort(scores)


def ranking_graph(**options):
    return graph(lambda: ranking(placeholder(SPEC.dtype, SPEC.shape), **options))


def test_near_ties_may_fall_either_way_through_both_loaders(tmp_path):
    a = export(tmp_path / "a", {"serve": (lambda x: ranking(x), SPEC)})
    b = export(tmp_path / "b", {"serve": (lambda x: ranking(x, folded=True), SPEC)})
    result = gr.verify(a, b)
    assert result, str(result)
    assert all(each.max_absolute_error for each in result.comparisons)
    assert "rounding noise of A itself" in result.notes[0]


def test_a_given_tolerance_excuses_no_tie():
    assert gr.verify(ranking_graph(), ranking_graph(folded=True), rtol=1e-4).outcome == "different"


def test_a_changed_weight_is_no_near_tie():
    kernel = KERNEL.copy()
    kernel[3, 17] += 0.002
    assert gr.verify(ranking_graph(), ranking_graph(kernel=kernel)).outcome == "different"


@pytest.mark.parametrize("compare", [tf.greater, tf.less])
def test_a_count_is_not_rounded(compare):
    def build(threshold):
        votes = tf.cast(placeholder(shape=[None, 8]) > 0.5, tf.float32) @ tf.ones([8, 1])
        return compare(votes, threshold)

    other = 3.5 if compare is tf.greater else 4.5
    assert gr.verify(graph(build, 4.0), graph(build, other)).outcome == "different"


def test_an_output_that_is_all_noise_excuses_nothing():
    def build(flipped):
        x = placeholder(shape=[None, 8])
        return tf.not_equal(tf.sin(1e9 * (x @ KERNEL[:, :20])) > 0, np.arange(20) < flipped)

    assert gr.verify(graph(build, 0), graph(build, 1)).outcome == "different"


def verify_gate(sigmoid, read=tf.identity):
    """Against the exact sigmoid, with the gate open in two calls and all but closed in one."""
    a, b = (graph(lambda f: read(f(placeholder())), each) for each in (tf.sigmoid, sigmoid))
    rows = np.random.default_rng(0).uniform(-1, 1, (3, 8, 3)).astype("float32")
    return gr.verify(a, b, feeds=[{"x": x} for x in (rows[0], rows[1], rows[2] - 13)])


def coarse_sigmoid(x):
    return 0.5 + 0.5 * tf.tanh(0.5 * x)


def test_a_sigmoid_may_be_exact_only_to_the_last_bit_of_one():
    result = verify_gate(coarse_sigmoid)
    assert result, str(result)
    assert "rounding noise of A itself" in result.notes[0]


def test_a_closed_gate_that_leaks_is_a_difference():
    assert verify_gate(lambda x: tf.maximum(tf.sigmoid(x), 5e-6)).outcome == "different"


def test_a_coarse_sigmoid_is_a_difference_where_its_logarithm_is_read():
    assert verify_gate(coarse_sigmoid, tf.math.log).outcome == "different"

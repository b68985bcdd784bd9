import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.verifying import graph, graph_def, placeholder

WEIGHTS = np.random.default_rng(0).standard_normal((8, 20)).astype(np.float32)


def classifier(weights):
    return placeholder(shape=(None, 8)) @ tf.constant(weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundWeights(gr.GraphPass):
    """Keeps two decimals."""

    guarantee = "approximate"

    def run(self, graph, ctx):
        for node in graph.find("Const"):
            weights = node.outputs[0].constant.numpy()
            if (weights != weights.round(2)).any():
                node.attrs["value"] = weights.round(2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundWeightsSilently(RoundWeights):
    """Claims to be exact."""

    guarantee = "exact"


def test_rounded_weights_are_different_and_the_result_names_the_measures():
    result = gr.verify(graph(classifier, WEIGHTS), graph(classifier, WEIGHTS.round(2)))
    assert result.outcome == "different"
    assert "--min_cosine or --min_top1" in str(result)
    assert 0.999 < result.comparisons[0].cosine < 1


@pytest.mark.parametrize(
    ("weights", "thresholds", "reason"),
    [
        (WEIGHTS.round(2), {"min_cosine": 0.999, "min_top1": 0.9}, ""),
        (WEIGHTS.round(0), {"min_cosine": 0.999}, "cosine similarity"),
        (WEIGHTS[:, ::-1], {"min_top1": 0.9}, "top-1 agreement"),
    ],
)
def test_thresholds(weights, thresholds, reason):
    result = gr.verify(graph(classifier, WEIGHTS), graph(classifier, weights), **thresholds)
    assert result.outcome == ("different" if reason else "equal")
    assert reason in result.comparisons[0].reason


def test_an_output_that_no_given_measure_covers_keeps_its_tolerance():
    a, b = (graph(classifier, weights[:, :1]) for weights in (WEIGHTS, WEIGHTS.round(2)))
    assert gr.verify(a, b, min_top1=0.5).outcome == "different"
    assert gr.verify(a, b, min_cosine=0.999)


def test_the_contract_takes_a_bound_for_an_approximate_pass():
    model = graph_def(classifier, WEIGHTS)
    assert_pass_contract(model, ["prepare", RoundWeights()], min_cosine=0.999)
    with pytest.raises(AssertionError, match="does not confirm"):
        assert_pass_contract(model, [RoundWeights()], rtol=1e-4)


def test_the_bound_gives_no_cover_to_other_passes():
    model = graph_def(classifier, WEIGHTS)
    with pytest.raises(gr.UsageError, match="approximate"):
        assert_pass_contract(model, [RoundWeightsSilently()], min_cosine=0.999)
    with pytest.raises(AssertionError, match="does not confirm"):
        assert_pass_contract(model, [RoundWeightsSilently(), RoundWeights()], min_cosine=0.999)


@pytest.mark.parametrize(
    ("select", "is_equal"),
    [
        (lambda scores: tf.gather(np.arange(300) * 7, tf.math.top_k(scores, 20).indices), True),
        (lambda scores: tf.argsort(scores, direction="DESCENDING"), False),
    ],
    ids=["best ids", "whole order"],
)
def test_the_best_ids_may_swap_places(select, is_equal):
    rng = np.random.default_rng(0)
    items, noise = rng.normal(size=(2, 3, 300)).astype(np.float32)
    a, b = (graph(lambda w=w: select(placeholder() @ w)) for w in (items, items + noise / 50))
    result = gr.verify(a, b, feeds={"x:0": rng.normal(size=(50, 3))}, min_top1=0.95)
    assert bool(result) is is_equal, str(result)

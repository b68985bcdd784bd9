"""Every pass keeps its guarantee on generated models. `tools/fuzz_passes.py` tries many more."""

import dataclasses
import random

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.generated import models, oracle, properties
from tests.generated.scopes import MATRIX

MODELS = {"exact": 18, "inference": 16, "approximate": 6, "edit": 15}
# The others are slower, and test_generator.py has some.
LAYOUTS = {"graph_def": 10, "tf1_saved_model": 1, "tf2_saved_model": 1}


@pytest.mark.parametrize("guarantee", properties.GUARANTEES)
def test_pipelines_keep_their_guarantee(guarantee):
    # Plain dice: what Hypothesis draws from a seed depends on the modules that are imported.
    rng, tally = random.Random(guarantee), properties.Tally()
    for _ in range(MODELS[guarantee]):
        recipe, pipeline = properties.draw_case(rng, guarantee, LAYOUTS)
        print(recipe, pipeline)  # Shown on a failure.
        properties.check(recipe, pipeline, tally)

    assert tally.changes.total(), "no pass changed anything"


def swap_branches(graph):
    for node in graph.find("If", "StatelessIf"):
        then, otherwise = node.attrs["then_branch"], node.attrs["else_branch"]
        node.attrs.update({"then_branch": otherwise, "else_branch": then})


def drop_control_outputs(graph):
    if isinstance(graph, gr.Function):
        graph.control_outputs = ()


def drop_control_edges_into_constants(graph):
    for node in graph.find("Const"):
        node.control_inputs = ()


def add_a_node(graph):
    graph.add("NoOp")


@pytest.mark.parametrize(
    ("fault", "guarantee", "symptom"),
    [
        (swap_branches, "inference", "Not equal"),
        (drop_control_outputs, "inference", "Not equal"),
        (drop_control_edges_into_constants, "exact", "Not equal"),
        (add_a_node, "exact", "second run"),
    ],
)
def test_a_wrong_pass_is_caught(fault, guarantee, symptom, monkeypatch):
    monkeypatch.setattr(oracle, "_REPEATS", 2)  # These originals have no race.

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wrong(gr.GraphPass):
        def run(self, graph, ctx):
            fault(graph)

    Wrong.guarantee = guarantee
    steps = (("if_", 0), ("call", 1), ("update_variable", 2), ("call", 3))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(20):
            properties.check(models.Recipe(steps, traits=("inlining",), seed=seed), [Wrong()])


def test_an_original_that_contradicts_itself_neither_passes_nor_fails(monkeypatch):
    def noise(scope):
        shape = scope.const(np.int32(MATRIX.shape))
        return [scope.op("RandomUniform", shape, type=MATRIX, dtype=tf.float32)]

    monkeypatch.setitem(models.STATEMENTS, noise, 1)
    tally = properties.Tally()

    assert not properties.check(models.Recipe((("noise", 0),) * 3), ["prune"], tally)

    assert tally.outcomes == {"TensorFlow contradicts itself on the original": 1}

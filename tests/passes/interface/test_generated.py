"""A chain of interface edits leaves the old outputs of generated SavedModels as they were."""

import dataclasses
import random
import tempfile
from pathlib import Path

import hypothesis

import graphrewrite as gr
from graphrewrite import passes
from graphrewrite.analysis.addresses import Addresses
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.passes.interface._shared import nodes_run_by
from tests.generated import models, oracle, properties, saved_models
from tests.support.loaders import assert_same_values

RECIPES = models.recipes({"tf1_saved_model": 1, "tf2_saved_model": 1})


def exposable(model, key):
    run = nodes_run_by(next(e for e in endpoints_of(model) if e.key == key).top)
    for address in Addresses(model):
        is_plain = address.value.dtype is gr.DType.FLOAT32 and not address.value.is_ref
        is_used = address.top_node in run and address.value.use_count
        if is_plain and is_used and not address.why_not_an_output():
            yield address.name


def check_edits(recipe):
    generated, rng = models.build(recipe), random.Random(recipe.seed)
    key, feeds = max(generated.calls, key=lambda call: len(call[1]))
    bound, renamed, freed = rng.sample(sorted(feeds), 3)
    calls = [(k, {**f, bound: feeds[bound]} if bound in f else f) for k, f in generated.calls]
    generated = dataclasses.replace(generated, calls=calls)
    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "before"), Path(scratch, "after")
        saved_models.write(before, generated.proto, generated.checkpoint)
        try:
            expected = oracle.expectations(generated, before)
        except oracle.NotRunnable:
            hypothesis.reject()
        model = gr.load(before)
        rank = model.signatures[key].inputs[freed].shape.rank
        steps = [
            passes.Expose(outputs={"a_new": rng.choice(list(exposable(model, key)))}),
            passes.BindInputs(values={bound: feeds[bound]}),
            passes.SetInputShapes(shapes={freed: [None] * rank}),
            passes.RenameInputs(mapping={renamed: "zz"}),
        ]
        report = gr.run(model, steps)
        assert "object graph" not in str([entry.warnings for entry in report.passes])
        gr.save(model, after)

        calls = [
            (k, {"zz" if name == renamed else name: v for name, v in f.items() if name != bound})
            for k, f in calls
        ]
        for way, old in expected.items():
            new = oracle.run(dataclasses.replace(generated, calls=calls), after, way)
            assert any([results.pop("a_new", None) is not None for results in new])  # noqa: C419
            assert_same_values(old, new, where=f"{way}, {report.pipeline}", **oracle.ROUNDING)


@hypothesis.seed(0)
@hypothesis.settings(properties.SETTINGS, max_examples=4, phases=[hypothesis.Phase.generate])
@hypothesis.given(RECIPES)
def test_old_outputs_survive_a_chain_of_edits(recipe):
    check_edits(recipe)

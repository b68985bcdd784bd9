"""What must hold when a pipeline rewrites a generated model, by its weakest guarantee.

    exact      the same values and side effects, and a second run of a pass changes nothing
    inference  the same results up to rounding
    edit       the model still runs

The check finds no error in any case. Passes come from the name table, so a new one joins by
being there; EXAMPLE_OPTIONS only adds variety, or the options that a pass cannot do without.
"""

import collections
import dataclasses
import tempfile
from pathlib import Path

import hypothesis
from hypothesis import strategies as st

import graphrewrite as gr
from graphrewrite.api import resolve_pipeline
from graphrewrite.passes.table import PassTable
from graphrewrite.pipeline.passes import default_of, options_of, passes_in
from tests.generated import models, oracle, saved_models

GUARANTEES = ("exact", "inference", "edit")  # Strongest first.

EXAMPLE_OPTIONS = {
    "assign_const_devices": ["max_bytes=4"],
    "fold_device_index": ["device='CPU'"],
    "prepare": ["device='CPU'"],
    "select_implementations": ["device='CPU'"],
    "serve": ["device='CPU'"],
}

SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)


@dataclasses.dataclass
class Tally:
    """How often each pass ran and changed something, and what became of the models."""

    runs: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    changes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)


def known_steps():
    """Every pass and preset as pipeline text: plain if it can be, and with its example options."""
    texts = []
    for name, step in PassTable().items():
        if all(default_of(option) is not dataclasses.MISSING for option in options_of(step)):
            texts.append(name)
        texts += [f"{name}({options})" for options in EXAMPLE_OPTIONS.get(name, ())]
    return texts


def guarantee_of(pipeline):
    steps = resolve_pipeline(pipeline)
    return max((step.guarantee for step in [*steps, *passes_in(steps)]), key=GUARANTEES.index)


def steps_with(*guarantees):
    return [text for text in known_steps() if guarantee_of(text) in guarantees]


def pipelines(required, others=None):
    """Lists of up to four steps: one of `required`, and any of `others` around it."""
    around = st.sampled_from(others or required)
    parts = st.lists(around, max_size=2), st.sampled_from(required), st.lists(around, max_size=1)
    return st.builds(lambda before, step, after: [*before, step, *after], *parts)


def pipelines_by_guarantee():
    """For each guarantee that some pass gives, the pipelines in which it is the weakest."""
    return {
        guarantee: pipelines(steps_with(guarantee), steps_with(*GUARANTEES[: rank + 1]))
        for rank, guarantee in enumerate(GUARANTEES)
        if steps_with(guarantee)
    }


def check(recipe, pipeline, tally=None, folder=None):
    """Asserts the pipeline's guarantee on one model. A `folder` receives it, before and after."""
    tally = tally or Tally()
    generated = models.build(recipe)
    guarantee = guarantee_of(pipeline)
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Path(folder or scratch, name) for name in ("before", "after"))
        original, model = _store_and_load(generated, before)
        try:
            expected = oracle.expectations(generated, original)
        except oracle.NotRunnable:
            tally.outcomes["TensorFlow fails on the original"] += 1
            hypothesis.reject()

        _assert_no_errors(model, "as generated")
        for step in pipeline:
            if not _run_step(model, step, tally):
                tally.outcomes["a pass refused"] += 1
                return
        rewritten = _store(model, after)

        if guarantee == "edit":
            for way in expected:
                oracle.run(generated, rewritten, dataclasses.replace(way, soft_placement=True))
        else:
            oracle.assert_same_results(generated, expected, rewritten, exact=guarantee == "exact")
    tally.outcomes[f"{recipe.layout} passed"] += 1


def _store_and_load(generated, path):
    if isinstance(generated, models.GeneratedGraph):
        path.with_suffix(".pb").write_bytes(generated.graph_def.SerializeToString())
        return generated.graph_def, gr.from_proto(generated.graph_def, **generated.interface)
    saved_models.write(path, generated.proto, generated.checkpoint)
    return path, gr.load(path)


def _store(model, path):
    if model.kind == "saved_model":
        gr.save(model, path)
        return path
    graph_def = model.to_proto()
    path.with_suffix(".pb").write_bytes(graph_def.SerializeToString())
    return graph_def


def _run_step(model, step, tally):
    """False if the step says that it is not for this kind of model, which no exact pass may."""
    is_exact = guarantee_of(step) == "exact"
    try:
        report = gr.run(model, step)
    except (gr.UsageError, gr.ModelError):
        if is_exact:
            raise
        return False
    for entry in report.passes:
        tally.runs[entry.name] += 1
        tally.changes[entry.name] += entry.changed
    _assert_no_errors(model, f"after {step}")
    if is_exact:
        again = [entry.name for entry in gr.run(model, step).passes if entry.changed]
        assert not again, f"in a second run of {step}, {again} changed the model"
    return True


def _assert_no_errors(model, when):
    errors = [str(problem) for problem in model.check() if problem.severity == "error"]
    assert not errors, f"{when}: {errors}"

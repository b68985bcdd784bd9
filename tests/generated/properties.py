"""What must hold when a pipeline rewrites a generated model, by its weakest guarantee.

    exact        the same values and side effects, and a second run of a pass changes nothing
    inference    the same results up to rounding
    approximate  the same results within `oracle.APPROXIMATION`
    edit         the same again with soft placement, to a caller who follows the new interface

The check finds no error in any case. Passes come from the name table, so a new one joins by
being there; EXAMPLE_OPTIONS only adds variety, or the options that a pass cannot do without.
"""

import collections
import dataclasses
import enum
import functools
import hashlib
import tempfile
from pathlib import Path
from typing import get_args

import hypothesis

import graphrewrite as gr
from graphrewrite.api import resolve_pipeline
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.base import Guarantee, Pass, default_of, options_of, passes_in
from tests.generated import exports, interface_edits, models, oracle, saved_models
from tests.support import loaders

GUARANTEES = get_args(Guarantee)  # Strongest first.

EXAMPLE_OPTIONS = {
    "assign_const_devices": ["max_bytes=4"],
    "compile_with_xla": ["loops=['*']"],
    "compress_weights": ["min_bytes=4", "to='float16', min_bytes=4", "to='bfloat16', min_bytes=4"],
    "convert_precision": ["to='float16'", "to='bfloat16'", "to='float32'"],
    "fold_device_index": ["device='CPU'"],
    "fuse_rnns": ["device='CPU'"],
    "inline_functions": ["protected=True"],
    "prepare": ["device='CPU'"],
    "quantize_weights": ["minimum_size=4"],
    "remap_devices": ["mapping={'CPU:1': 'CPU:2', 'CPU:2': 'CPU:1'}", "mapping={'GPU': ''}"],
    "remove_attribute": ["attribute='_output_shapes'"],
    "remove_nodes": ["ops=['Identity']"],
    "rename_attribute": ["old='_output_shapes', new='_old_shapes'"],
    "rename_op": ["old='AddV2', new='Add'"],
    "select_implementations": ["device='CPU'"],
    "serve": ["device='CPU'"],
    "set_device": ["device='CPU:1'"],
    "simplify_layer_norms": ["device='CPU'"],
    "store_weights": ["min_bytes=4"],
}

# The passes that rewrite layers find them only once the weights are frozen and the calls inlined.
FREEZING = ["freeze_variables", "inline_functions", "remove_identities", "fold_constants"]
FUSIONS = ["simplify_gelus", "simplify_layer_norms", "fuse_attention", "fuse_rnns(device='CPU')"]
FUSIONS += ["merge_shapes"]
_FOR_EXPORTS = ["serve", "serve(device='CPU')", "portable", ",".join(FREEZING + FUSIONS)]
_FOR_EXPORTS += [",".join([*FREEZING, "flatten_atrous_convs", "backport_concat"])]

# `exports.first_steps` and `interface_edits` have these.
_NOT_FOR_ANY_MODEL = ("add_signature", "free_batch", "remove_control_dependencies")

SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)


class Stage(enum.Enum):
    REWRITING = "rewriting"
    ORIGINAL = "running the original"
    REWRITTEN = "running the rewritten model"


@dataclasses.dataclass
class Tally:
    """How often each pass ran and changed something, and what became of the models."""

    runs: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    changes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    passed: set = dataclasses.field(default_factory=set)  # A digest of each graph.

    def add(self, other):
        self.runs += other.runs
        self.changes += other.changes
        self.outcomes += other.outcomes
        self.passed |= other.passed


def idle_passes(tally):
    """The names of the passes that changed no model."""
    passes = (name for name, step in PassTable().items() if issubclass(step, Pass))
    return [name for name in passes if not tally.changes[name]]


def known_steps():
    """Every pass and preset as pipeline text: plain if it can be, and with its example options."""
    texts = []
    for name, step in PassTable().items():
        has_defaults = all(default_of(each) is not dataclasses.MISSING for each in options_of(step))
        if has_defaults and name not in _NOT_FOR_ANY_MODEL:
            texts.append(name)
        texts += [f"{name}({options})" for options in EXAMPLE_OPTIONS.get(name, ())]
    return texts + interface_edits.STEPS


def guarantee_of(pipeline):
    steps = resolve_pipeline(pipeline)
    guarantees = (step.guarantee for step in [*steps, *passes_in(steps)])
    return max(guarantees, key=GUARANTEES.index)


@functools.cache
def steps_with(*guarantees):
    return [text for text in known_steps() if guarantee_of(text) in guarantees]


def draw_pipeline(rng, required, others):
    """Up to four steps: one of `required`, and any of `others` around it."""
    steps = [rng.choice(others) for _ in range(rng.randrange(4))]
    steps.insert(rng.randint(0, len(steps)), rng.choice(required))
    return steps


def draw_pipeline_with(rng, guarantee):
    """A pipeline in which that guarantee is the weakest."""
    allowed = GUARANTEES[: GUARANTEES.index(guarantee) + 1]
    return draw_pipeline(rng, steps_with(guarantee), steps_with(*allowed))


def draw_case(rng, guarantee, layouts=models.LAYOUTS, always=()):
    """A recipe, and a pipeline with no weaker guarantee that suits its layout."""
    recipe, pipeline = models.draw_recipe(rng, layouts, always), draw_pipeline_with(rng, guarantee)
    if recipe.layout == "export":
        allowed = GUARANTEES[: GUARANTEES.index(guarantee) + 1]
        for steps in (_FOR_EXPORTS, interface_edits.FOR_EXPORTS):
            fitting = [step for step in steps if guarantee_of(step) in allowed]
            if fitting and rng.randrange(4):
                pipeline.insert(rng.randint(0, len(pipeline)), rng.choice(fitting))
    return recipe, pipeline


def check(recipe, pipeline, tally=None, folder=None, announce=lambda stage: None):
    """Asserts the pipeline's guarantee on one model. A `folder` receives it, before and after.

    Returns False if there is nothing to judge: a pass refuses, or TensorFlow fails on the original
    or contradicts itself there. Each `Stage` is announced as it begins, in case the process dies.
    """
    tally = tally or Tally()
    announce(Stage.REWRITING)
    pipeline = interface_edits.applicable(pipeline, recipe)
    if not pipeline:
        tally.outcomes["a pass refused"] += 1
        return False
    if recipe.layout == "export":
        pipeline = [*exports.first_steps(recipe, pipeline), *pipeline]
    generated = interface_edits.narrowed(models.build(recipe), pipeline)
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Path(folder or scratch, name) for name in ("before", "after"))
        original, model = _store_and_load(generated, before)
        assert "no_saver" in recipe.traits or not _errors(model), f"as generated: {_errors(model)}"
        if not all(_run_step(model, step, tally) for step in pipeline):
            tally.outcomes["a pass refused"] += 1
            return False
        if doubt := _compare(generated, pipeline, original, _store(model, after), announce):
            tally.outcomes[doubt] += 1
            return False
    tally.outcomes[f"{recipe.layout} passed"] += 1
    if recipe.layout == "export":
        graph = repr(recipe).encode()
    else:
        graph = generated.graph_def.SerializeToString(deterministic=True)
    tally.passed.add(hashlib.sha256(graph).digest())
    return True


def repeat_original(recipe, pipeline, announce):
    """Runs the original many times, for a caller who watches whether the process survives."""
    announce(Stage.REWRITING)
    generated = interface_edits.narrowed(models.build(recipe), pipeline)
    generated = dataclasses.replace(generated, calls=generated.calls * 20)  # Loading costs more.
    with tempfile.TemporaryDirectory() as scratch:
        original, _ = _store_and_load(generated, Path(scratch, "before"))
        announce(Stage.ORIGINAL)
        oracle.is_steady(generated, original, oracle.expectations(generated, original))


def _compare(generated, pipeline, original, rewritten, announce):
    """Asserts the same results in every way of running, or says why the original is no measure."""
    announce(Stage.ORIGINAL)
    try:
        expected = oracle.expectations(generated, original)
    except oracle.NotRunnable:
        return "TensorFlow fails on the original"
    doubt = None
    for way, results in expected.items():
        announce(Stage.REWRITTEN)
        try:
            _assert_same_answers(generated, pipeline, way, results, rewritten)
        except (AssertionError, *oracle.FAILURES):
            announce(Stage.ORIGINAL)
            if oracle.is_steady(generated, original, {way: results}):
                raise
            doubt = "TensorFlow contradicts itself on the original"
    return doubt


def _assert_same_answers(generated, pipeline, way, results, rewritten):
    guarantee = guarantee_of(pipeline)
    if guarantee == "edit":
        caller = interface_edits.followed(generated, pipeline, rewritten)
        actual = oracle.run(caller, rewritten, dataclasses.replace(way, soft_placement=True))
        interface_edits.assert_added_outputs(actual, pipeline)
        results, actual = (interface_edits.comparable(each, pipeline) for each in (results, actual))
    else:
        actual = oracle.run(generated, rewritten, way)
    tolerances = oracle.tolerances(generated, way, exact=guarantee == "exact")
    if any(guarantee_of(step) == "approximate" for step in pipeline):
        tolerances = oracle.APPROXIMATION
    loaders.assert_same_values(results, actual, where=f"{way}, call", **tolerances)


def _store_and_load(generated, path):
    if isinstance(generated, models.GeneratedGraph):
        path.with_suffix(".pb").write_bytes(generated.graph_def.SerializeToString())
        return generated.graph_def, gr.from_proto(generated.graph_def, **generated.interface)
    if isinstance(generated, exports.GeneratedExport):
        return path, gr.load(generated.write(path, path.with_name("given")))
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
        report = gr.run(model, interface_edits.with_paths(step))
    except (gr.UsageError, gr.ModelError):
        if is_exact:
            raise
        return False
    except gr.PassError as error:
        if "Grappler failed" not in str(error):  # TensorFlow's own refusal, passed on.
            raise
        return False
    for entry in report.passes:
        tally.runs[entry.name] += 1
        tally.changes[entry.name] += entry.changed
    assert not _errors(model), f"after {step}: {_errors(model)}"
    if is_exact:
        again = [entry.name for entry in gr.run(model, step).passes if entry.changed]
        assert not again, f"in a second run of {step}, {again} changed the model"
    return True


def _errors(model):
    return [str(problem) for problem in model.check() if problem.severity == "error"]

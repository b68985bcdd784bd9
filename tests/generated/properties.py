"""What must hold when a pipeline rewrites a generated model, by its weakest guarantee.

    exact        the same values and side effects, and a second run of a pass changes nothing
    inference    the same results up to rounding, and a second `serve` changes nothing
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
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphrewrite as gr
from graphrewrite.passes.registry import PassTable, resolve_pipeline
from graphrewrite.pipeline.base import Guarantee, Pass, default_of, options_of, passes_in
from tests.generated import exports, interface_edits, layered, models, oracle, saved_models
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
    "quantize": ["kernel='xla', min_bytes=0"],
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
    "skip_padding": ["even_if_small=True"],
    "store_weights": ["min_bytes=4", "min_bytes=4, filter_bytes=9999"],
}

# The passes that rewrite layers find them only once the weights are frozen and the calls inlined.
FREEZING = ["freeze_variables", "inline_functions", "remove_identities", "fold_constants"]
FUSIONS = ["simplify_gelus", "simplify_layer_norms", "fuse_attention", "fuse_rnns(device='CPU')"]
FUSIONS += ["merge_shapes"]
_SERVE_ON_CPU = "serve(device='CPU')"
_SERVES = ("serve", _SERVE_ON_CPU)
_FOR_EXPORTS = [*_SERVES, "portable", ",".join(FREEZING + FUSIONS)]
_FOR_EXPORTS += [",".join([*FREEZING, "flatten_atrous_convs", "backport_concat"])]

# `exports.first_steps` and `interface_edits` have these.
_NOT_FOR_ANY_MODEL = ("add_signature", "free_batch", "remove_control_dependencies")
_NOT_FOR_ANY_MODEL += ("parse_examples", "unparse_examples", "expose_state")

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
    """How many models each pass ran on and changed, and what became of the models."""

    runs: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    changes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    changes_in_serve: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    passed: set = dataclasses.field(default_factory=set)  # A digest of each graph.

    def add(self, other):
        self.runs += other.runs
        self.changes += other.changes
        self.changes_in_serve += other.changes_in_serve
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
    if recipe.layout in layered.LAYOUTS:
        return recipe, _draw_pipeline_for_layers(rng, recipe)
    if guarantee == "inference" and rng.random() < 0.3:
        pipeline.insert(rng.randint(0, len(pipeline)), rng.choice(_SERVES))
    if recipe.layout == "export":
        allowed = GUARANTEES[: GUARANTEES.index(guarantee) + 1]
        for steps in (_FOR_EXPORTS, interface_edits.FOR_EXPORTS):
            fitting = [step for step in steps if guarantee_of(step) in allowed]
            if fitting and rng.randrange(4):
                pipeline.insert(rng.randint(0, len(pipeline)), rng.choice(fitting))
    return recipe, pipeline


@functools.cache
def passes_of_serve():
    """As pipeline text, by name. One that only warns has no public name."""
    steps, public = passes_in(resolve_pipeline(_SERVE_ON_CPU)), PassTable().built_in
    return {step.name: str(step) for step in steps if step.name in public}


def _draw_pipeline_for_layers(rng, recipe):
    """Mostly `serve`. Its passes must also hold in any other order."""
    if layered.needs_gpu(recipe):
        return [_SERVE_ON_CPU]
    if layered.has_padding(recipe) and rng.random() < 0.8:  # `serve` leaves such small layers.
        before = rng.choice([[_SERVE_ON_CPU], ["serve"], ["portable"], FREEZING])
        return [*before, "skip_padding(even_if_small=True)", *rng.choice([[], [_SERVE_ON_CPU]])]
    shuffled = [
        *FREEZING,
        *rng.choices([*passes_of_serve().values()], k=4),
        *rng.sample(FUSIONS, 3),
    ]
    return rng.choices([[_SERVE_ON_CPU], ["serve"], shuffled, ["portable"]], [13, 4, 2, 1])[0]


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
    if recipe.layout in layered.LAYOUTS and layered.needs_gpu(recipe):
        lowering = ["lower_cudnn_rnns", "move_channels_last"]
        pipeline = pipeline if pipeline[0] == _SERVE_ON_CPU else [*lowering, *pipeline]
    generated = _build(recipe, pipeline)
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (Path(folder or scratch, name) for name in ("before", "after"))
        original, model = _store_and_load(generated, before)
        assert "no_saver" in recipe.traits or not _errors(model), f"as generated: {_errors(model)}"
        if not _run_pipeline(model, pipeline, tally):
            tally.outcomes["a pass refused"] += 1
            return False
        rewritten = _store(model, after)
        if _is_untouched(original, rewritten, pipeline):
            tally.outcomes["of those that passed, the pipeline left as they were"] += 1
        elif doubt := _compare(generated, pipeline, original, rewritten, announce):
            tally.outcomes[doubt] += 1
            return False
        if pipeline[-1] in _SERVES:  # Last, so that it hides no wrong answer.
            _assert_stable(model, pipeline[-1])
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
    generated = _build(recipe, pipeline)
    generated = dataclasses.replace(generated, calls=generated.calls * 20)  # Loading costs more.
    with tempfile.TemporaryDirectory() as scratch:
        original, _ = _store_and_load(generated, Path(scratch, "before"))
        announce(Stage.ORIGINAL)
        oracle.is_steady(generated, original, oracle.expectations(generated, original))


def _build(recipe, pipeline):
    generated = interface_edits.narrowed(models.build(recipe), pipeline)
    if recipe.layout in layered.LAYOUTS:
        names = {step.name for step in resolve_pipeline(pipeline)}
        if not names <= {"serve", *passes_of_serve()}:  # Others may go by the declared shapes.
            return dataclasses.replace(generated, odd_calls=[])
    return generated


def _is_untouched(original, rewritten, pipeline):
    """Then there is no need to run either, unless a caller expects another interface."""
    if not set(pipeline).isdisjoint(interface_edits.STEPS):
        return False
    if not isinstance(original, Path):
        return original == rewritten

    def contents(folder):
        files = {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        return SavedModel.FromString(files.pop(Path("saved_model.pb"))), files

    return contents(original) == contents(rewritten)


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
        except (AssertionError, *oracle.FAILURES) as error:
            announce(Stage.ORIGINAL)
            if not oracle.is_steady(generated, original, {way: results}):
                doubt = "TensorFlow contradicts itself on the original"
            elif isinstance(error, AssertionError) and oracle.is_sensitive(
                generated, original, way, results
            ):
                doubt = "the original magnifies errors of rounding"
            elif isinstance(error, AssertionError) and oracle.is_reassociated(
                generated, original, way, results
            ):
                doubt = "Grappler changes the original's arithmetic"
            else:
                raise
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
    """What TensorFlow runs as the original, and the model to rewrite."""
    recipe, given_path = generated.recipe, path.with_name("given")
    if recipe.layout == "export":
        return path, gr.load(generated.write(path, given_path))
    original = given = _write(generated, path)
    if recipe.layout in layered.LAYOUTS and layered.needs_gpu(recipe):
        given = _write(layered.build(recipe, has_gpu=True), given_path)
    if recipe.layout.endswith("graph_def"):
        return original, gr.from_proto(given, **generated.interface)
    return original, gr.load(given)


def _write(generated, path):
    if generated.recipe.layout.endswith("graph_def"):
        path.with_suffix(".pb").write_bytes(generated.graph_def.SerializeToString())
        return generated.graph_def
    saved_models.write(path, generated.proto, generated.checkpoint)
    return path


def _store(model, path):
    if model.kind == "saved_model":
        gr.save(model, path)
        return path
    graph_def = model.to_proto()
    path.with_suffix(".pb").write_bytes(graph_def.SerializeToString())
    return graph_def


def _run_pipeline(model, pipeline, tally):
    entries = []
    for step in pipeline:
        if (report := _run_step(model, step)) is None:
            return False
        entries += [(step, entry) for entry in report.passes]
    changes = [(step, entry.name) for step, entry in entries if entry.changed]
    tally.runs.update({entry.name for _, entry in entries})
    tally.changes.update({name for _, name in changes})
    tally.changes_in_serve.update({name for step, name in changes if step in _SERVES})
    return True


def _run_step(model, step):
    """None if the step says that it is not for this kind of model, which no exact pass may."""
    is_exact = guarantee_of(step) == "exact"
    try:
        report = gr.run(model, interface_edits.with_paths(step))
    except (gr.UsageError, gr.ModelError):
        if is_exact:
            raise
        return None
    except gr.PassError as error:
        if "Grappler failed" not in str(error):  # TensorFlow's own refusal, passed on.
            raise
        return None
    assert not _errors(model), f"after {step}: {_errors(model)}"
    if is_exact:
        _assert_stable(model, step)
    return report


def _assert_stable(model, step):
    again = [entry.name for entry in gr.run(model, step).passes if entry.changed]
    assert not again, f"in a second run, {' '.join(again)} changed the model; the step is {step}"


def _errors(model):
    return [str(problem) for problem in model.check() if problem.severity == "error"]

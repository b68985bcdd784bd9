"""Runs a generated model, and then a rewritten one in the same ways."""

import contextlib
import dataclasses
import os
import tempfile
import time

import numpy as np
import tensorflow as tf

from tests.generated import layered
from tests.generated.scopes import CPUS
from tests.support import loaders

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}
APPROXIMATION = {"rtol": 0.1, "atol": 0.2}  # Errors of 8-bit weights add up over the statements.
FAILURES = (tf.errors.OpError, FileNotFoundError)  # The latter is "v2"'s NotFound.
_ASKS_FOR_ONEDNN = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_INPUT_ERROR = 1e-6
_FLOAT32_ERROR = {"rtol": 2e-5, "atol": 2e-5}
_SAVED_AGAIN = "v2, wrapped and saved again"
_REPEATS = 100
_SECONDS_OF_REPEATS = 30


class NotRunnable(Exception):
    """TensorFlow fails on a model as it was generated."""


@dataclasses.dataclass(frozen=True)
class Way:
    """One way to run a model."""

    loader: str = "session"
    soft_placement: bool = False
    grappler: bool = False
    odd_calls: bool = False  # Whether it also makes the calls that go against the declared shapes.


def run(model, source, way):
    """The results of the model's calls on `source`, a GraphDef or a SavedModel's folder."""
    settings = {"cpus": CPUS, "soft_placement": way.soft_placement, "grappler": way.grappler}
    settings["inlining"] = "inlining" in model.recipe.traits
    if way.loader == _SAVED_AGAIN:
        with tempfile.TemporaryDirectory() as folder:
            _wrap_and_save(source, folder)
            return run(model, folder, dataclasses.replace(way, loader="v2"))
    odd_calls = model.odd_calls if way.odd_calls else []
    if not isinstance(source, tf.compat.v1.GraphDef):
        return loaders.run_saved_model(source, model.calls + odd_calls, way.loader, **settings)
    with loaders.graph_session(source, **settings) as session:
        results = [session.run(fetches, feeds) for fetches, feeds in model.calls]
        return results + [_run_unchecked(session, *call) for call in odd_calls]


def _wrap_and_save(source, folder):
    module = tf.Module()
    module.inner = tf.saved_model.load(os.fspath(source))
    main = module.inner.signatures["main"]
    outer = tf.function(lambda **inputs: main(**inputs), autograph=False)
    signature = outer.get_concrete_function(**main.structured_input_signature[1])
    tf.saved_model.save(module, folder, {"main": signature})


def _run_unchecked(session, fetches, feeds):
    """Like TF Serving and unlike `Session.run`, it does not check the shape of a feed."""
    tensor = session.graph.get_tensor_by_name
    feeds = {tensor(name).ref(): value for name, value in feeds.items()}
    return session._do_run(None, [], [*map(tensor, fetches)], feeds, None, None)


def expectations(model, source):
    """The original's results, by way of running. Placement is strict wherever that works."""
    if model.recipe.layout == "export":  # It runs as it would in production.
        ways = [Way(loader, soft_placement=True, grappler=True) for loader in loaders.LOADERS]
        return {way: _first_that_runs(model, source, [way])[way] for way in ways}
    if model.recipe.layout in layered.LAYOUTS:
        return _expectations_of_layers(model, source)
    placements = (True,) if _may_hide_impossible_placement(model) else (False, True)
    expected = _first_that_runs(model, source, [Way(soft_placement=soft) for soft in placements])
    (results,) = expected.values()
    if model.recipe.layout != "graph_def":
        # With a TF1 loop, `tf.saved_model.load` loses control edges of the original already.
        has_cycle = any(node.op == "NextIteration" for node in model.graph_def.node)
        for loader in ("cc",) if has_cycle else ("v2", "cc"):
            loaded = _first_that_runs(model, source, [Way(loader, soft_placement=True)])
            # It can also lose or misorder an update of the original, and then cannot judge. If a
            # stale read cancels out, only the last bits show that.
            is_reliable = loader != "v2"
            allowed = ROUNDING if is_reliable else tolerances(model, *loaded, exact=True)
            with contextlib.suppress(*([] if is_reliable else [AssertionError])):
                loaders.assert_same_values(results, *loaded.values(), **allowed)
                expected |= loaded
    if "grappler" in model.recipe.traits:
        ways = [Way(soft_placement=soft, grappler=True) for soft in placements]
        # Grappler has faults of its own, and cannot judge where it breaks the original.
        with contextlib.suppress(NotRunnable, AssertionError):
            optimized = _first_that_runs(model, source, ways)
            loaders.assert_same_values(results, *optimized.values(), **ROUNDING)
            expected |= optimized
    return expected


def _expectations_of_layers(model, source):
    loader = "session" if model.proto is None else "cc"
    choices = (True, False) if model.odd_calls and not _mangles_empty_batches(model) else (False,)
    ways = [Way(loader, soft, odd_calls=odd) for soft in (False, True) for odd in choices]
    expected = _first_that_runs(model, source, ways)
    ((plain, results),) = expected.items()
    others = []
    if "grappler" in model.recipe.traits or plain.soft_placement:
        others.append(dataclasses.replace(plain, grappler=True))
    if plain.soft_placement:  # Grappler may remove all that cannot be placed.
        others.append(dataclasses.replace(plain, grappler=True, soft_placement=False))
    if "python_loaders" in model.recipe.traits and model.proto is not None:
        others += [Way("session", plain.soft_placement), Way("v2", soft_placement=True)]
    if "saved_again" in model.recipe.traits and model.proto is not None:
        others.append(Way(_SAVED_AGAIN, soft_placement=True))
    for way in others:
        with contextlib.suppress(NotRunnable, AssertionError):  # Then that way is no judge.
            found = _first_that_runs(model, source, [way])
            loaders.assert_same_values(results[: len(found[way])], found[way], **ROUNDING)
            expected |= found
    return expected


def _mangles_empty_batches(model):
    """A convolution of oneDNN returns an empty input as it is, whatever shape it should have."""
    bodies = [model.graph_def.node, *(each.node_def for each in model.graph_def.library.function)]
    convolves = any(node.op in _CONVOLUTIONS for body in bodies for node in body)
    return _ASKS_FOR_ONEDNN and convolves and "batch_of_one" not in model.recipe.traits


def is_sensitive(model, source, way, results):
    """Whether errors of rounding in the inputs change the original's results beyond the tolerance.

    That happens where a layer rounds a value that lies halfway.
    """
    if model.recipe.layout not in layered.LAYOUTS:
        return False
    dice = np.random.default_rng(0)

    def moved(calls):
        def move(array):
            noise = dice.uniform(-_INPUT_ERROR, _INPUT_ERROR, array.shape)
            return np.float32(array + noise) if array.dtype == np.float32 else array

        return [(asked, tf.nest.map_structure(move, feeds)) for asked, feeds in calls]

    for _ in range(10):
        near = dataclasses.replace(
            model, calls=moved(model.calls), odd_calls=moved(model.odd_calls)
        )
        try:
            loaders.assert_same_values(results, run(near, source, way), **ROUNDING)
        except AssertionError:
            return True
    return False


def is_reassociated(model, source, way, results):
    """Whether Grappler moves the original's rounding by a large constant to another term.

    Later layers can shrink that error to within the tolerance, though not to one of float32.
    """
    if not (way.grappler and "rounding" in model.recipe.traits):
        return False
    plain = run(model, source, dataclasses.replace(way, grappler=False, soft_placement=True))
    try:
        loaders.assert_same_values(plain, results, **_FLOAT32_ERROR)
    except AssertionError:
        return True
    return False


def tolerances(model, way, *, exact):
    """Exact means bit for bit, unless Grappler, XLA or oneDNN may choose other arithmetic."""
    may_reorder = way.grappler or "xla" in model.recipe.traits or _ASKS_FOR_ONEDNN
    return {} if exact and not may_reorder else ROUNDING


def is_steady(model, source, expected):
    """Whether the original goes on giving the results that it gave. It may have a race."""
    deadline = time.monotonic() + _SECONDS_OF_REPEATS
    try:
        for _ in range(2 if model.recipe.layout in layered.LAYOUTS else _REPEATS):  # No effects.
            for way, results in expected.items():
                loaders.assert_same_values(results, run(model, source, way), **ROUNDING)
            if time.monotonic() > deadline:
                break
    except (AssertionError, *FAILURES):
        return False
    return True


def _first_that_runs(model, source, ways):
    for way in ways:
        try:
            return {way: run(model, source, way)}
        except FAILURES as error:
            failure = error
    raise NotRunnable(f"{model.recipe} fails in {ways}") from failure


def _may_hide_impossible_placement(model):
    """Whether a strict run can succeed although some node cannot run where it is placed.

    An If or Case can ignore devices and colocation that a call of the same branch obeys. No
    guarantee covers requests that cannot be met, so such a model is judged with soft placement.
    """
    graph_def = model.graph_def
    inner = [node for function in graph_def.library.function for node in function.node_def]
    is_colocated = any("_class" in node.attr for node in inner)
    has_branches = any(node.op.endswith(("If", "Case")) for node in [*graph_def.node, *inner])
    return has_branches and (is_colocated or "impossible_devices" in model.recipe.traits)

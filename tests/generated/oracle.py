"""Runs a generated model, and then a rewritten one in the same ways."""

import contextlib
import dataclasses
import os
import time

import tensorflow as tf

from tests.generated.scopes import CPUS
from tests.support import loaders

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}
APPROXIMATION = {"rtol": 0.1, "atol": 0.2}  # Errors of 8-bit weights add up over the statements.
FAILURES = (tf.errors.OpError, FileNotFoundError)  # The latter is "v2"'s NotFound.
_ASKS_FOR_ONEDNN = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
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


def run(model, source, way):
    """The results of the model's calls on `source`, a GraphDef or a SavedModel's folder."""
    settings = {"cpus": CPUS, "soft_placement": way.soft_placement, "grappler": way.grappler}
    settings["inlining"] = "inlining" in model.recipe.traits
    if not isinstance(source, tf.compat.v1.GraphDef):
        return loaders.run_saved_model(source, model.calls, way.loader, **settings)
    with loaders.graph_session(source, **settings) as session:
        return [session.run(fetches, feeds) for fetches, feeds in model.calls]


def expectations(model, source):
    """The original's results, by way of running. Placement is strict wherever that works."""
    if model.recipe.layout == "export":  # It runs as it would in production.
        ways = [Way(loader, soft_placement=True, grappler=True) for loader in loaders.LOADERS]
        return {way: _first_that_runs(model, source, [way])[way] for way in ways}
    placements = (True,) if _may_hide_impossible_placement(model) else (False, True)
    expected = _first_that_runs(model, source, [Way(soft_placement=soft) for soft in placements])
    (results,) = expected.values()
    if model.recipe.layout != "graph_def":
        # With a TF1 loop, `tf.saved_model.load` loses control edges of the original already.
        has_cycle = any(node.op == "NextIteration" for node in model.graph_def.node)
        for loader in ("cc",) if has_cycle else ("v2", "cc"):
            loaded = _first_that_runs(model, source, [Way(loader, soft_placement=True)])
            # It can also lose an update of the original, in some runs, and then cannot judge.
            with contextlib.suppress(*([AssertionError] if loader == "v2" else [])):
                loaders.assert_same_values(results, *loaded.values(), **ROUNDING)
                expected |= loaded
    if "grappler" in model.recipe.traits:
        ways = [Way(soft_placement=soft, grappler=True) for soft in placements]
        # Grappler has faults of its own, and cannot judge where it breaks the original.
        with contextlib.suppress(NotRunnable, AssertionError):
            optimized = _first_that_runs(model, source, ways)
            loaders.assert_same_values(results, *optimized.values(), **ROUNDING)
            expected |= optimized
    return expected


def tolerances(model, way, *, exact):
    """Exact means bit for bit, unless Grappler, XLA or oneDNN may choose other arithmetic."""
    may_reorder = way.grappler or "xla" in model.recipe.traits or _ASKS_FOR_ONEDNN
    return {} if exact and not may_reorder else ROUNDING


def is_steady(model, source, expected):
    """Whether the original goes on giving the results that it gave. It may have a race."""
    deadline = time.monotonic() + _SECONDS_OF_REPEATS
    try:
        for _ in range(_REPEATS):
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

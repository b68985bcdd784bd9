"""Runs a generated model, and then a rewritten one in the same ways."""

import dataclasses

import tensorflow as tf

from tests.support import loaders

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}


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
    settings = {"cpus": 3, "soft_placement": way.soft_placement, "grappler": way.grappler}
    if not isinstance(source, tf.compat.v1.GraphDef):
        return loaders.run_saved_model(source, model.calls, way.loader, **settings)
    with loaders.graph_session(source, **settings) as session:
        return [session.run(fetches, feeds) for fetches, feeds in model.calls]


def expectations(model, source):
    """The original's results, by way of running. Placement is strict wherever that works."""
    try:
        way = Way()
        expected = {way: run(model, source, way)}
    except tf.errors.OpError:
        way = Way(soft_placement=True)
        expected = {way: _run_original(model, source, way)}
    results = expected[way]
    if model.recipe.layout != "graph_def":
        for loader in ("v2", "cc"):
            other = Way(loader, soft_placement=True)
            expected[other] = _run_original(model, source, other)
    if "grappler" in model.recipe.traits:
        optimized = Way(soft_placement=True, grappler=True)
        try:
            loaders.assert_same_values(results, run(model, source, optimized), **ROUNDING)
            expected[optimized] = results
        except (tf.errors.OpError, AssertionError):
            pass  # Grappler has faults of its own, and cannot judge where it breaks the original.
    return expected


def assert_same_results(model, expected, rewritten, *, exact):
    """Exact means bit for bit, unless Grappler or XLA may reorder the arithmetic."""
    for way, results in expected.items():
        bitwise = exact and not way.grappler and "xla" not in model.recipe.traits
        actual = run(model, rewritten, way)
        tolerances = {} if bitwise else ROUNDING
        loaders.assert_same_values(results, actual, where=f"{way}, call", **tolerances)


def _run_original(model, source, way):
    try:
        return run(model, source, way)
    except tf.errors.OpError as error:
        raise NotRunnable(f"{model.recipe} fails in {way}") from error

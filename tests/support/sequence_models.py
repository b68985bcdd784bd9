"""Exports recurrent and attention models, and checks their rewrites."""

import contextlib
import importlib
import io
import warnings

import numpy as np

import graphrewrite as gr
from tests.support.loaders import LOADERS, assert_same_results

FEATURES = 6


def keras_version(number):
    return importlib.import_module({2: "tf_keras", 3: "keras"}[number])


def export(keras, inputs, outputs, path, seed=0):
    """Saves a functional model with random weights, none of which is left at 0 or 1."""
    model, random = keras.Model(inputs, outputs), np.random.default_rng(seed)
    model.set_weights(
        [
            random.normal(0, 0.3, old.shape).astype(old.dtype) if old.dtype.kind == "f" else old
            for old in model.get_weights()
        ]
    )
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.export(str(path))
    return path


def sequences(random, batch, length, width=FEATURES):
    """Features in which some steps are all zero, for `Masking`; so is the whole second row."""
    x = random.normal(size=(batch, length, width)).astype(np.float32)
    x[random.random((batch, length)) < 0.3] = 0
    x[1:2] = 0
    return x


def rewritten(source, passes, feeds, *, loaders=LOADERS, atol=2e-5):
    """The model and the report, after checking its answers and that a second run is idle."""
    model = gr.load(source)
    report = gr.run(model, passes)
    assert not [problem for problem in model.check() if problem.severity == "error"]
    result = source.with_name(f"{source.name}.out")
    gr.save(model, result, overwrite=True)
    calls = [("serving_default", feed) for feed in feeds]
    assert_same_results(source, result, calls, loaders=loaders, rtol=1e-4, atol=atol)
    again = gr.run(model.copy(), passes)
    assert not [p.name for p in again.passes if p.changed and p.name in _FUSIONS]
    return model, report


_FUSIONS = {"fuse_rnns", "fuse_attention", "simplify_gelus", "simplify_layer_norms"}


def ops(model):
    return [node.op for graph in model.graphs for node in graph]


def reasons(report, name):
    return {skip.reason for step in report.passes if step.name == name for skip in step.skips}

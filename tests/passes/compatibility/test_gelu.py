import math

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.converters import run_in_tflite
from tests.support.graphs import export, graph_def, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_values, run_graph, run_saved_model

erf, erfc, ROOT = tf.math.erf, tf.math.erfc, math.sqrt(2)
GELUS = {
    "keras_3": tf.nn.gelu,
    "keras_2": lambda x: 0.5 * x * (1 + erf(x / ROOT)),
    "reordered": lambda x: x * erfc(-x / ROOT) * 0.5,
    "cdf_first": lambda x: 0.5 * erfc(x * (-1 / ROOT)) * x,
    "another_scale": lambda x: 0.1 * x * erfc(x * 0.3),
    "scaled_input": lambda x: tf.nn.gelu(x * 2),
    "float16": lambda x: tf.cast(tf.nn.gelu(tf.cast(x, tf.float16)), tf.float32),
}
OTHERS = {
    "erf": erf,
    "erfc": erfc,
    "scaled_up": lambda x: 1e6 * tf.nn.gelu(x - 6.5 - tf.nn.relu(x)),
    "logarithm": lambda x: tf.math.log(-tf.nn.gelu(-tf.abs(x) - 1.1)),
    "squared": lambda x: x * x * erfc(-x) + 1,
    "other_factor": lambda x: tf.tanh(x) * erfc(-x / ROOT),
    "shared": lambda x: (lambda cdf: x * cdf + cdf)(erfc(-x * 0.9)),
    "bfloat16": lambda x: tf.cast(erfc(tf.cast(x, tf.bfloat16)), tf.float32),
}


def test_every_spelling_runs_in_tflite(tmp_path):
    functions = GELUS | OTHERS
    if tf.__version__.startswith("2.15."):  # Its TFLite has no such type.
        del functions["bfloat16"]

    def function(x):  # An offset for each, so that they share no node.
        return {name: f(x + i / 8) for i, (name, f) in enumerate(functions.items())}

    source = export(tmp_path / "in", function, tf.TensorSpec([1, 65]))
    result, _ = rewritten(source, "portable(target='tflite')")
    assert len(list(gr.load(result).graph.find("Erf"))) == len(GELUS)
    inputs = {"x": np.linspace(-6, 6, 65, dtype=np.float32)[None]}
    (expected,), actual = (
        run_saved_model(source, [("serving_default", inputs)]),
        run_in_tflite(result, inputs),
    )
    for name in functions:
        bound = {"float16": 2e-3, "bfloat16": 8e-3}.get(name, 1e-5)
        assert_same_values(expected[name], actual[name], rtol=bound, atol=bound, where=name)


@pytest.mark.parametrize(("dtype", "bound"), [(tf.float32, 1e-6), (tf.float64, 1e-14)])
def test_erf_stays_accurate_near_zero(dtype, bound):
    source = graph_def(lambda: erf(placeholder("x", dtype, [None]), name="y"))
    model = gr.from_proto(gr.rewrite(source, "portable(target='tflite')"))
    assert not nodes_of(model, "Erf")
    x = np.geomspace(1e-20, 30, 400).astype(dtype.as_numpy_dtype) * np.resize([1, -1], 400)
    actual = run_graph(model.to_proto(), "y:0", {"x:0": x})
    np.testing.assert_allclose(actual, list(map(math.erf, x)), rtol=bound)

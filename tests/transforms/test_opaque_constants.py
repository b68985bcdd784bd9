import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from tests.support.converters import run_in_onnx, run_in_tflite
from tests.support.folding import random
from tests.support.graphs import export, nodes_of, rewritten
from tests.support.loaders import assert_same_results, run_graph, run_saved_model
from tests.support.verifying import graph_def, placeholder

X = np.float32([41, 82, 164, 1.7e9, np.inf, -2])
CALLS = [("serving_default", {"x": X})]


def function(python_function):
    return tf.function(python_function, autograph=False)


def hidden(folder):
    return [n for n in nodes_of(gr.load(folder), "Identity") if n.attrs.get(KEPT_BY_GRAPPLER)]


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """Each output changes if Grappler takes the variables for constants."""
    values = {"step": 41.0, "mean": 1.7e9, "half": 0.5, "zero": 0.0, "huge": 1e30, "slope": 2.5}
    v = {name: tf.Variable(value) for name, value in values.items()}

    def outputs(x):
        def body(i, y):
            return i + 1, tf.floor(y / v["step"])

        return {
            "bucket": tf.floor(x / v["step"]),
            "derived": tf.floor((x + 0.0) / tf.abs(-v["step"])),
            "centred": (x - v["mean"]) + v["half"],
            "across_calls": function(lambda y: y + v["half"])(function(lambda y: y - v["mean"])(x)),
            "in_a_loop": tf.while_loop(lambda i, _: i < 1, body, [0, x])[1],
            "in_a_branch": tf.cond(x[0] > 0, lambda: tf.floor(x / v["step"]), lambda: x),
            "overflow": tf.abs(x) * 1e-30 * v["huge"] * v["huge"] * 1e-30 < np.inf,
            "nan": x * v["zero"],
            "slope": tf.maximum(x, v["slope"] * x),
            "literal": tf.floor(-x / -41.0),
        }

    folder = tmp_path_factory.mktemp("sensitive") / "before"
    return export(folder, outputs, tf.TensorSpec([None], name="x"), v=v)


@pytest.mark.parametrize("passes", ["freeze_variables", "serve", "portable"])
def test_every_loader_computes_what_it_did_with_variables(sensitive, passes):
    after, _ = rewritten(sensitive, passes, passes)
    assert_same_results(sensitive, after, CALLS)


def test_grappler_still_needs_this():
    message = graph_def(lambda: tf.floor(placeholder(shape=[]) / 41.0))
    assert run_graph(message, "y:0", {"x:0": 41}) == 0


def test_an_ordinary_network_has_nothing_to_hide(tmp_path):
    w, b, scale = (tf.Variable(random(*shape)) for shape in ((4, 4), (4,), (1, 4)))

    def network(x):
        return tf.nn.relu(tf.nn.bias_add(x @ w, b) * scale + b) + x

    before = export(tmp_path / "before", network, tf.TensorSpec([None, 4]), v=[w, b, scale])
    assert not hidden(rewritten(before, "serve")[0])


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize(
    ("module", "run"), [("tf2onnx", run_in_onnx), ("tensorflow", run_in_tflite)]
)
def test_converters_take_a_hidden_constant(tmp_path, module, run):
    pytest.importorskip(module)
    step = tf.Variable([3.0, 7.0])
    spec = tf.TensorSpec([2], name="x")
    after, _ = rewritten(
        export(tmp_path / "in", lambda x: {"y": x / step}, spec, v=step), "portable"
    )
    (expected,) = run_saved_model(after, [("serving_default", {"x": X[:2]})])
    assert hidden(after)
    np.testing.assert_allclose(run(after, {"x": X[:2]})["y"], expected["y"], rtol=1e-6)

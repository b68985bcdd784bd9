"""A loader that fails on A, or gets it wrong, is no judge of B."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export

SPEC = tf.TensorSpec([None], tf.int32, name="x")
KEYS = np.arange(-200, 200, dtype=np.int32)


def lookup(path, values, *, anonymous):
    """The Session loader leaves an anonymous table empty."""
    table = tf.lookup.experimental.MutableHashTable(
        tf.int32, tf.float32, 0.0, experimental_is_anonymous=anonymous
    )
    table.insert(KEYS, np.float32(values))
    return export(path, {"s": (lambda x: {"y": table.lookup(x)}, SPEC)}, table=table)


def like(a, b):
    """TensorFlow numbers its tensors, and the numbers are of no interest here."""
    return gr.verify(a, b, shared=True)


@pytest.fixture(scope="module")
def anonymous(tmp_path_factory):
    return lookup(tmp_path_factory.mktemp("anonymous") / "a", KEYS, anonymous=True)


def test_b_may_mend_what_a_loader_gets_wrong(anonymous, tmp_path):
    result = like(anonymous, lookup(tmp_path / "b", KEYS, anonymous=False))
    assert result, str(result)
    assert len(result.comparisons) == 2
    assert "through the Session loader is not what tf.saved_model.load gives" in str(result)


def test_b_may_keep_the_fault_in_that_loader(anonymous):
    result = gr.verify(anonymous, anonymous)
    assert result
    assert "and neither is B's" in str(result)


def test_b_may_not_spread_the_fault(anonymous, tmp_path):
    assert like(anonymous, lookup(tmp_path / "b", 0 * KEYS, anonymous=False)).outcome == "different"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A model that only `tf.saved_model.load` runs, and the same in a form that all loaders run."""
    if "experimental_skip_saver" not in tf.saved_model.SaveOptions.__slots__:
        pytest.skip("This TensorFlow always writes a saver")
    folder = tmp_path_factory.mktemp("exports")
    kernel = np.random.default_rng(0).standard_normal((4, 2)).astype(np.float32)
    spec = tf.TensorSpec([None, 4], name="x")
    for name, options in (("a", {"experimental_skip_saver": True}), ("b", {})):
        module = tf.Module()
        module.kernel = tf.Variable(kernel)
        serve = tf.function(lambda x, m=module: {"y": x @ m.kernel}, input_signature=[spec])
        tf.saved_model.save(module, folder / name, serve, tf.saved_model.SaveOptions(**options))
    return folder / "a", folder / "b"


def test_a_loader_that_runs_only_b_is_compared_with_the_one_that_runs_a(exports):
    a, b = exports
    result = like(a, b)
    assert result, str(result)
    assert [each.loader for each in result.comparisons] == ["Session", "tf.saved_model.load"]

    model = gr.load(b)
    [x] = model.signatures["serving_default"].inputs["x"].values
    x.redirect(model.graph.add("Neg", [x]).outputs[0])
    assert like(a, model).outcome == "different"


def test_b_has_to_run_wherever_a_does(exports):
    a, b = exports
    assert like(b, a).differences[0].startswith("Only B fails")


def test_methods_that_b_lacks_are_named(tmp_path):
    spec = tf.TensorSpec([None], name="x")
    halve = tf.function(lambda x: x / 2, input_signature=[spec], autograph=False)
    a = export(tmp_path / "a", {"serve": (lambda x: 2 * x, spec)}, halve=halve)
    result = gr.verify(a, export(tmp_path / "b", {"serve": (lambda x: 2 * x, spec)}))
    assert result
    assert result.notes == ("B lacks methods of A's loaded object, which were not compared: halve",)
    assert not gr.verify(a, a).notes


def test_a_loader_that_only_optimizes_differently_keeps_its_answers(tmp_path):
    """Grappler cancels the two constants in one loader, and in the other rounds a term by them."""
    bias = np.float32([0.25, 0.5, 0.75])

    def model(name, large):
        def serve(x):
            factor = tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1) * bias
            return (x * factor + (bias - tf.reduce_mean(x) * factor) + large) - large

        return export(tmp_path / name, {"serve": (serve, tf.TensorSpec([None, 3], name="x"))})

    a = model("a", 12582912.0)
    assert gr.verify(a, a)
    result = gr.verify(a, model("b", 0.0))
    assert result.outcome == "different"
    assert any("how each loader optimizes" in note for note in result.notes), str(result)

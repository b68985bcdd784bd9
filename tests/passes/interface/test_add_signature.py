import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from tests.support import saving_ways as ways
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model


def assert_answers(path, key, inputs, expected):
    for loader in LOADERS:
        (actual,) = run_saved_model(path, [(key, inputs)], loader)
        assert_same_values(expected, actual, rtol=1e-5, atol=1e-6, where=loader)


@pytest.mark.parametrize("has_saver", [True, False])
@pytest.mark.parametrize("passes", ["add_signature", "prune,add_signature,serve"])
def test_a_call_with_every_kind_of_state_becomes_a_signature(cli, tmp_path, has_saver, passes):
    root = tf.Module()
    root.state, function = ways.build(ways.STATES, tmp_path)
    root.__call__ = tf.function(lambda x: function(x), [ways.SPEC], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_skip_saver=not has_saver)
    tf.saved_model.save(root, str(source := tmp_path / "in"), {}, options)

    status, _, error = cli("rewrite", source, tmp_path / "out", "--passes=serve")
    assert status == 3 and "add_signature" in error
    assert cli("rewrite", source, tmp_path / "out", f"--passes={passes}")[0] == 0
    assert_answers(
        tmp_path / "out", "serving_default", {"x": ways.X}, {"output_0": function(ways.X).numpy()}
    )


def test_shapes_choose_among_traces(tmp_path):
    root = tf.Module()
    root.part = tf.Module()
    root.part.f = tf.function(lambda a, b: {"sum": a + b, "parts": [a, -b]}, autograph=False)
    for shape in ([2], [None, 4]):
        root.part.f.get_concrete_function(tf.TensorSpec(shape), tf.TensorSpec([]))
    tf.saved_model.save(root, str(tmp_path / "in"), {})

    with pytest.raises(
        gr.UsageError, match=r"(?s)2 traces.*`shapes`.*a: float32\[\?,4\], b: float32\[\]"
    ):
        gr.run(gr.load(tmp_path / "in"), "add_signature(function='part.f')")
    with pytest.raises(gr.UsageError, match=r"part\.f"):
        gr.run(gr.load(tmp_path / "in"), "add_signature")
    model = gr.load(tmp_path / "in")
    gr.run(model, "add_signature(function='part.f', key='rows', shapes={'a': [None, 4]})")
    gr.save(model, tmp_path / "out")
    expected = {"sum": ways.X + 1, "parts_0": ways.X, "parts_1": np.float32(-1)}
    assert_answers(tmp_path / "out", "rows", {"a": ways.X, "b": 1}, expected)


def test_a_keras_2_model_is_called_for_inference(tmp_path):
    layers = [tf_keras.Input((4,)), tf_keras.layers.Dense(8), tf_keras.layers.Dropout(0.5)]
    (keras_model := tf_keras.Sequential(layers)).save(str(tmp_path / "in"), signatures={})
    model = gr.load(tmp_path / "in")
    gr.run(model, "add_signature")
    gr.save(model, tmp_path / "out")

    (key,) = model.signatures["serving_default"].inputs
    expected = {"output_0": keras_model(ways.X).numpy()}
    assert_answers(tmp_path / "out", "serving_default", {key: ways.X}, expected)

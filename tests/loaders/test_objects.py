import gc
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from tests.support.verifying import graph, placeholder

v1 = tf.compat.v1
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
ROWS = tf.TensorSpec((None, 3), name="x")


def only(outputs):
    [value] = outputs.values()
    return value.numpy()


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_keras_model_is_served_and_called_without_leaving_files(
    library, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x = library.Input((3,), name="x")
    hidden = library.layers.Dropout(0.5)(library.layers.Dense(300)(x))
    trained = library.Model(x, library.layers.Dense(2)(hidden))

    model = gr.from_object(trained)
    gr.run(model, "serve")
    predict = model.to_callable()

    del model
    gc.collect()
    assert not list(tmp_path.glob("graphrewrite-*"))
    np.testing.assert_allclose(only(predict(x=X.tolist())), trained(X), atol=1e-5)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_input_specs_are_for_a_model_that_is_subclassed(library):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(2)

        def call(self, inputs):
            return {"y": self.dense(inputs["a"] - inputs["b"])}

    net, specs = Net(), {key: tf.TensorSpec((None, 3), name=key) for key in "ab"}
    with pytest.raises(gr.UsageError, match="no weights yet"):
        gr.from_object(net, [specs])
    expected = net({"a": X, "b": -X})["y"]
    result = gr.from_object(net, [specs]).to_callable()(a=X, b=-X)
    np.testing.assert_allclose(result["y"], expected, atol=1e-6)


def test_a_function_brings_its_variables_and_tables_as_they_are_now():
    weights = tf.Variable([1.0, 2.0])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["b"], [1]), 0)
    function = tf.function(lambda word: tf.gather(weights, table.lookup(word)), autograph=False)
    with pytest.raises(gr.UsageError, match="Give input_signature"):
        gr.from_object(function)
    model = gr.from_object(function, [tf.TensorSpec((None,), tf.string)])
    weights.assign([0.0, 0.0])
    assert only(model.to_callable()(word=["b", "other"])).tolist() == [2, 1]


def test_the_functions_of_a_module_become_signatures(tmp_path):
    class Scaler(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(2.0)

        @tf.function(input_signature=[ROWS], autograph=False)
        def undo(self, x):
            return x / self.scale

        def __call__(self, x):
            return x * self.scale

    assert list(gr.from_object(Scaler()).signatures) == ["serving_default"]
    model = gr.from_object(Scaler(), [ROWS])
    gr.save(model, tmp_path / "model")
    for each in (model, gr.from_object(tf.saved_model.load(tmp_path / "model"))):
        np.testing.assert_array_equal(only(each.to_callable()(x=X)), X * 2)
        np.testing.assert_array_equal(only(each.to_callable("undo")(x=X)), X / 2)


@pytest.mark.parametrize(
    ("obj", "specs", "error", "message"),
    [
        ("a/path", None, gr.UsageError, "not a str"),
        (tf.Module(), None, gr.UsageError, "no tf.function with an input signature"),
        (tf.Module(), [ROWS], gr.UsageError, "Pass the function itself"),
        (
            tf.function(lambda x: x @ x, autograph=False),
            [tf.TensorSpec((2, 3))],
            gr.ModelError,
            "Dimensions",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused(obj, specs, error, message):
    with pytest.raises(error, match=message):
        gr.from_object(obj, specs)


def test_a_bare_graph_is_callable_and_a_wrong_call_names_the_keys():
    model = graph(lambda: -placeholder())
    negate = model.to_callable()
    np.testing.assert_array_equal(negate(x=X.astype(np.float64))["y"], -X)
    np.testing.assert_array_equal(tf.function(lambda x: negate(x=x)["y"], autograph=False)(X), -X)
    for call in (lambda: negate(X), lambda: negate(z=X), negate):
        with pytest.raises(gr.UsageError, match="It takes 'x'"):
            call()
    with pytest.raises(gr.UsageError, match="It has 'serving_default'"):
        model.to_callable("other")


def test_a_sparse_input_is_given_whole(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.sparse_placeholder(tf.float32, (None, 3))
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"ids": ids}, {"y": tf.sparse.to_dense(ids)}
        )
    result = gr.load(tmp_path / "m").to_callable()(ids=tf.sparse.from_dense(X))
    np.testing.assert_array_equal(result["y"], X)

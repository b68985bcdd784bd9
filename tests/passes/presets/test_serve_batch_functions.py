import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, nodes_of, rewritten
from tests.support.loaders import assert_same_results
from tests.support.sequence_models import keras_version

RANDOM = np.random.default_rng(0)
WIDTH = 160
CALLS = [("serving_default", {"x": RANDOM.normal(size=(n, WIDTH))}) for n in (1, 3)]


def batched(body, spec):
    """Pads each batch to four rows, so the function sees other sizes than its caller."""
    function = tf.function(body, autograph=False).get_concrete_function(spec)

    def call(x):
        return tf.raw_ops.BatchFunction(
            in_tensors=[x],
            captured_tensors=function.captured_inputs,
            f=function,
            Tout=[tf.float32],
            num_batch_threads=1,
            max_batch_size=4,
            allowed_batch_sizes=[4],
            batch_timeout_micros=100,
        )[0]

    return call


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    keras = keras_version(2)
    layers = [keras.layers.Dense(WIDTH), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    model = keras.Sequential([keras.Input([WIDTH]), *layers])
    model.set_weights([RANDOM.uniform(0.1, 1, w.shape) for w in model.get_weights()])
    spec = tf.TensorSpec([None, WIDTH], name="x")
    return export(tmp_path_factory.mktemp("m") / "m", batched(model, spec), spec, model=model)


def test_weights_are_frozen_folded_and_stored(network):
    target, _ = rewritten(network, "serve")

    assert_same_results(network, target, CALLS, rtol=1e-4, atol=1e-4)
    model = gr.load(target)
    assert nodes_of(model, "BatchFunction")
    assert not nodes_of(model, "Rsqrt") + nodes_of(model, "Mul")
    assert [variable.shape for variable in model.variables.values()] == [(WIDTH, WIDTH)]


@pytest.mark.parametrize("passes", ["compress_weights", "serve,compress_weights"])
def test_weights_are_compressed(network, passes):
    target, _ = rewritten(network, passes, name=passes)

    assert_same_results(network, target, CALLS, rtol=0.05, atol=0.2)
    assert sum(p.stat().st_size for p in target.rglob("*.*")) < 2 * WIDTH**2


def test_a_second_serve_changes_nothing(network):
    model = gr.load(network)
    gr.run(model, "serve")

    assert not gr.run(model, "serve").changed


def test_the_callers_batch_size_is_not_the_functions(tmp_path):
    w = tf.Variable(np.float32(RANDOM.normal(size=WIDTH)))
    body = batched(lambda x: x * w * tf.cast(tf.shape(x)[0], "float32"), tf.TensorSpec(None))
    source = export(tmp_path / "m", body, tf.TensorSpec([3, WIDTH], name="x"), w=w)

    assert_same_results(source, rewritten(source, "serve")[0], CALLS[1:], rtol=1e-5)

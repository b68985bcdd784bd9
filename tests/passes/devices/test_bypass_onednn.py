import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.sequence_models import export, keras_version, rewritten

FEEDS = [{"x": np.random.default_rng(0).normal(size=(rows, 8, 8, 3))} for rows in (1, 3)]
KERNELS = """
import sys, numpy as np, tensorflow.compat.v1 as tf
for folder in sys.argv[1:]:
    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
        fetches = [info.name for info in signature.outputs.values()]
        feeds, trace = {signature.inputs["x"].name: np.ones((1, 8, 8, 3))}, tf.RunMetadata()
        session.run(fetches, feeds, tf.RunOptions(trace_level=1), trace)
        labels = [n.timeline_label for d in trace.step_stats.dev_stats for n in d.node_stats]
        print(sum("Conv2D(" in label and "_Mkl" not in label for label in labels))
"""


def residual_network(version, folder):
    keras = keras_version(version)
    layers, x = keras.layers, keras.Input((8, 8, 3), name="x")
    y = layers.Conv2D(4, 3, padding="same", activation="relu", bias_initializer="ones")(x)
    z = layers.DepthwiseConv2D(3, padding="same", activation="swish", bias_initializer="ones")(y)
    y = layers.ReLU()(layers.Conv2D(4, 3, padding="same", bias_initializer="ones")(z) + y)
    y = layers.Dense(2, activation="softmax")(layers.GlobalAveragePooling2D()(y))
    return export(keras, x, y, folder / "model")


@pytest.mark.parametrize("version", [2, 3])
def test_layers_move_into_one_function(version, tmp_path):
    source = residual_network(version, tmp_path)

    model, _ = rewritten(source, "serve(device='CPU'),bypass_onednn", FEEDS)

    assert not list(model.graph.find("Conv2D", "DepthwiseConv2dNative", "MatMul"))


def test_onednn_leaves_that_function_alone(tmp_path):
    source = residual_network(2, tmp_path)
    rewritten(source, "serve(device='CPU'),bypass_onednn", FEEDS[:1], loaders=["session"])
    command = [sys.executable, "-c", KERNELS, f"{source}.out"]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}

    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert done.stdout.split() == ["2"]

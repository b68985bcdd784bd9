"""What the workaround must leave alone. `tests/passes/test_onednn.py` has what it is for."""

import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from tests.support.graphs import export, nodes_of


@pytest.mark.parametrize(("device", "batch_norms"), [(None, 1), ("CPU", 0)])
def test_a_layer_norm_of_keras_2_after_a_bias_can_still_be_fused(tmp_path, device, batch_norms):
    layers = [
        tf_keras.layers.Dense(8, bias_initializer="ones"),
        tf_keras.layers.LayerNormalization(),
    ]
    network = tf_keras.Sequential([tf_keras.Input([8]), *layers])
    model = gr.load(
        export(tmp_path, lambda x: network(x), tf.TensorSpec([None, 8]), network=network)
    )

    gr.run(model, gr.passes.Serve(device=device))

    assert len(nodes_of(model, "FusedBatchNormV3")) == batch_norms
    assert not any("_grappler_do_not_remove" in n.attrs for n in nodes_of(model, "Identity"))

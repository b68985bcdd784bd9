import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.support.loaders import assert_same_results
from tests.support.tf1 import v1


def test_a_new_name_that_differs_only_in_case_does_not_displace_an_output(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], name="x")
        y = tf.identity(-x, name="out")
        v1.saved_model.simple_save(session, str(tmp_path / "before"), {"x": x}, {"y": y})
    model = gr.load(tmp_path / "before")
    model.graph["Neg"].name = "Out"
    gr.save(model, tmp_path / "after")

    calls = [("serving_default", {"x": np.ones(2)})]
    assert_same_results(tmp_path / "before", tmp_path / "after", calls)
    assert "Out" in model.graph

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import rewritten
from tests.support.loaders import assert_same_results
from tests.support.tf1 import export_v1, v1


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


def slowly(value):
    matrix = tf.fill([400, 400], value[0] * 0)
    for _ in range(8):
        matrix @= matrix
    return value + matrix[0, 0]


def call_after_update(x):
    state = tf.compat.v1.get_variable("state", initializer=[0.0, 0.0], use_resource=True)
    updated = state.assign(slowly(x))._read_variable_op()
    unread = tf.identity(updated)
    with tf.control_dependencies([updated]):
        return {"main": tf.function(lambda unread: state + 0)(unread)}


def read_after_call(x):
    state = tf.compat.v1.get_variable("state", initializer=[0.0, 0.0], use_resource=True)

    def update(x):
        state.assign(slowly(x))
        return x * 0

    zeros = tf.function(update)(x)
    copied = tf.identity(zeros)
    with tf.control_dependencies([zeros]):
        return {"main": tf.function(lambda unread: state + 0)(copied)}


@pytest.mark.parametrize("build", [call_after_update, read_after_call])
def test_a_control_edge_beside_a_data_edge_still_orders_a_call(build, tmp_path):
    source = export_v1(tmp_path / "export", build)
    result, report = rewritten(source, "remove_identities")
    assert report.changed
    assert_same_results(source, result, [("main", {"x": [step, 7]}) for step in range(3)])


def test_the_op_constructor_drops_a_control_edge_beside_a_data_edge():
    with tf.Graph().as_default():
        operand = tf.constant(1.0)
        with tf.control_dependencies([operand]):
            assert not tf.function(tf.square)(operand).op.control_inputs

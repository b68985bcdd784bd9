import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.errors import UsageError
from tests.support.graphs import export, model_of, placeholder
from tests.support.interface_models import (
    FEEDS,
    A,
    B,
    W,
    assert_answers,
    assert_object_intact,
    edit,
    results,
)
from tests.support.loaders import LOADERS, run_graph, run_saved_model

v1 = tf.compat.v1


FREE = "set_input_shapes(shapes={'a': [None, 4], 'b': [-1, 4]})"
THREE = {"a": np.float32([*A, A[0]]), "b": np.float32([*B, B[1]])}


def output_dims(folder, key="y"):
    """The shape of an output as each face of the file has it."""
    function = tf.saved_model.load(str(folder)).signatures["serving_default"]
    stored = gr.load(folder).signatures["serving_default"].outputs[key].shape.dims
    return [list(stored), function.structured_outputs[key].shape.as_list()]


def test_a_freed_batch_takes_any_size(source, out):
    _, warnings = edit(source, FREE, out)
    assert not warnings
    assert_answers(out, {**THREE, "flag": True}, results(**THREE), loaders=LOADERS)
    assert output_dims(out) == [[None, 3]] * 2


def test_a_pinned_batch_shows_in_the_outputs_and_is_enforced(source, out):
    edit(source, f"{FREE},set_input_shapes(shapes={{'a': [3, 4], 'b': [3, 4]}})", out)
    assert_answers(out, {**THREE, "flag": False}, results(**THREE, flag=False))
    assert output_dims(out) == [[3, 3]] * 2
    with pytest.raises(ValueError, match="Cannot feed"):
        run_saved_model(out, [("serving_default", FEEDS)])


def test_methods_keep_their_shapes(tf2, out):
    edit(tf2, FREE, out)
    loaded = assert_object_intact(out)
    assert loaded.layer.concrete_functions[0].outputs[0].shape == [2, 3]


def test_the_same_shape_again_changes_nothing(source):
    assert [entry.changed for entry in gr.run(gr.load(source), f"{FREE},{FREE}").passes] == [
        True,
        False,
    ]


def test_recorded_shapes_of_a_graph_follow():
    with tf.Graph().as_default() as graph:
        tf.raw_ops.Shape(input=tf.nn.relu(placeholder("x", shape=[128, 2]), "relu"), name="y")
    model = gr.from_proto(graph.as_graph_def(add_shapes=True))
    gr.run(model, "set_input_shapes(shapes={'x': [None, 2]})")
    assert model.graph.value("relu").shape.dims == (None, 2)
    assert run_graph(model.to_proto(), "y:0", {"x:0": np.ones((3, 2))}).tolist() == [3, 2]


def test_a_shape_that_an_op_rejects_is_refused(source):
    with pytest.raises(UsageError, match=r"MatMul.*does not fit"):
        gr.run(gr.load(source), "set_input_shapes(shapes={'a': [2, 5], 'b': [2, 5]})")


def test_a_branch_that_rejects_the_shape_only_warns(tmp_path, out):
    def f(x):
        return {"y": tf.cond(tf.size(x) > 1, lambda: x[1], lambda: x[0])}

    source = export(tmp_path / "in", f, tf.TensorSpec([None], name="x"))
    assert "takes that branch" in edit(source, "set_input_shapes(shapes={'x': [1]})", out)[1]
    assert_answers(out, {"x": [7]}, {"y": np.float32(7)})


def test_a_training_graph_is_no_obstacle():
    def build():
        x, w = placeholder("x", shape=[2, 4]), v1.Variable(W, use_resource=False)
        loss = tf.reduce_sum(tf.matmul(x, w, name="y"))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss)

    model = model_of(build)
    gr.run(model, "set_input_shapes(shapes={'x': [None, 4]})")
    assert model.inputs[0].shape.dims == (None, 4)


def test_a_sparse_or_ragged_output_forgets_the_old_size(tmp_path, out):
    def f(x):
        return {
            "sparse": tf.SparseTensor(
                tf.where(x > 0), tf.gather_nd(x, tf.where(x > 0)), tf.shape(x, tf.int64)
            ),
            "ragged": tf.RaggedTensor.from_row_splits(x, [0, tf.shape(x)[0]]),
        }

    source = export(tmp_path / "in", f, tf.TensorSpec([2, 3], name="x"))
    edit(source, "set_input_shapes(shapes={'x': [None, None]})", out)
    found = tf.saved_model.load(out).signatures["serving_default"](x=tf.ones([4, 5]))
    assert found["sparse"].shape == [4, 5]
    assert found["ragged"].to_tensor().shape == [1, 4, 5]

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, model_of, nodes_of, placeholder
from tests.support.loaders import run_graph
from tests.support.verifying import graph_def, worker  # noqa: F401

raw = tf.raw_ops


def array(size=3, **options):
    return tf.TensorArray(tf.float32, size, **options)


def pushed(x):
    empty = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.float32)
    one = raw.TensorListPushBack(input_handle=empty, tensor=x)
    two = raw.TensorListPushBack(input_handle=one, tensor=x * 2)
    return raw.TensorListPopBack(input_handle=two, element_shape=-1, element_dtype=tf.float32)[1]


# Each takes x of the shape [3, 2].
STATIC = {
    "concat": lambda x: array(2).write(0, x * 2).write(1, x + 1).concat(),
    "with_a_gap": lambda x: array().write(2, x).write(0, -x).stack(),
    "overwritten": lambda x: array().unstack(x).write(1, x[0] * 3).gather([1, 2, 1]),
    "scattered": lambda x: array().scatter([2, 0, 1], x).stack(),
    "split": lambda x: array(2).split(x, np.array([1, 2], np.int64)).read(1),
    "grown": lambda x: array(0, dynamic_size=True).write(0, x).write(1, x * x).stack(),
    "chained": lambda x: array(1).write(0, array().unstack(x).read(2)).stack(),
    "popped": pushed,
}


def list_ops(model):
    return [node.op for graph in model.graphs for node in graph if "TensorList" in node.op]


def test_lists_with_known_indices_become_plain_ops(tmp_path):
    def function(x):
        return {name: build(x) for name, build in STATIC.items()}

    source = export(tmp_path / "in", function, tf.TensorSpec([3, 2]))
    assert not list_ops(assert_pass_contract(source, "lower_tensor_lists,prune"))


def test_a_list_of_rows_keeps_those_beyond_a_declared_batch_of_one():
    def build():
        rows = raw.TensorListFromTensor(tensor=placeholder("x", shape=[1, 2]), element_shape=[2])
        raw.TensorListStack(
            input_handle=rows, element_shape=[2], element_dtype=tf.float32, name="y"
        )

    gr.run(model := model_of(build, outputs="y"), "lower_tensor_lists")
    model.graph["x"].attrs["shape"] = gr.Shape()  # Python checks it, and TF Serving does not.

    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(run_graph(model.to_proto(), "y:0", {"x:0": x}), x)


def scanned(x, emit):
    """A loop that reads one list and fills another, as an RNN does."""
    rows = array(element_shape=[None, 2]).unstack(x)
    _, filled = tf.while_loop(
        lambda i, _: i < 3,
        lambda i, out: (i + 1, out.write(i, emit(i, rows.read(i)))),
        (0, array(infer_shape=False)),
    )
    return filled


def reserved_shapes(build, shape):
    source = graph_def(lambda: build(placeholder("x", shape=shape)))
    model = assert_pass_contract(source, "prune,lower_tensor_lists", outputs="y")
    return [n.inputs[0].constant.numpy().tolist() for n in nodes_of(model, "TensorListReserve")]


def test_a_known_shape_reaches_each_list_in_a_chain():
    def build(x):
        doubled = scanned(x, lambda i, row: row * 2).stack()
        return scanned(doubled, lambda i, row: row @ np.ones([2, 5], np.float32)).stack()

    assert reserved_shapes(build, [3, 4, 2]) == [[4, 2], [4, 5]]
    assert reserved_shapes(build, [3, None, 2]) == [-1, -1]


def test_a_list_whose_elements_differ_in_shape_stays():
    assert reserved_shapes(lambda x: scanned(x, lambda i, row: row[:i]).read(2), [3, 4, 2]) == [-1]


def test_a_list_that_an_unknown_op_touches_stays():
    def build():
        filled = scanned(placeholder("x", shape=[3, 4, 2]), lambda i, row: row)
        return raw.TensorListLength(input_handle=raw.ZerosLike(x=filled.flow))

    model = gr.from_proto(graph_def(build), outputs="y")
    gr.run(model, "prune,lower_tensor_lists")
    assert nodes_of(model, "TensorListReserve")[0].inputs[0].constant.numpy() == -1

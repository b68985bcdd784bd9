"""The ops of jax2tf's exports from before XlaCallModule. They need no jaxlib."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as data

import graphrewrite as gr
from tests.support.loaders import assert_same_values, run_graph
from tests.support.stablehlo import opened


def scalars(function, *dtypes):
    specs = [tf.TensorSpec([], dtype) for dtype in dtypes or [tf.float32] * 2]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def products(x):
    numbers = data.DotDimensionNumbers(
        lhs_batch_dimensions=[0],
        rhs_batch_dimensions=[0],
        lhs_contracting_dimensions=[1],
        rhs_contracting_dimensions=[1],
    )
    small = tf.cast(x * 9, tf.int8)
    return xla.dot_general(x, x, numbers), xla.dot_general(
        small, small, numbers, preferred_element_type=tf.int32, use_v2=True
    )


def convolutions(x):
    numbers = data.ConvolutionDimensionNumbers(
        input_feature_dimension=2,
        input_spatial_dimensions=[1],
        kernel_input_feature_dimension=1,
        kernel_output_feature_dimension=2,
        kernel_spatial_dimensions=[0],
        output_feature_dimension=1,
        output_spatial_dimensions=[2],
    )
    w = np.arange(24, dtype="f").reshape(3, 2, 4) / 9
    return [xla.conv(x, w, [2], [[1, 2]], [2], [1], numbers, 2, use_v2=v2) for v2 in (False, True)]


def indexing(x):
    indices, batch = tf.cast(x[0, :, :1] * 4, tf.int32), tf.shape(x)[0]
    numbers = data.GatherDimensionNumbers(
        offset_dims=[0, 2], collapsed_slice_dims=[1], start_index_map=[1], index_vector_dim=1
    )
    taken = xla.gather(x, indices, numbers, tf.stack([batch, 1, 4]))
    numbers = data.ScatterDimensionNumbers(
        update_window_dims=[0, 2],
        inserted_window_dims=[1],
        scatter_dims_to_operand_dims=[1],
        index_vector_dim=1,
    )
    return taken, xla.scatter(x, indices, x, scalars(tf.add), numbers)


def slices(x):
    starts = tf.stack([0, tf.cast(x[0, 0, 0] * 9, tf.int32), 7])
    part = xla.dynamic_slice(x, starts, tf.stack([tf.shape(x)[0], 2, 3]))
    updated = xla.dynamic_update_slice(x, -x[:, :2, :3], starts)
    return part, updated, xla.pad(x, 2.0, [0, 1, -1], [1, 0, 2], [0, 2, 0])


def reductions(x):
    def first_greatest(a, i, b, j):
        takes_a = (a > b) | tf.not_equal(a, a)
        return tf.where(takes_a, a, b), tf.where(takes_a | (tf.equal(a, b) & (i < j)), i, j)

    index = tf.broadcast_to(tf.range(4), tf.shape(x))
    reducer = scalars(first_greatest, *[tf.float32, tf.int32] * 2)
    maximum, window = scalars(tf.maximum), [1, 2, 2]
    pooled = xla.reduce_window(x, -np.inf, maximum, window, window)
    select, add = scalars(tf.greater_equal), scalars(tf.add)
    return (
        xla.reduce(x, 0.0, [0, 2], add),
        *xla.variadic_reduce([x, index], [tf.constant(-np.inf), tf.constant(0)], [2], reducer),
        pooled,
        xla.select_and_scatter(x, window, window, [[0, 0]] * 3, x[:, :3, :2], 0.0, select, add),
    )


def sorts(x):
    comparator = scalars(lambda a, b, *_: tf.abs(a) > tf.abs(b), *[tf.float32] * 4)
    return (
        xla.sort(x),
        *xla.key_value_sort(x, -x),
        *xla.variadic_sort([x, -x], 1, comparator, True),
    )


@pytest.mark.parametrize("build", [products, convolutions, indexing, slices, reductions, sorts])
def test_the_translation_gives_the_results_of_xla(build):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 6, 4], name="x")
        fetches = [y.name for y in tf.function(build, jit_compile=True, autograph=False)(x)]
    model = opened(graph.as_graph_def(), fetches, "open_xla_modules,strip_xla")
    feeds = {"x:0": np.random.default_rng(0).normal(size=[3, 6, 4])}
    expected, actual = (
        run_graph(g, fetches, feeds) for g in (graph.as_graph_def(), model.to_proto())
    )
    assert_same_values(expected, actual, rtol=1e-5, atol=1e-5)


def test_an_op_with_wrong_dimension_numbers_stays():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 2], name="x")
        y = xla.dot_general(x, x, data.DotDimensionNumbers())
    model = gr.from_proto(graph.as_graph_def(), outputs=[y.name])
    numbers = data.DotDimensionNumbers(lhs_batch_dimensions=[5])
    model.graph[y.op.name].attrs["dimension_numbers"] = numbers.SerializeToString()
    (entry,) = gr.run(model, "open_xla_modules").passes
    assert "do not fit" in entry.skips[0].reason and not entry.changed

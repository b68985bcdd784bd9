"""What `portable` lowers arrives in the targets' own runtimes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.converters import run_in_onnx, run_in_tflite
from tests.support.graphs import export, graph_def, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_results, assert_same_values, run_saved_model

RANDOM = np.random.default_rng(0)


def uniform(*shape):
    return RANDOM.uniform(size=shape).astype(np.float32)


@pytest.mark.parametrize("target", [None, "tflite"])
def test_a_converter_alone_takes_the_result(target, tmp_path):
    if target is None:
        pytest.importorskip("tf2onnx")
    keys, weights = np.arange(40) * 2**40 + 1, uniform(3, 2)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys % 41), -1)

    def serve(ids, boxes):
        scores, rows = boxes[..., 0], tf.sparse.from_dense(tf.cast(boxes[:, :, 0, 0] * 2, tf.int64))
        detections = tf.image.combined_non_max_suppression(boxes, scores, 2, 5, 0.1, 0.3)
        return {
            "found": table[ids],
            "hashed": tf.strings.to_hash_bucket_fast(tf.as_string(ids), 1000),
            "hot": tf.one_hot(ids, 3) @ weights,
            "spectrum": tf.abs(tf.signal.rfft(boxes)),
            "detected": detections.nmsed_boxes,
            "embedded": tf.nn.safe_embedding_lookup_sparse(weights, rows),
        }

    specs = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 6, 2, 4])
    source = export(tmp_path / "in", serve, *specs, table=table)
    result, _ = rewritten(source, f"portable(target={target!r})")
    inputs = {
        "ids": np.int64([-1, 2, keys[35], keys[35] + 1, -(2**63)]),
        "boxes": uniform(3, 6, 2, 4),
    }
    [expected] = run_saved_model(source, [("serving_default", inputs)])
    actual = (run_in_tflite if target else run_in_onnx)(result, inputs)
    assert_same_values(expected, actual, rtol=1e-5, atol=1e-6)


def test_a_lookup_of_strings_declares_its_shape(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], np.int64([1])), 0)
    source = export(tmp_path, table.lookup, tf.TensorSpec([None, 2], tf.string), table=table)
    gr.run(model := gr.load(source), "portable")
    assert [node.attrs["shape"].dims for node in model.graph.find("EnsureShape")] == [(None, 2)]


def test_compressed_weights_need_no_init_op_and_stay_small(tmp_path):
    w = tf.Variable(uniform(128, 128))
    source = export(tmp_path / "in", lambda x: x @ w, tf.TensorSpec([None, 128]), w=w)
    small, _ = rewritten(source, "compress_weights(to='int8')", "small")
    result, _ = rewritten(small, "portable")
    assert_same_results(small, result, [("serving_default", {"x": uniform(2, 128)})], rtol=1e-5)
    model = gr.load(result)
    assert not model.initializers and not nodes_of(model, "VarHandleOp")
    assert gr.DType.INT8 in {node.outputs[0].dtype for node in model.graph.find("Const")}


@pytest.mark.parametrize(
    ("policy", "target", "dtype"),
    [("float16", None, "float16"), ("float16", "tflite", "float32"), ("bfloat16", None, "float32")],
)
def test_mixed_precision_stays_only_where_it_has_kernels(policy, target, dtype, tmp_path):
    layer = keras.layers.Dense(4, dtype=f"mixed_{policy}")
    layer.build([None, 4])
    source = export(tmp_path, lambda x: layer(x), tf.TensorSpec([None, 4]), layer=layer)
    gr.run(model := gr.load(source), f"portable(target={target!r})")
    assert [str(node.outputs[0].dtype) for node in model.graph.find("MatMul")] == [dtype]


@pytest.mark.parametrize(("producer", "rank"), [(21, None), (22, 0)])
def test_only_an_old_empty_shape_means_any(producer, rank):
    original = graph_def(lambda: -placeholder("x"))
    original.versions.producer = producer
    gr.run(model := gr.from_proto(original), "portable")
    assert model.graph["x"].attrs["shape"].rank == rank


@pytest.mark.parametrize(("outputs", "rank"), [(["z"], 2), (["z", "scaled"], None)])
def test_an_input_gets_the_rank_that_every_output_needs(outputs, rank):
    def build():
        scaled = tf.multiply(placeholder("x", shape=None), 2.0, name="scaled")
        tf.raw_ops.MatMul(a=scaled, b=uniform(3, 2), name="z")

    gr.run(model := gr.from_proto(graph_def(build), outputs=outputs), "portable")
    assert model.graph["x"].attrs["shape"].rank == rank

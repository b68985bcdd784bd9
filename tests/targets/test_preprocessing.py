import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export
from tests.support.verifying import graph, placeholder, worker  # noqa: F401

WEIGHTS = np.float32([[1, 2, 3], [4, 5, 6]])


def predict(records, bias):
    values = tf.io.decode_csv(records, [[0.0], [0.0]])
    return tf.stack(values, 1) @ WEIGHTS + bias


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    specs = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, 1])
    return export(tmp_path_factory.mktemp("split") / "in", predict, *specs)


FEEDS = {"records": np.array([b"1,2", b"3,5"], object), "bias": np.float32([[1], [2]])}


def test_the_front_feeds_the_file_and_other_inputs_go_straight_to_it(source, tmp_path):
    path, folder = tmp_path / "model.tflite", tmp_path / "front"
    result = gr.convert(source, path, preprocessing=folder, feeds=FEEDS)
    assert result and result.preprocessing == str(folder), str(result)
    assert not any(node for g in gr.load(folder).graphs for node in g.find("MatMul", "Pack"))
    front = tf.saved_model.load(str(folder)).signatures["serving_default"]
    computed = {key: y.numpy() for key, y in front(records=tf.constant(FEEDS["records"])).items()}
    assert {*computed, "bias"} == set(result.inputs)
    runner = tf.lite.Interpreter(str(path)).get_signature_runner()
    np.testing.assert_allclose(runner(**computed, bias=FEEDS["bias"])["output_0"], predict(**FEEDS))


def test_the_refusal_of_a_bare_graph_names_the_flag_and_the_cut(tmp_path):
    pytest.importorskip("tf2onnx")
    model = graph(lambda: tf.math.bessel_i0e(placeholder(shape=[None, 2]), name="odd") @ WEIGHTS)
    with pytest.raises(
        gr.ModelError, match=r"from odd\S* on.*\n  graphrewrite .* --preprocessing="
    ):
        gr.convert(model, tmp_path / "model.onnx")
    assert gr.convert(model, tmp_path / "model.onnx", preprocessing=tmp_path / "front")
    assert list(gr.load(tmp_path / "front").signatures["serving_default"].inputs) == ["x"]


def test_the_network_is_never_taken_for_preprocessing(tmp_path):
    model = graph(lambda: -tf.math.bessel_i0e(placeholder(shape=[None, 2]) @ WEIGHTS))
    with pytest.raises(gr.ModelError, match="BesselI0e"):
        gr.convert(model, tmp_path / "model.tflite", preprocessing=tmp_path / "front")
    assert not any(tmp_path.iterdir())


def test_the_folder_overwrites_no_input_and_no_other_output(source, tmp_path):
    (tmp_path / "feeds").mkdir()
    np.savez(feeds := tmp_path / "feeds" / "feeds.npz", bias=FEEDS["bias"])
    for folder, message in [
        (source, "would change the input"),
        (source / "front", "would change the input"),
        (feeds.parent, "would change the input"),
        (tmp_path / "out", "overwrite each other"),
    ]:
        with pytest.raises(gr.UsageError, match=message):
            path = tmp_path / "out" / "model.tflite"
            gr.convert(source, path, preprocessing=folder, feeds=feeds, overwrite=True)

import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.loaders import LOADERS, run_graph, run_saved_model
from tests.support.serving import encoded_images, resized

IMAGES = encoded_images()


def passthrough(shape, dtype=tf.float32):
    return graph_def(lambda: tf.identity(placeholder("x", dtype, shape), name="y"))


def decoded(shape, options="", dtype=tf.float32, images=IMAGES):
    model = assert_pass_contract(passthrough(shape, dtype), f"decode_images(input='x', {options})")
    assert [(value.name, value.dtype) for value in model.inputs] == [("x:0", gr.DType.STRING)]
    return run_graph(model.to_proto(), "y:0", {"x:0": images})


def test_a_keras_classifier_takes_images_and_returns_labels(tmp_path):
    keras = tf.keras
    layers = [keras.layers.Conv2D(4, 3), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input((8, 6, 3), name="image"), *layers])
    network.export(tmp_path / "export")
    (tmp_path / "labels.txt").write_text("cat\ndog\nowl\n")
    result, _ = rewritten(
        tmp_path / "export",
        f"decode_images(input='image', scale={1 / 127.5}, offset=-1),serve,"
        f"add_top_k(output='output_0', k=2, labels={str(tmp_path / 'labels.txt')!r})",
    )
    shutil.rmtree(tmp_path / "export")
    (tmp_path / "labels.txt").unlink()
    scores = np.asarray(network(resized(IMAGES, (8, 6)) / 127.5 - 1))
    best = np.argsort(-scores)[:, :2]
    calls = [(key, {"image": IMAGES}) for key in ("serve", "serving_default")]
    for loader in LOADERS:
        for answer in run_saved_model(result, calls, loader):
            np.testing.assert_allclose(answer["output_0"], scores, atol=1e-5)
            assert (
                answer["top_labels"].tolist() == np.array([b"cat", b"dog", b"owl"])[best].tolist()
            )


def test_pixels_are_those_of_python():
    expected = resized(IMAGES, (5, 9))
    np.testing.assert_array_equal(decoded([None, 5, 9, 3]), expected)
    np.testing.assert_array_equal(
        decoded(None, "size=[5, 9], scale=2, offset=-3"), expected * 2 - 3
    )
    np.testing.assert_array_equal(decoded([None, 3, 5, 9]), expected.transpose(0, 3, 1, 2))
    assert decoded([None, 5, 9, 3], images=np.array([], object)).shape == (0, 5, 9, 3)


def test_every_format_can_be_made_grey():
    actual = decoded([None, 4, 4, 1])
    np.testing.assert_array_equal(actual[:-2], resized(IMAGES[:-2], (4, 4), channels=1))
    luma = resized(IMAGES[-2:], (4, 4)) @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(actual[-2:, ..., 0], luma, atol=0.5)
    np.testing.assert_array_equal(decoded([None, 4, 4]), actual[..., 0])


def test_integer_pixels_are_rounded_and_clipped():
    expected = np.clip(np.round(resized(IMAGES, (4, 4)) * 2), 0, 255)
    actual = decoded([None, None, None, 3], "size=4, scale=2", tf.uint8)
    np.testing.assert_array_equal(actual, expected)


def test_a_declared_batch_of_one_is_not_baked_in(tmp_path):
    source = export(tmp_path / "in", lambda x: x + 1, tf.TensorSpec([1, 4, 4, 3], name="x"))
    result, _ = rewritten(source, "decode_images(input='x')")
    assert gr.load(result).signatures["serving_default"].inputs["x"].shape.dims == (1,)
    (answer,) = run_saved_model(result, [("serving_default", {"x": IMAGES})], "cc")
    np.testing.assert_array_equal(answer["output_0"], resized(IMAGES, (4, 4)) + 1)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([None, 4, 4, 3], "input='xx'", "Did you mean 'x'"),
        ([None, None, None, 3], "input='x'", "give `size`"),
        ([None, 4, 4, 3], "input='x', size=5", r"size is \[5, 5\].*\[4,4\]"),
        ([None, 4, 4, 3], "input='x', size=[4]", "height and width"),
        ([None, 784], "input='x'", r"float32\[\?,784\], not a batch of images"),
        ([4, 4, 3], "input='x'", "not a batch of images"),
        ([None, 4, 4, 5], "input='x'", "1 or 3 channels"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.rewrite(passthrough(shape), f"decode_images({options})")

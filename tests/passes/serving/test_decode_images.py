import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.loaders import LOADERS, run_graph, run_saved_model
from tests.support.serving import encoded_images, pixels, resized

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


def test_each_channel_has_its_own_scale_and_offset():
    expected = resized(IMAGES, (4, 5)) * [1, 2, 0.5] + [0, -1, 3]
    actual = decoded([None, 3, 4, 5], "scale=[1, 2, 0.5], offset=[0, -1, 3]")
    np.testing.assert_allclose(actual, expected.transpose(0, 3, 1, 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "share", "part"),
    [
        ((40, 60), 1, np.s_[:, 20:40]),
        ((60, 20), 1, np.s_[10:50]),
        ((40, 60), 0.5, np.s_[10:30, 25:35]),
        ((1, 1), 0.1, np.s_[:]),
    ],
)
def test_a_crop_is_central_and_has_the_models_aspect_ratio(size, share, part):
    image = pixels(*size)
    actual = decoded([None, 8, 4, 3], f"crop={share}", images=[tf.io.encode_png(image).numpy()])
    np.testing.assert_array_equal(actual[0], tf.image.resize(image[part], (8, 4)))


def test_integer_pixels_are_rounded():
    actual = decoded([None, None, None, 3], "size=4, offset=-128", tf.int8)
    np.testing.assert_array_equal(actual, np.round(resized(IMAGES, (4, 4)) - 128))


@pytest.mark.parametrize("options", ["scale=2", "offset=[0, -1, 0]", "scale=0.00392157"])
def test_pixels_that_an_integer_input_cannot_hold_are_refused(options):
    with pytest.raises(gr.UsageError, match="uint8 input 'x' cannot hold"):
        decoded([None, 4, 4, 3], options, tf.uint8)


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
        ([None, 4, 4, 1], "input='x', scale=[1, 2, 3]", "each channel, of which it has 1"),
        ([None, 4, 4, 3], "input='x', offset=[1, 1e99, 3]", "offset must be finite"),
        ([None, 4, 4, 3], "input='x', crop=87.5", "at most 1"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.rewrite(passthrough(shape), f"decode_images({options})")

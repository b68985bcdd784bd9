"""Each piece of advice is followed as it is printed, and then is not given again."""

import shlex
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export
from tests.support.loaders import run_saved_model
from tests.support.versions import needs_keras_3
from tests.support.views import DEMO

ROWS = tf.TensorSpec((None, 600), name="x")
X = np.ones((1, 600), np.float32)


def commands(model):
    return [advice.command for advice in gr.inspect(model).advice]


@pytest.fixture
def follow(cli, tmp_path):
    def follow(model, keyword):
        [command] = [each for each in commands(model) if each.rstrip('"').endswith(keyword)]
        output = tmp_path / "followed"
        words = [output if word == "OUT" else word for word in shlex.split(command)[1:]]
        assert cli(*words)[0] == 0
        assert not any(each.rstrip('"').endswith(keyword) for each in commands(output))
        return output

    return follow


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    path = tmp_path_factory.mktemp("advice") / "a folder's name"
    keras.Sequential([keras.Input((600,), name="x"), keras.layers.Dense(600)]).export(str(path))
    return path


@pytest.mark.parametrize("keyword", ["--passes=serve", "compress_weights"])
def test_an_export_can_be_made_faster_and_smaller(heavy, follow, keyword):
    follow(heavy, keyword)
    assert commands(heavy)[-1].startswith("graphrewrite convert ")


@needs_keras_3
def test_a_model_that_only_python_can_run_is_repaired(tmp_path, follow):
    model = keras.Sequential([keras.Input((600,), name="x"), keras.layers.Dense(1)])
    tf.saved_model.save(model, str(tmp_path / "saved"))
    assert "repair_variables" in commands(tmp_path / "saved")[0]
    repaired = follow(tmp_path / "saved", "repair_variables")
    [key] = gr.load(repaired).signatures["serving_default"].inputs
    [outputs] = run_saved_model(repaired, [("serving_default", {key: X})], "session")
    np.testing.assert_allclose(*outputs.values(), model(X), atol=1e-5)


def test_a_model_without_a_signature_gets_one(tmp_path, follow):
    module = tf.Module()
    module.predict = tf.function(lambda x: -x, input_signature=[ROWS], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures={})
    assert len(commands(tmp_path / "saved")) == 1
    assert gr.load(follow(tmp_path / "saved", "add_signature(function='predict')")).signatures


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (tf.string, lambda x, v: tf.strings.length(x)),
        (tf.float32, lambda x, v: tf.strings.to_hash_bucket_fast(tf.as_string(x), 4)),
        (tf.float32, lambda x, v: v.assign_add(x) + 0),
        (tf.float32, lambda x, v: x + tf.random.normal([])),
        (tf.float32, lambda x, v: tf.math.bessel_i0e(x)),
    ],
)
def test_no_conversion_is_offered_that_cannot_work(tmp_path, dtype, function):
    v = tf.Variable(0.0)
    path = export(tmp_path / "saved", lambda x: function(x, v), tf.TensorSpec([], dtype), v=v)
    assert not any(" convert " in command for command in commands(path))


def test_a_model_that_parses_is_offered_a_conversion_with_preprocessing(tmp_path):
    def predict(x):
        features = tf.io.parse_example(x, {"a": tf.io.FixedLenFeature([2], tf.float32)})
        return features["a"] @ tf.ones([2, 3])

    path = export(tmp_path / "saved", predict, tf.TensorSpec([None], tf.string))
    assert commands(path)[-1].endswith(" OUT.onnx --preprocessing=DIR")


def test_a_signature_is_named_where_convert_needs_one():
    model = gr.load(DEMO)
    (key,) = model.signatures
    ends = model.signatures[key]
    sides = {side: getattr(ends, side) for side in ("inputs", "outputs")}
    values = {side: {k: t.values[0] for k, t in each.items()} for side, each in sides.items()}
    model.set_signature("other", **values)
    gr.run(model, f"rename_signatures(mapping={{{key!r}: 'first'}})")
    assert " --signature=" in commands(model)[-1]


def test_nothing_is_offered_for_a_model_without_its_weights(heavy, tmp_path):
    shutil.copy(heavy / "saved_model.pb", tmp_path)
    assert not commands(tmp_path)

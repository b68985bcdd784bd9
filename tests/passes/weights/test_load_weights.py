import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from tests.support.graphs import export, placeholder, rewritten
from tests.support.loaders import assert_same_results, run_saved_model
from tests.support.serving import warmup_records, write_warmup

v1 = tf.compat.v1
X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)
SPEC = tf.TensorSpec([None, 4], name="x")
CALLS = [("serving_default", {"x": X})]


def keras_run(library, folder):
    """Writes the export `old`, trains, and writes the export `new` and a checkpoint in `run`."""
    layers = [library.layers.Dense(4), library.layers.BatchNormalization(), library.layers.Dense(4)]
    x = library.Input((4,), name="x")
    model = library.Model(x, layers[2](layers[1](layers[0](x))))
    save = model.export if library is keras else model.save
    save(str(folder / "old"))
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    save(str(folder / "new"))
    checkpoint = tf.train.Checkpoint(model=model, step=tf.Variable(1))
    tf.train.CheckpointManager(checkpoint, str(folder / "run"), 1).save()


def tf1_run(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        x, parts = placeholder("x", shape=[None, 4]), v1.fixed_size_partitioner(2)
        y = x @ v1.get_variable("kernel", [4, 4], partitioner=parts) + v1.get_variable("bias", [4])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "old"), {"x": x}, {"y": y})
        train = v1.train.AdamOptimizer().minimize(y, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        session.run(train, {x: X})
        v1.saved_model.simple_save(session, str(folder / "new"), {"x": x}, {"y": y})
        v1.train.Saver().save(session, str(folder / "run" / "model.ckpt"), 1)


RUNS = {
    "tf1": tf1_run,
    "keras_2": lambda folder: keras_run(tf_keras, folder),
    "keras_3": lambda folder: keras_run(keras, folder),
}


def loaded(model, source, options="", name="loaded"):
    return rewritten(model, f"load_weights(source={str(source)!r}, {options})", name)[0]


@pytest.mark.parametrize("kind", RUNS)
def test_an_edited_export_takes_newer_weights(kind, tmp_path):
    RUNS[kind](tmp_path)
    write_warmup(tmp_path / "old", [warmup.predict_log("", {"x": gr.Tensor(X)})])
    old, _ = rewritten(tmp_path / "old", "prepare,inline_functions")
    result = loaded(old, tmp_path / "new")
    assert_same_results(tmp_path / "new", result, CALLS, atol=1e-6)
    assert warmup_records(result) == warmup_records(old)
    for index, source in enumerate([tmp_path / "run", *(tmp_path / "run").glob("*.index")]):
        result = loaded(old, source, name=f"from_{index}")
        assert_same_results(tmp_path / "new", result, CALLS, loaders=["session"], atol=1e-6)


def module(folder, **attributes):
    """Each attribute is a variable's name and its value."""
    held = {key: tf.Variable(value, name=name) for key, (name, value) in attributes.items()}
    return export(folder, lambda x: [x * each for each in held.values()], SPEC, **held)


def values(folder):
    return {name: v.numpy().tolist() for name, v in gr.load(folder).variables.items()}


def test_all_that_is_unmatched_is_listed(tmp_path):
    old = module(tmp_path / "old", a=("a", 1.0), b=("b", 1.0), c=("c", 1.0))
    new = module(tmp_path / "new", a=("a", 2.0), b=("b", [2.0]), d=("d", 2.0))
    with pytest.raises(gr.UsageError) as refusal:
        loaded(old, new)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  'b' is float32[] in the model, and float32[1] there",
        "  'c' is float32[] in the model, and missing there",
        "  'd' is not in the model",
    ]
    assert values(loaded(old, new, "ignore=['[bcd]']")) == {"a": 2, "b": 1, "c": 1}


def test_keys_are_used_on_request_and_never_against_the_names(tmp_path):
    old = module(tmp_path / "old", a=("u", 1.0), b=("v", 1.0))
    renamed = module(tmp_path / "renamed", a=("u_1", 2.0), b=("v_1", 3.0))
    with pytest.raises(gr.UsageError, match="add by='key'"):
        loaded(old, renamed)
    assert values(loaded(old, renamed, "by='key'", "one")) == {"u": 2, "v": 3}
    swapped = module(tmp_path / "swapped", a=("v", 2.0), b=("u", 3.0))
    with pytest.raises(gr.UsageError, match="Choose with by="):
        loaded(old, swapped)
    assert values(loaded(old, swapped, "by='name'", "two")) == {"u": 3, "v": 2}


def test_a_checkpoint_of_unnamed_variables(tmp_path):
    old = module(tmp_path / "old", a=(None, 1.0), b=(None, 1.0))
    net = tf.train.Checkpoint(a=tf.Variable(2.0), b=tf.Variable(3.0))
    prefix = tf.train.Checkpoint(net=net).save(str(tmp_path / "ckpt"))
    (tmp_path / "checkpoint").unlink()
    assert values(loaded(old, tmp_path, name="from_folder")) == values(loaded(old, prefix))
    (answer,) = run_saved_model(tmp_path / "loaded", CALLS)
    assert [answer[f"output_{i}"][0, 0] for i in (0, 1)] == [-2, -3]


@pytest.mark.parametrize("passes", ["serve", "freeze_variables", "serve,compress_weights"])
def test_frozen_weights_are_refused(passes, tmp_path):
    source = module(tmp_path / "in", a=("a", np.random.default_rng(0).random((9000, 1, 4), "f")))
    frozen, _ = rewritten(source, passes)
    with pytest.raises(gr.UsageError, match=r"is frozen.*Rewrite the newer export"):
        loaded(frozen, source)
    with pytest.raises(gr.UsageError, match="no weights to take"):
        loaded(source, frozen)


def test_a_variable_that_is_also_a_constant_is_refused(tmp_path):
    for name, data in (("old", X), ("new", X + 1)):
        layer = keras.layers.Normalization(name="norm")
        layer.adapt(data)
        keras.Sequential([keras.Input((4,)), layer], name="net").export(tmp_path / name)
    with pytest.raises(gr.UsageError, match=r"holds the old value of '.*mean'"):
        loaded(tmp_path / "old", tmp_path / "new")


def test_weights_for_another_vocabulary_are_refused(tmp_path):
    def model(name, words):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [0, 1]), 0)
        w, spec = tf.Variable([1.0, 2.0]), tf.TensorSpec([None], tf.string)
        return export(tmp_path / name, lambda x: tf.gather(w, table[x]), spec, table=table, w=w)

    old = model("old", ["a", "b"])
    assert loaded(old, model("same", ["a", "b"]))
    with pytest.raises(gr.UsageError, match="other vocabularies"):
        loaded(old, model("new", ["b", "a"]))


@pytest.mark.parametrize(("name", "message"), [("gone", "gone"), ("w.h5", "a Keras file")])
def test_a_source_that_cannot_be_read(name, message, tmp_path):
    with pytest.raises(gr.Error, match=message):
        loaded(module(tmp_path / "in", a=("a", 1.0)), tmp_path / name)

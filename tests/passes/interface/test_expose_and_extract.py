import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.errors import UsageError
from tests.support.graphs import export, model_of, nodes_of, placeholder
from tests.support.interface_models import (
    FEEDS,
    A,
    B,
    W,
    assert_answers,
    assert_object_intact,
    edit,
    hidden,
    results,
)
from tests.support.loaders import LOADERS, run_graph

v1 = tf.compat.v1


EXPOSE = "expose(outputs={'features': 'dense/Relu', 'zz': 'difference'})"
EXPOSED = {**results(), "features": hidden(), "zz": A - B}


def test_inner_tensors_become_outputs(source, out):
    model, warnings = edit(source, EXPOSE, out)
    assert_answers(out, FEEDS, EXPOSED, loaders=LOADERS)
    new, old = model.signatures, gr.load(source).signatures
    assert new["serving_default"].outputs["features"].shape.dims == (2, 3) and not warnings
    assert list(new["other"].outputs) == ["z"]
    for key, tensor in old["serving_default"].outputs.items():
        assert new["serving_default"].outputs[key].values[0].name == tensor.values[0].name


@pytest.mark.parametrize(
    "before", ["", "inline_functions,", "rename_inputs(mapping={'c': 'd'}),prune,"]
)
def test_the_object_graph_stays_and_gradients_flow(tf2, out, before):
    assert not edit(tf2, before + EXPOSE, out)[1]
    loaded = assert_object_intact(out)
    feeds = {key: tf.constant(value) for key, value in FEEDS.items()}
    with tf.GradientTape() as tape:
        features = loaded.signatures["serving_default"](**feeds)["features"]
    np.testing.assert_allclose(features, hidden(), rtol=1e-5)
    np.testing.assert_allclose(
        tape.gradient(features, loaded.w), (A - B).T @ (hidden() > 0), rtol=1e-5
    )


def test_one_call_of_a_shared_function_is_told_from_the_other(tmp_path, out):
    layer = tf.function(lambda x: tf.add(x, 1.0, name="inner") * 2, autograph=False)
    source = export(tmp_path / "in", lambda x: {"y": layer(layer(x))}, tf.TensorSpec([], name="x"))
    with pytest.raises(UsageError, match="ambiguous") as refusal:
        edit(source, "expose(outputs={'k': 'inner'})", out)
    first, second = str(refusal.value).split()[-2:]
    edit(source, f"expose(outputs={{'p': '{first}', 'q': '{second}'}})", out)
    assert_answers(out, {"x": 1}, {"y": np.float32(10), "p": np.float32(2), "q": np.float32(5)})


def test_in_a_graph_the_key_names_a_node():
    def build():
        inner = tf.function(lambda x: tf.negative(x, name="minus") * 2, autograph=False)
        tf.identity(inner(placeholder("x")), name="y")

    model = model_of(build)
    gr.run(model, "expose(outputs={'k': 'minus'}),prune")
    assert run_graph(model.to_proto(), ["y:0", "k:0"], {"x:0": 3}) == [-6, -3]


def test_extract_the_start(source, out):
    model, _ = edit(source, "extract(outputs=['dense/Relu'])", out)
    assert list(model.signatures) == ["serving_default"]
    assert not nodes_of(model, "Square", "Switch", "While", "StatelessWhile")
    assert_answers(out, {"a": A, "b": B}, {"dense_Relu": hidden()}, loaders=LOADERS)


def test_extract_the_end(source, out):
    model, _ = edit(source, "extract(inputs=['dense/Relu', 'flag'], outputs=['y'])", out)
    assert model.signatures["serving_default"].inputs["dense_Relu"].shape.dims == (2, 3)
    assert not nodes_of(model, "MatMul")
    assert_answers(out, {"dense_Relu": hidden(), "flag": True}, {"y": results()["y"]})


def test_extract_the_middle_and_serve_it(source, out):
    edit(source, "extract(inputs=['difference'], outputs=['dense/Relu']),serve", out)
    assert_answers(out, {"difference": A - B}, {"dense_Relu": hidden()})


def test_extract_from_another_signature(source, out):
    edit(source, "extract(inputs=['only_other'], outputs=['z'])", out)
    assert_answers(out, {"only_other": A}, {"z": A + W[0, 0]})


def test_extract_says_what_else_the_outputs_need(source):
    with pytest.raises(UsageError, match="also depend on 'flag'"):
        gr.run(gr.load(source), "extract(inputs=['dense/Relu'], outputs=['y'])")


def test_each_cut_has_its_own_dtype_and_shape():
    def build():
        x = placeholder("x", shape=[None, 3])
        data, pred = tf.exp(x, name="data"), tf.reduce_all(x > 0, name="pred")
        tf.identity(tf.raw_ops.Merge(inputs=tf.raw_ops.Switch(data=data, pred=pred))[0], name="y")

    model = model_of(build)
    gr.run(model, "extract(inputs=['data', 'pred'], outputs=['y'])")
    cuts = [(value.node.op, str(value.dtype), value.shape.dims) for value in model.inputs]
    assert cuts == [("Placeholder", "float32", (None, 3)), ("Placeholder", "bool", ())]
    assert "x" not in model.graph
    assert run_graph(model.to_proto(), "y:0", {"data:0": W, "pred:0": True}).tolist() == W.tolist()


def test_one_output_of_several_can_be_cut():
    def build():
        left, right = tf.split(placeholder("x", shape=[4]), 2, name="split")
        tf.subtract(left, right, name="y")

    model = model_of(build)
    gr.run(model, "extract(inputs=['x', 'split:1'], outputs=['y'])")
    feeds = {"x:0": [5, 6, 0, 0], model.inputs[1].name: [1, 2]}
    assert run_graph(model.to_proto(), "y:0", feeds).tolist() == [4, 4]


def test_the_part_does_not_wait_for_a_check_of_the_old_input(tmp_path, out):
    def f(x):
        tf.debugging.assert_positive(x)
        return {"y": tf.exp(x, name="middle") + 1}

    source = export(tmp_path / "in", f, tf.TensorSpec([], name="x"))
    edit(source, "extract(inputs=['middle'], outputs=['y'])", out)
    assert_answers(out, {"middle": -3}, {"y": np.float32(-2)})


def test_a_table_from_an_asset_works_in_the_part(tmp_path, out):
    (tmp_path / "words.txt").write_text("one\ntwo\n")
    file = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(file, -1)

    def f(x):
        return {"y": table.lookup(tf.identity(tf.strings.lower(x), name="word"))}

    source = export(tmp_path / "in", f, tf.TensorSpec([], tf.string, "x"), table=table)
    edit(source, "expose(outputs={'w': 'word'}),extract(inputs=['word'], outputs=['y'])", out)
    assert_answers(out, {"word": b"two"}, {"y": np.int64(1)})


@pytest.mark.parametrize("binding", ["", ",bind_inputs(values={'times': 3.0})"])
def test_the_shapes_that_followed_from_a_constant_go_with_it(binding, tmp_path, out):
    def f(x):
        times = tf.cast(tf.constant(2.0, name="times"), tf.int32)
        return {"y": tf.reshape(tf.tile(x, [times]), [-1, 2])}

    source = export(tmp_path / "in", f, tf.TensorSpec([2], name="x"))
    edit(source, f"extract(inputs=['x', 'times'], outputs=['y']){binding}", out)
    feeds = {"x": [1, 2]} if binding else {"x": [1, 2], "times": 3}
    assert_answers(out, feeds, {"y": np.float32([[1, 2]] * 3)})

"""The two faces of a SavedModel: what the top graph computes, `tf.saved_model.load` does too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support import saving_ways
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model
from tests.support.saving_ways import SPEC, X
from tests.support.tf1 import switch_and_merge
from tests.support.versions import needs_keras_3

v1 = tf.compat.v1


def rewritten(source, passes, target):
    model = gr.load(source)
    report = gr.run(model, passes)
    gr.save(model, target)
    return " ".join(warning for entry in report.passes for warning in entry.warnings)


def assert_answers(path, expected, key="serving_default", x=X):
    for loader in LOADERS:
        (actual,) = run_saved_model(path, [(key, {"x": x})], loader)
        assert_same_values(expected, actual, rtol=1e-5, atol=1e-5, where=loader)


def halve_input(model, key):
    (x,) = model.signatures[key].inputs["x"].values
    x.redirect(gr.Builder(x.node).Mul(x, 0.5))


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    root, path = tf.Module(), tmp_path_factory.mktemp("module")
    root.scale = tf.Variable(3.0, name="scale")
    root.table, lookup = saving_ways.vocabulary(tmp_path_factory.mktemp("files"))
    root.f = tf.function(lambda x: {"y": x * root.scale}, [SPEC], autograph=False)
    root.g = tf.function(lambda x: {"y": lookup(x) + root.scale}, [SPEC], autograph=False)
    tf.saved_model.save(root, str(path), {"serving_default": root.f, "other": root.g})
    return path


@pytest.fixture(scope="module")
def keras_export(tmp_path_factory):
    x, z = keras.Input((4,), name="x"), keras.Input((4,), name="a")
    hidden = keras.layers.Dense(5000)(x - 2 * z)
    model = keras.Model([x, z], [keras.layers.Dense(2)(hidden), hidden])
    model.export(path := tmp_path_factory.mktemp("keras"))
    return model, path


@pytest.mark.parametrize("before", ["", "inline_functions,remove_identities,prune"])
def test_an_edit_of_the_top_graph_rebuilds_that_signature_alone(module, tmp_path, before):
    model = gr.load(module)
    gr.run(model, before)
    halve_input(model, "other")
    gr.save(model, out := tmp_path / "out")

    assert_answers(out, {"y": np.float32([[2, 2, 2, 2], [2, 2, 2, 2]])}, "other")
    assert_answers(out, {"y": np.float32([[4, 3, 2, 2]])}, "other", [[4, 6, 0, 0]])
    assert_answers(out, {"y": X * 3})
    loaded = tf.saved_model.load(out)
    loaded.scale.assign(5.0)
    np.testing.assert_equal(loaded.f(X)["y"].numpy(), X * 5)
    assert loaded.signatures["other"](x=tf.zeros([1, 4]))["y"][0, 0] == 4


def test_an_edit_reaches_the_message_too(module):
    model = gr.load(module)
    halve_input(model, "serving_default")
    library = model.to_proto().meta_graphs[0].graph_def.library
    assert any(node.name == "Mul" for function in library.function for node in function.node_def)
    assert len(model.functions) == len(gr.load(module).functions)


def test_signatures_are_set_and_removed_in_both_faces(module, tmp_path):
    model = gr.load(module)
    old = model.signatures["serving_default"]
    negated = gr.Builder(model.graph).Neg(old.outputs["y"].values[0])
    model.set_signature("both", inputs=old.inputs, outputs={**old.outputs, "minus": negated})
    model.remove_signature("other")
    gr.save(model, out := tmp_path / "out")

    assert_answers(out, {"y": X * 3, "minus": X * -3}, "both")
    loaded = tf.saved_model.load(out)
    assert sorted(loaded.signatures) == ["both", "serving_default"] and loaded.g(X)


def test_new_state_replaces_the_object_graph_and_the_report_names_the_loss(module, tmp_path):
    warnings = rewritten(module, f"append(model={str(module)!r})", tmp_path / "out")
    assert "No longer callable: f, g." in warnings
    assert_answers(tmp_path / "out", {"y": X * 9})


@needs_keras_3
def test_a_served_keras_model_is_the_same_layer_with_one_network(keras_export, tmp_path):
    model, path = keras_export
    rewritten(path, "serve", out := tmp_path / "out")
    rewritten(out, "rename_inputs(mapping={'a': 'z'}),serve", again := tmp_path / "again")

    for served in (out, again):
        actual = keras.layers.TFSMLayer(str(served))([X, X * X])
        assert isinstance(actual, list | tuple)
        for ours, theirs in zip(actual, model([X, X * X]), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
        assert sum(len(list(graph.find("MatMul"))) for graph in gr.load(served).graphs) == 2


def test_a_keras_endpoint_follows_its_signature(keras_export, tmp_path):
    keras_model, path = keras_export
    model = gr.load(path)
    halve_input(model, "serve")
    gr.save(model, tmp_path / "out")

    loaded = tf.saved_model.load(tmp_path / "out")
    actual, _ = loaded.serve([X, X])
    np.testing.assert_allclose(actual, keras_model([X / 2, X])[0], atol=1e-4)


@needs_keras_3
def test_portable_keeps_the_top_graph_flat_and_its_weights_once(keras_export, tmp_path):
    rewritten(keras_export[1], "portable", out := tmp_path / "out")
    assert not list(gr.load(out).graph.find("PartitionedCall", "StatefulPartitionedCall"))
    assert (out / "saved_model.pb").stat().st_size < 1.2 * 4 * keras_export[0].count_params()
    assert keras.layers.TFSMLayer(str(out))([X, X])[0].shape == (2, 2)


def test_composite_outputs_and_odd_keys_survive(tmp_path):
    def f(a, b):
        return {"ragged": tf.RaggedTensor.from_tensor(a - b), "sparse": tf.sparse.from_dense(a)}

    root = tf.Module()
    root.f = tf.function(
        f, [tf.TensorSpec([2, 4], name=n) for n in ("Z-1", "a.b")], autograph=False
    )
    tf.saved_model.save(root, str(tmp_path / "in"), root.f)
    rewritten(tmp_path / "in", "serve", tmp_path / "out")

    function = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    result = function(**{"Z-1": tf.constant(X), "a.b": tf.constant(X * 3)})
    np.testing.assert_equal(result["ragged"].to_tensor().numpy(), X * -2)
    np.testing.assert_equal(tf.sparse.to_dense(result["sparse"]).numpy(), X)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_served_tf1_model_with_a_loop_can_be_wrapped_and_saved(tmp_path, use_resource):
    with switch_and_merge(), tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4], name="x")
        w = v1.get_variable("w", initializer=saving_ways.WEIGHTS / 50, use_resource=use_resource)

        def step(i, h):
            return i + 1, tf.tanh(tf.matmul(h @ w, w, transpose_b=True))

        _, y = tf.while_loop(lambda i, h: i < 3, step, [0, x])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": y})
        expected = {"y": session.run(y, {x: X})}
    rewritten(tmp_path / "in", "serve", tmp_path / "out")
    saving_ways.save_again(tmp_path / "out", tmp_path / "again")
    assert_answers(tmp_path / "again", expected)


def saved(folder, signatures, **attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    tf.saved_model.save(module, str(folder), signatures)
    return folder


def after(source, *pipelines):
    """The model after one command for each pipeline."""
    for pipeline in pipelines:
        model, source = gr.load(source), source.with_name(f"{source.name}_")
        gr.run(model, pipeline)
        gr.save(model, source)
    return source


def test_a_served_model_with_a_table_loads_in_graph_mode(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), 0)
    find = tf.function(lambda x: {"y": table.lookup(x)}, [tf.TensorSpec([], tf.string, "x")])
    served = after(saved(tmp_path / "model", find, table=table), "serve")

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        loaded = tf.saved_model.load(str(served))
        session.run(tf.compat.v1.tables_initializer())
        assert session.run(loaded.signatures["serving_default"](x=tf.constant("a"))) == {"y": 7}


@pytest.fixture
def doubler(tmp_path):
    x = keras.Input((1,), name="x")
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))
    keras.Model(x, dense(x)).export(str(tmp_path / "doubler"))
    return tmp_path / "doubler"


@needs_keras_3
def test_an_endpoint_never_answers_without_the_edit_of_its_signature(doubler, tmp_path):
    weight = tf.Variable(10.0)
    scale = tf.function(lambda x: {"y": x * weight}, [tf.TensorSpec([None, 1], name="x")])
    head = saved(tmp_path / "head", scale, weight=weight)

    joined = after(doubler, f"append(model='{head}', signature='serve')")

    assert tf.nest.flatten(keras.layers.TFSMLayer(str(joined))(np.ones((1, 1), "f"))) == [20]


@needs_keras_3
def test_an_endpoint_outlasts_its_signature_in_a_second_command(doubler):
    served = after(doubler, "keep_signatures(names=['serving_default']),serve", "serve")

    assert keras.layers.TFSMLayer(str(served))(np.ones((1, 1), "f")) == 2


def test_the_input_of_a_served_signature_without_outputs_can_be_renamed(tmp_path):
    total = tf.Variable(1.0)
    signatures = {
        "get": tf.function(lambda: {"y": total + 0}, []),
        "set": tf.function(lambda v: (total.assign(v), {})[1], [tf.TensorSpec([], name="v")]),
    }
    source = saved(tmp_path / "model", signatures, total=total)

    loaded = tf.saved_model.load(str(after(source, "serve", "rename_inputs(mapping={'v': 'u'})")))

    loaded.signatures["set"](u=tf.constant(5.0))
    assert loaded.signatures["get"]()["y"] == 5


def test_nested_outputs_whose_keys_would_collide_all_stay(tmp_path):
    f = tf.function(lambda x: {"a": {"b": x + 1}, "a_b": x + 2}, [tf.TensorSpec([])])

    model = gr.load(after(saved(tmp_path / "model", {}, f=f), "add_signature(function='f')"))

    assert len(model.signatures["serving_default"].outputs) == 2

import shutil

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
    results,
)
from tests.support.loaders import LOADERS, run_graph

v1 = tf.compat.v1


OTHER = {"z": A**2 + W[0, 0]}


def test_keep_signatures_drops_what_only_the_others_needed(source, out):
    model, warnings = edit(source, "keep_signatures(names=['serving_default'])", out)
    assert not nodes_of(model, "Square") and not warnings
    assert list(tf.saved_model.load(str(out)).signatures) == list(model.signatures)
    assert list(model.signatures) == ["serving_default"]
    assert_answers(out, FEEDS, results(), loaders=LOADERS)


def test_keep_signatures_drops_tf1_branches_and_loops(tf1, out):
    model, warnings = edit(tf1, "keep_signatures(names=['other'])", out)
    assert not nodes_of(model, "Switch", "Merge", "Enter", "Exit")
    assert "every request has to name its signature" in warnings
    assert_answers(out, {"c": A}, OTHER, "other")


def test_signatures_can_swap_names(source, out):
    edit(
        source,
        "rename_signatures(mapping={'other': 'serving_default', 'serving_default': 'other'})",
        out,
    )
    assert_answers(out, {"c": A}, OTHER)
    assert_answers(out, FEEDS, results(), "other")


@pytest.mark.parametrize("mapping", [{"a": "z"}, {"a": "b", "b": "a"}, {"flag": "Flag"}])
def test_renamed_inputs_reach_the_same_arguments_in_any_order(source, out, mapping):
    edit(source, f"rename_inputs(mapping={mapping})", out)
    feeds = {mapping.get(key, key): value for key, value in FEEDS.items()}
    assert_answers(out, feeds, results())


def test_an_input_key_need_not_be_a_python_name(source, out):
    edit(source, "rename_inputs(mapping={'a': 'z/in:0'})", out)
    feeds = {"z/in:0": tf.constant(A), "b": tf.constant(B), "flag": tf.constant(True)}
    loaded = tf.saved_model.load(str(out))
    np.testing.assert_allclose(
        loaded.signatures["serving_default"](**feeds)["y"], results()["y"], 1e-5
    )


def test_renamed_outputs_keep_their_tensors(source, out):
    model, _ = edit(source, "rename_outputs(mapping={'y': 'answer'})", out)
    assert_answers(
        out, FEEDS, {"answer": results()["y"], "size": results()["size"]}, loaders=LOADERS
    )
    old = gr.load(source).signatures["serving_default"].outputs["y"]
    assert (
        model.signatures["serving_default"].outputs["answer"].values[0].name == old.values[0].name
    )


def test_the_object_survives_and_can_be_saved_again(tf2, out, tmp_path):
    passes = (
        "keep_signatures(names=['serving_default']),rename_inputs(mapping={'a': 'z'}),"
        "rename_outputs(mapping={'y': 'answer'}),"
        "rename_signatures(mapping={'serving_default': 'p'})"
    )
    edit(tf2, passes, out)
    loaded = assert_object_intact(out)
    loaded.w.assign(W * 0)
    tf.saved_model.save(loaded, str(tmp_path / "again"), dict(loaded.signatures))
    expected = {"answer": np.full((2, 3), 3, "float32"), "size": np.int32(2)}
    assert_answers(tmp_path / "again", {"z": A, "b": B, "flag": True}, expected, "p")


def test_composite_outputs_move_with_their_keys(tmp_path, out):
    def f(x):
        return {"m": tf.RaggedTensor.from_row_lengths(x, [1, 2]), "n": -x}

    source = export(tmp_path / "in", f, tf.TensorSpec([3], name="x"))
    edit(source, "rename_outputs(mapping={'n': 'a'})", out)
    x = np.float32([1, 2, 3])
    assert_answers(out, {"x": x}, {"a": -x, "m": [x, np.int64([0, 1, 3])]})


def rewrite_message(source, folder, change):
    shutil.copytree(source, folder)
    message = gr.load(source).to_proto()
    change(message.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(message.SerializeToString())
    return folder


def signature_map(meta):
    objects = meta.object_graph_def.nodes
    return next(item for item in objects if item.user_object.identifier == "signature_map")


def test_a_wrapper_that_two_signatures_share_is_split(tf2, tmp_path, out):
    def alias(meta):
        meta.signature_def["alias"].CopyFrom(meta.signature_def["other"])
        entries = signature_map(meta).children
        entries.add(
            local_name="alias", node_id=next(e.node_id for e in entries if e.local_name == "other")
        )

    source = rewrite_message(tf2, tmp_path / "in", alias)
    edit(source, "rename_inputs(mapping={'c': 'd'}),keep_signatures(names=['alias'])", out)
    assert_answers(out, {"d": A}, OTHER, "alias")


def test_a_function_that_differs_from_its_signature_is_rebuilt(tf2, tmp_path, out):
    def disagree(meta):
        outputs = meta.signature_def["other"].outputs
        outputs["patched"].CopyFrom(outputs["z"])
        del outputs["z"]

    source = rewrite_message(tf2, tmp_path / "in", disagree)
    _, warnings = edit(source, "rename_inputs(mapping={'c': 'd'})", out)
    assert not warnings
    assert_answers(out, {"d": A}, {"patched": OTHER["z"]}, "other")


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("keep_signatures(names=['othre'])", "Did you mean 'other'"),
        ("keep_signatures(names=[])", "at least one"),
        ("rename_signatures(mapping={'other': 'serving_default'})", "Two signatures"),
        ("rename_signatures(mapping={'other': '__saved_model_init_op'})", "TensorFlow's own"),
        ("rename_inputs(mapping={'a': 'x', 'flg': 'f'})", "Did you mean 'flag'"),
        ("rename_inputs(mapping={'a': 'b'})", "Two inputs"),
        ("rename_inputs(mapping={'a': 'class'})", "cannot take 'class'"),
        ("rename_inputs(mapping={'a': 'x/1', 'b': 'x0'})", "mix up"),
        ("rename_outputs(mapping={'y': ''})", "is empty"),
        ("rename_outputs(mapping={'nothing': 'x'})", "The model has 'size', 'y', 'z'"),
        ("bind_inputs(values={'flag': 2})", "cannot hold 2"),
        ("bind_inputs(values={'flag': 'False'})", "cannot hold"),
        ("bind_inputs(values={'a': [1.0]})", r"has the shape \[2,4\]"),
        ("set_input_shapes(shapes={'a': [-3, 4]})", "takes sizes"),
        ("expose(outputs={'y': 'difference'})", "already an output"),
        ("expose(outputs={'k': 'dense/relu6'})", r"nearest are:\n.*dense/Relu"),
        ("expose(outputs={'k': 'boosted'})", "inside a branch"),
        ("expose(outputs={'k': 'step'})", "inside the loop"),
        ("extract(inputs=['step'], outputs=['y'])", "cannot be an input"),
    ],
)
def test_a_wrong_request_changes_nothing(source, passes, message):
    model = gr.load(source)
    before = model.to_proto()
    with pytest.raises(UsageError, match=message):
        gr.run(model, passes)
    assert model.to_proto() == before


def test_in_a_graph_nodes_are_renamed_and_colocation_follows():
    def build():
        x, y = placeholder("x"), placeholder("y")
        with v1.colocate_with(x):
            tf.subtract(x, y, name="difference")
        tf.unstack(tf.stack([x, y]), name="parts")

    passes = (
        "rename_inputs(mapping={'x:0': 'y', 'y': 'x'}),"
        "rename_outputs(mapping={'difference': 'd', 'parts:1': 'second'})"
    )
    model = model_of(build)
    gr.run(model, passes)
    assert [value.name for value in model.outputs] == ["d:0", "parts:0", "second:0"]
    assert model.graph["d"].colocated_with == (model.graph["y"],)
    assert run_graph(model.to_proto(), ["d:0", "second:0"], {"y:0": 5, "x:0": 2}) == [3, 2]
    with pytest.raises(UsageError, match="already has a node named 'stack'"):
        gr.run(model, "rename_inputs(mapping={'x': 'stack'})")


def test_a_meta_graph_is_edited_like_a_saved_model(tf1):
    meta = gr.load(tf1).to_proto().meta_graphs[0]
    model = gr.from_proto(meta)
    gr.run(model, "keep_signatures(names=['other']),rename_inputs(mapping={'c': 'd'})")
    assert {k: list(s.inputs) for k, s in model.to_proto().signature_def.items()} == {
        "other": ["d"]
    }


def test_a_join_checks_a_size_that_only_the_second_model_fixes(tmp_path, out):
    flatten = lambda x: {"y": tf.reshape(x, [1, -1])}  # noqa: E731
    second = export(tmp_path / "second", flatten, tf.TensorSpec([1, 4], name="x"))
    first = export(tmp_path / "first", lambda x: {"y": -x}, tf.TensorSpec([None, 4], name="x"))
    edit(first, f"append(model='{second}')", out)

    assert_answers(out, {"x": A[:1]}, {"y": -A[:1]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        assert_answers(out, {"x": A}, {})


def test_renaming_says_where_rest_starts_or_stops_using_base64(tmp_path):
    def predict(x):
        return {"a_bytes": x + "a", "b": x + "b", "c_bytes": tf.size(x), "d_bytes": x + "d"}

    model = gr.load(export(tmp_path / "in", predict, tf.TensorSpec([None], tf.string)))
    mapping = {"a_bytes": "a", "b": "b_bytes", "c_bytes": "c", "d_bytes": "e_bytes"}
    first, second = gr.run(model, f"rename_outputs(mapping={mapping})").passes[0].warnings
    assert "'a_bytes' now comes as plain text" in first and "'b' now comes as {\"b64\"" in second

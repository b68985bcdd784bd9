import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.runtime.checkpoint import bundle
from tests.support import saving_ways as ways
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model
from tests.support.versions import needs_keras_3

v1 = tf.compat.v1
SHARD = "variables/variables.data-00000-of-00001"
DAMAGE = {
    "no_folder": lambda path: shutil.rmtree(path / "variables"),
    "no_shard": lambda path: os.remove(path / SHARD),
    "cut_short": lambda path: os.truncate(path / SHARD, 8),
    "bad_index": lambda path: os.truncate(path / "variables/variables.index", 20),
}


def saved(way, state, folder):
    way([state], folder, str(folder / "in"))
    return folder / "in"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_fails_check_and_serve_and_passes_through_prepare(
    cli, tmp_path, damage
):
    DAMAGE[damage](source := saved(ways.module, ways.weights, tmp_path))

    assert cli("check", source)[0] == 1
    assert cli("rewrite", source, tmp_path / "served", "--passes=serve")[0] == 3
    for passes in ("", "prepare"):
        status, _, error = cli("rewrite", source, tmp_path / f"out{passes}", f"--passes={passes}")
        assert status == 0 and "checkpoint" in error


def test_a_meta_graph_without_a_checkpoint_has_no_fault(tmp_path):
    ways.tf1_checkpoint([ways.weights], tmp_path, str(tmp_path / "model"))
    shutil.move(tmp_path / "model.meta", tmp_path / "alone.meta")
    assert not gr.load(tmp_path / "alone.meta", outputs=["y"]).check()


@pytest.mark.parametrize(
    ("way", "state"),
    [
        pytest.param(ways.keras_3_save, ways.static_table, marks=needs_keras_3),
        (ways.without_saver, ways.mutable_table),
        (ways.module, ways.anonymous_table),
    ],
)
def test_check_names_the_repair_for_state_that_only_python_restores(cli, tmp_path, way, state):
    status, text, _ = cli("check", saved(way, state, tmp_path))
    assert status == 1 and "repair_variables" in text


def test_an_edit_that_needs_an_unfed_placeholder_or_an_unset_variable_is_not_written(tmp_path):
    source, attrs = saved(ways.module, ways.weights, tmp_path), {"dtype": gr.DType.FLOAT32}
    makers = {
        "does not feed it": lambda b: b.Placeholder(**attrs),
        "nothing restores": lambda b: b.ReadVariableOp(
            b.VarHandleOp(shape=[1, 4], shared_name="new", **attrs), **attrs
        ),
    }
    for message, make in makers.items():
        model = gr.load(source)
        model.signatures["serving_default"].inputs["x"].values[0].redirect(
            make(gr.Builder(model.graph))
        )
        with pytest.raises(gr.ModelError, match=message):
            gr.run(model, "prune")
            gr.save(model, tmp_path / "out")


@pytest.mark.parametrize("version", [v1.train.SaverDef.V1, v1.train.SaverDef.V2])
def test_any_checkpoint_of_a_meta_graph_reaches_tf_serving(tmp_path, version):
    with tf.Graph().as_default(), v1.Session() as session:
        halves = v1.fixed_size_partitioner(2)
        w = v1.get_variable("w", [4], initializer=v1.ones_initializer(), partitioner=halves)
        tf.add(v1.placeholder(tf.float32, [None, 4], name="x"), w, name="y")
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver(write_version=version).save(session, str(tmp_path / "model"))
    gr.save(gr.load(f"{prefix}.meta", outputs=["y"]), tmp_path / "out", format="saved_model")

    for loader in LOADERS:
        (actual,) = run_saved_model(tmp_path / "out", [("serving_default", {"x": ways.X})], loader)
        np.testing.assert_equal(actual["y"], ways.X + 1)


def test_a_partitioned_entry_may_have_any_key(tmp_path):
    keys, slices = [b"a\xff\0"] * 2, ["2 0,1", "2 1,1"]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"),
        tensor_names=keys,
        shape_and_slices=slices,
        tensors=[[1.0], [2.0]],
    )
    reader = bundle.Reader(tmp_path / "c")
    assert [reader.read(key).tolist() for key in reader.entries] == [[1, 2]]


def test_a_tf1_model_without_a_saver_or_a_main_op_is_repaired(cli, tmp_path):
    ways.tf1_builder(
        [ways.sharded, ways.weights, ways.static_table], tmp_path, str(tmp_path / "in")
    )
    expected = run_saved_model(tmp_path / "in", calls := [("serving_default", {"x": ways.X})])
    message = gr.load(tmp_path / "in").to_proto()
    (meta,) = message.meta_graphs
    meta.ClearField("saver_def")
    del meta.collection_def["saved_model_main_op"]
    (tmp_path / "in" / "saved_model.pb").write_bytes(message.SerializeToString())

    status, text, _ = cli("check", tmp_path / "in")
    assert status == 1 and text.count("repair_variables") == 4
    for passes in ("repair_variables", "serve"):
        assert cli("rewrite", tmp_path / "in", tmp_path / passes, f"--passes={passes}")[0] == 0
        for loader in LOADERS:
            assert_same_values(
                expected, run_saved_model(tmp_path / passes, calls, loader), atol=1e-6
            )

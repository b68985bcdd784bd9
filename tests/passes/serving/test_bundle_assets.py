import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, rewritten
from tests.support.loaders import LOADERS, run_saved_model
from tests.support.sequence_models import keras_version
from tests.support.tf1 import v1

WORDS = tf.TensorSpec([None], tf.string, name="x")
CALLS = [("serving_default", {"x": np.array([b"blue", b"pink"], object)})]


def vocabulary(file, words="red green blue"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(words.split()))
    return str(file)


class FromPath(tf.lookup.KeyValueTensorInitializer):
    """Reads a file that the export does not track."""

    def __init__(self, path):
        super().__init__([""], np.int64([0]))
        self.path = path

    def initialize(self, table):
        return tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table.resource_handle, filename=self.path, key_index=-2, value_index=-1
        )


def from_tf1(folder, *paths):
    with tf.Graph().as_default(), v1.Session() as session:
        x, ids, fillers = v1.placeholder(tf.string, [None]), [], []
        for name, path in enumerate(paths):
            table = tf.raw_ops.HashTableV2(
                key_dtype=tf.string, value_dtype=tf.int64, shared_name=str(name)
            )
            fillers.append(
                tf.raw_ops.InitializeTableFromTextFileV2(
                    table_handle=table, filename=path, key_index=-2, value_index=-1
                )
            )
            ids.append(
                tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=np.int64(-1))
            )
        outputs = {"y": tf.concat(ids, 0)}
        v1.saved_model.simple_save(session, str(folder), {"x": x}, outputs, tf.group(fillers))
    return folder


def from_keras(version):
    def build(folder, path):
        table = tf.lookup.StaticHashTable(FromPath(path), -1)
        layer = keras_version(version).layers.Embedding(4, 1)
        layer.build([None])
        layer.set_weights([np.arange(-1, 3, dtype="f")[:, None]])
        weights = [getattr(w, "_value", w) for w in layer.weights]
        return export(folder, lambda x: layer(table.lookup(x) + 1), WORDS, t=table, w=weights)

    return build


def assert_answers(folder, expected):
    for loader in LOADERS:
        ((answer,),) = (each.values() for each in run_saved_model(folder, CALLS, loader))
        assert np.ravel(answer).tolist() == expected, loader


@pytest.mark.parametrize("build", [from_tf1, from_keras(2), from_keras(3)])
def test_the_model_answers_where_the_file_is_gone(build, tmp_path):
    source = build(tmp_path / "m", vocabulary(tmp_path / "data" / "colours.txt"))
    (tmp_path / "data").rename(tmp_path / "moved")
    bundling = gr.passes.BundleAssets(folder=tmp_path / "moved")

    target, _ = rewritten(source, bundling)
    shutil.rmtree(tmp_path / "moved")

    assert os.listdir(target / "assets") == ["colours.txt"]
    assert_answers(target, [2, -1])
    assert_answers(rewritten(target, "serve", name="served")[0], [2, -1])
    assert "outside_file" not in {problem.kind for problem in gr.check(target).problems}
    assert not gr.run(gr.load(target), gr.passes.BundleAssets(folder=tmp_path)).changed


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    source = from_tf1(tmp_path / "m", "/data/en/words.txt", r"C:\data\de\words.txt")
    bundling = gr.passes.BundleAssets(folder=tmp_path / "given")
    vocabulary(tmp_path / "given" / "words.txt")
    with pytest.raises(gr.UsageError, match="subfolder"):
        rewritten(source, bundling)

    vocabulary(tmp_path / "given" / "de" / "words.txt", "pink blue")

    assert_answers(rewritten(source, bundling)[0], [2, -1, 1, 0])


def test_nothing_outside_the_folder_is_read(tmp_path):
    secret, given = vocabulary(tmp_path / "secret.txt"), tmp_path / "given"
    given.mkdir()
    source = from_tf1(tmp_path / "m", secret, "../secret.txt")
    with pytest.raises(gr.UsageError, match=r"no file with the name of .*secret.txt"):
        rewritten(source, gr.passes.BundleAssets(folder=given))
    (given / "secret.txt").symlink_to(secret)
    with pytest.raises(gr.UsageError, match="a link that leads out"):
        rewritten(source, gr.passes.BundleAssets(folder=given))
    with pytest.raises(gr.UsageError, match="not a local folder"):
        rewritten(source, gr.passes.BundleAssets(folder=secret))


def test_a_lost_asset_is_put_back(tmp_path):
    path = vocabulary(tmp_path / "data" / "colours.txt")
    table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1), -1
    )
    source = export(tmp_path / "m", lambda x: table.lookup(x), WORDS, table=table)
    shutil.rmtree(source / "assets")

    assert_answers(rewritten(source, gr.passes.BundleAssets(folder=tmp_path / "data"))[0], [2, -1])


def test_a_file_that_requests_read_is_named(tmp_path):
    path = vocabulary(tmp_path / "colours.txt")
    source = export(tmp_path / "m", lambda x: x + tf.io.read_file(path), WORDS)

    _, report = rewritten(source, gr.passes.BundleAssets(folder=tmp_path))

    assert not report.changed
    assert "colours.txt' stays outside" in report.passes[0].warnings[0]

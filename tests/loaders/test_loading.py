import codecs
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import text_format

import graphrewrite as gr
from graphrewrite.ir.core.module import source_of

TESTDATA = Path(__file__).parents[2] / "testdata"
DEMO = TESTDATA / "demo"
TEXT = TESTDATA / "passes" / "sink_into_branches" / "chain.pbtxt"


def messages():
    saved_model = gr.load(DEMO).to_proto()
    meta_graph = saved_model.meta_graphs[0]
    return {"saved_model": saved_model, "meta_graph": meta_graph, "graph_def": meta_graph.graph_def}


@pytest.mark.parametrize("kind", ["saved_model", "meta_graph", "graph_def"])
@pytest.mark.parametrize("is_text", [False, True])
def test_the_kind_is_recognised_by_content(tmp_path, kind, is_text):
    message, file = messages()[kind], tmp_path / ("model.pb" if is_text else "model.pbtxt")
    text = text_format.MessageToString(message).encode()
    file.write_bytes(text if is_text else message.SerializeToString())
    model = gr.load(file)
    assert (model.kind, model.to_proto()) == (kind, message)


@pytest.mark.parametrize("name_length", [7, 8, 9, 30, 35, 97, 120])
def test_a_binary_graph_that_begins_like_text(tmp_path, name_length):
    message = tf.compat.v1.GraphDef(node=[{"name": "node".ljust(name_length, "a"), "op": "NoOp"}])
    (tmp_path / "g").write_bytes(message.SerializeToString())
    assert gr.load(tmp_path / "g").to_proto() == message


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: f"\n\n# Übung\n{text}".replace("\n", "\r\n").encode(),
    ],
)
def test_text_as_people_save_it(tmp_path, encode):
    (tmp_path / "graph.txt").write_bytes(encode(TEXT.read_text()))
    assert gr.load(tmp_path / "graph.txt").to_proto() == gr.load(TEXT).to_proto()


def test_the_ways_to_name_a_saved_model(tmp_path):
    base = tmp_path / "mein Modell ü"
    shutil.copytree(DEMO, base / "007")
    (tmp_path / "link").symlink_to(base)
    for index, path in enumerate([f"{base}/", base / "007" / "saved_model.pb", tmp_path / "link"]):
        gr.save(gr.load(path), tmp_path / f"öut {index}")
        assert (tmp_path / f"öut {index}" / "variables" / "variables.index").exists()


def test_a_folder_of_versions_is_read_as_the_server_reads_it(tmp_path):
    for name in ("9", "010", "newest"):
        shutil.copytree(DEMO, tmp_path / name)
    (tmp_path / "99").write_text("A file is no version.")
    with pytest.warns(gr.ModelWarning, match="2 versions. The highest is read: 010"):
        assert source_of(gr.load(tmp_path)).folder == tmp_path / "010"
    (tmp_path / "10").mkdir()
    with pytest.raises(gr.UsageError, match="versions 010 and 10"):
        gr.load(tmp_path)
    (tmp_path / "11").mkdir()
    with pytest.raises(gr.ModelError, match="11 is the highest version, but holds no model"):
        gr.load(tmp_path)


def test_tags_choose_a_meta_graph_and_the_others_pass_through():
    message = messages()["saved_model"]
    message.meta_graphs.append(message.meta_graphs[0])
    message.meta_graphs[1].meta_info_def.tags.append("gpu")
    for tags in (None, "train"):
        with pytest.raises(gr.UsageError, match="'serve'; 'gpu,serve'"):
            gr.from_proto(message, tags=tags)
    result = gr.rewrite(message, tags="serve,gpu")
    assert result.meta_graphs[0] == message.meta_graphs[0]
    assert result.meta_graphs[1] != message.meta_graphs[1]


def test_an_unknown_output_gets_the_nearest_name():
    with pytest.raises(gr.UsageError, match="Did you mean 'shared'"):
        gr.load(TEXT, outputs=["shard:0"])


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return buffer.getvalue()


def tarred(mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.add(TEXT, "graph")
    return buffer.getvalue()


FOREIGN = {
    "a .keras file": lambda: zipped("metadata.json"),
    "a Keras HDF5": lambda: b"\x89HDF\r\n\x1a\n" + bytes(64),
    "a TFLite model": lambda: b"\x1c\0\0\0TFL3" + bytes(64),
    "an ONNX model": lambda: b"\x08\x08\x12\x07pytorch",
    "an archive. Unpack": lambda: zipped("saved_model.pb"),
    "an archive. Unpack it": lambda: tarred("w"),
    "an archive. Unpack it,": lambda: tarred("w:gz"),
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "a checkpoint": (DEMO / "variables" / "variables.index").read_bytes,
    "is empty": lambda: b"",
    "truncated": lambda: (DEMO / "saved_model.pb").read_bytes()[:5000],
    "another kind": lambda: b"name,age\nAda,36\n",
    "not a valid text GraphDef": lambda: TEXT.read_bytes()[:400],
    "more than 100 deep": lambda: b"node {" + b'attr { key: "a" value { func {' * 40 + b"}" * 121,
    "100 deep": lambda: b"node {" + b'attr { key: "a" value { func {' * 5000,
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_foreign_file_is_named(tmp_path, message):
    (tmp_path / "model.pb").write_bytes(FOREIGN[message]())
    with pytest.raises(gr.ModelError, match=message):
        gr.load(tmp_path / "model.pb")


def test_a_foreign_folder_is_named(tmp_path):
    (tmp_path / "saved_model.cpb").write_bytes(b"chunks")
    expected = {
        tmp_path: "chunked SavedModel",
        tmp_path / "saved_model.cpb": "chunked SavedModel",
        tmp_path / "absent": "no such file",
        DEMO / "variables": "a checkpoint",
        DEMO / "variables" / "variables": "the prefix of a checkpoint",
    }
    for path, message in expected.items():
        with pytest.raises(gr.ModelError, match=message):
            gr.load(path)


def test_a_link_that_loops_is_refused(tmp_path):
    shutil.copytree(DEMO, tmp_path / "in")
    (tmp_path / "in" / "variables" / "again").symlink_to(tmp_path / "in")
    with pytest.raises(gr.ModelError, match="link to a folder that holds it"):
        gr.load(tmp_path / "in")

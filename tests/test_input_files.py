"""No output of any command touches one of its inputs."""

import shutil
import uuid

import fsspec
import numpy as np
import pytest
import tensorflow as tf
from fsspec.implementations.memory import MemoryFileSystem

import graphrewrite as gr
from tests.support.graphs import export

PLUGIN = """
import graphrewrite as gr

class Idle(gr.GraphPass):
    def run(self, graph, ctx):
        pass
"""
GRAPH = "rewrite model {} --output_format=graph_def --overwrite"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    w, spec = tf.Variable([2.0, 3.0]), tf.TensorSpec([None, 2], name="x")
    return export(tmp_path_factory.mktemp("inputs") / "model", lambda x: x * w, spec, w=w)


@pytest.fixture
def folder(model, tmp_path, monkeypatch):
    for name in ("model", "head", "versions/1"):
        shutil.copytree(model, tmp_path / name)
    shutil.make_archive(tmp_path / "head" / "packed", "zip", model)
    (tmp_path / "dumps").mkdir()
    for name, text in {
        **dict.fromkeys(("feeds.json", "feeds.onnx"), '{"instances": [[1.0, 2.0]]}'),
        **dict.fromkeys(("labels", "dumps/000_input.txt", "dumps/007_labels.txt"), "cat\ndog\n"),
        "config.json": 'passes: "prune"',
        "outer": "--flagfile=flags.dot",
        "flags.dot": "--tags=serve",
        "plugin.py": PLUGIN,
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.json").symlink_to("feeds.json")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize(
    "command",
    [
        "rewrite model head --passes=prepend(model='head') --overwrite",
        "rewrite model head/inner --passes=append(model='head/saved_model.pb')",
        "rewrite model versions/1 --passes=append(model='versions') --overwrite",
        "rewrite model out --passes=append(model='head') --dump_dir=head/dumps",
        "rewrite model out --passes=append(model='head') --report=head/report.json",
        "rewrite model out --passes=add_warmup(feeds='feeds.json') --report=link.json",
        "rewrite model out --verify --feeds=link.json --report=feeds.json",
        "rewrite model out --config=config.json --report=config.json",
        "rewrite model out --passes=add_top_k(output='output_0',k=1,labels='dumps/007_labels.txt') "
        "--dump_dir=dumps --overwrite",
        GRAPH.format("labels") + " --passes=add_top_k(output='output_0',k=1,labels='labels')",
        GRAPH.format("plugin.py") + " --plugin=plugin.py",
        GRAPH.format("outer") + " --flagfile outer",
        "reduce model head --passes=append(model='head') --overwrite",
        "reduce model feeds.json --passes=serve --feeds=feeds.json --overwrite",
        "draw model flags.dot --flagfile=outer",
        "profile model --feeds=feeds.json --trace=feeds.json",
        "tune model out --feeds=feeds.json --save_config=feeds.json",
        "convert model feeds.onnx --feeds=feeds.onnx --overwrite",
        "rewrite zip://::file://{}/head/packed.zip head --overwrite",
        "rewrite simplecache::file://{}/model model --overwrite",
        "rewrite model simplecache::file://{}/model --overwrite",
    ],
)
def test_a_command_refuses_to_write_over_an_input(cli, folder, command):
    if command.startswith("convert"):
        pytest.importorskip("tf2onnx")
    before = contents(folder)
    status, _, error = cli(*(word.format(folder) for word in command.split()))
    assert status == 2 and "would change the input" in error, error
    assert contents(folder) == before


def test_an_input_is_protected_only_while_its_command_runs(cli, folder):
    assert cli("rewrite", "model", "versions/2", "--passes=append(model='versions')")[0] == 0
    assert cli("rewrite", "model", "versions/1", "--overwrite")[0] == 0


def test_the_library_protects_feeds_op_libraries_and_joined_models(folder, monkeypatch):
    with pytest.raises(gr.UsageError, match="would change the input"):
        gr.profile("model", feeds=folder / "feeds.json", trace="feeds.json")
    monkeypatch.setattr(tf, "load_op_library", lambda path: None)
    with pytest.raises(gr.UsageError, match="would change the input"):
        gr.draw("model", "flags.dot", op_libraries=["flags.dot"])
    joined = gr.load("model")
    gr.run(joined, "prepend(model='head')")
    with pytest.raises(gr.UsageError, match="would change the input"):
        gr.save(joined.copy(), "head", overwrite=True)


@pytest.fixture
def url(model):
    gr.save(gr.load(model), url := f"memory://{uuid.uuid4().hex}/model")
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("chain", ["filecache::{}/model", "dir://model::{}"])
def test_a_url_is_the_same_through_another_file_system(url, chain):
    other = chain.format(url.removesuffix("/model"))
    for source, target in ((other, url), (url, other)):
        with pytest.raises(gr.UsageError, match="would change the input"):
            gr.save(gr.load(source), target, overwrite=True)


@pytest.mark.parametrize("format", ["zip", "tar"])
@pytest.mark.parametrize("inside", ["", "saved_model.pb"])
def test_a_model_at_the_root_of_an_archive_has_its_weights(model, tmp_path, format, inside):
    archive = shutil.make_archive(tmp_path / "packed", format, model)
    gr.save(gr.load(f"{format}://{inside}::{archive}"), tmp_path / "out")
    np.testing.assert_array_equal(gr.load(tmp_path / "out").variables["Variable"].numpy(), [2, 3])


def test_a_checkpoint_that_is_served_but_not_listed_is_not_left_behind(url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(gr.ModelError, match="lose its weights"):
        patch.setattr(MemoryFileSystem, "ls", lambda *_, **__: [])
        gr.load(f"{url}/saved_model.pb")

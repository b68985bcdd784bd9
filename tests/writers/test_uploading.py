"""Models at URLs. Only fsspec's memory and a moto server on loopback are ever contacted."""

import gc
import itertools
import json
import logging
import os
import sys
import tempfile
import uuid

import fsspec
import numpy as np
import pytest
import tensorflow as tf
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder
from tests.support.views import DEMO

v1 = tf.compat.v1
X = np.ones((1, 3), np.float32)


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        for name in [n for n in os.environ if n.startswith("AWS_") or n.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        server.start()
        options = {
            "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        patch.setitem(fsspec.config.conf, "s3", options)
        fsspec.filesystem("s3").mkdir("models")
        yield "s3://models"
        server.stop()


@pytest.fixture
def memory():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fs, path = fsspec.url_to_fs(url)
    if fs.exists(path):
        fs.rm(path, recursive=True)


@pytest.fixture(params=["memory", "s3"])
def bucket(request):
    return f"{request.getfixturevalue(request.param)}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two with the same files and shapes, so that any mixture of them would load."""
    folder = tmp_path_factory.mktemp("models")

    def build(number):
        text = folder / str(number) / "offset[1].txt"
        text.parent.mkdir()
        text.write_text(str(100 * number))
        weight, asset = tf.Variable(10.0 * number), tf.saved_model.Asset(text)

        def call(x):
            return x * number + weight + tf.strings.to_number(tf.io.read_file(asset))

        signatures = {"serving_default": (call, tf.TensorSpec((None, 3), name="x"))}
        return gr.load(export(folder / f"model{number}", signatures, weight=weight, asset=asset))

    return build(1), build(2)


def files_at(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return {name.removeprefix(path): fs.cat_file(name) for name in fs.find(path)}


def answer(url):
    return gr.load(url).to_callable()(x=X)["output_0"].numpy()[0, 0]


def test_a_keras_model_goes_from_an_object_through_serve_to_a_bucket_and_back(bucket):
    import keras

    layers = [keras.layers.Dense(200), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    trained = keras.Sequential([keras.Input((3,), name="x"), *layers])
    model = gr.from_object(trained)
    gr.run(model, "serve")
    gr.save(model, f"{bucket}/1")
    [result] = gr.load(bucket).to_callable()(x=X).values()  # A base folder with one version.
    np.testing.assert_allclose(result, trained(X), atol=1e-5)


def test_every_file_survives_the_way_there_and_back(bucket, models, tmp_path):
    gr.save(models[0], bucket)
    gr.save(gr.load(f"{bucket}/saved_model.pb"), tmp_path / "back")
    assert files_at(str(tmp_path / "back")) == files_at(bucket)
    assert gr.diff(models[0], bucket).is_same
    assert answer(f"{bucket}/") == 111


@pytest.mark.parametrize(
    ("bucket", "replaces", "stays_down"),
    [*itertools.product(["memory"], [False, True], [False, True]), ("s3", True, False)],
    indirect=["bucket"],
)
def test_a_failure_at_each_request_leaves_nothing_that_loads_wrongly(
    bucket, models, monkeypatch, replaces, stays_down
):
    """Also after every request on the way, since a kill or a reader can come at any time."""
    old, new = (f"{bucket}/{name}" for name in ("old", "new"))
    for model, url in zip(models, (old, new), strict=True):
        gr.save(model, url)
    whole, fs = [files_at(old), files_at(new)], fsspec.url_to_fs(bucket)[0]

    def assert_whole_or_absent(url):
        found = files_at(url)
        assert "/saved_model.pb" not in found or found in whole

    for failing in itertools.count():
        url, requests = f"{bucket}/{failing}", itertools.count()
        if replaces:
            gr.save(models[0], url)

        def unreliable(real, url=url, requests=requests, failing=failing):
            def request(*args, **options):
                number = next(requests)
                if number == failing or (stays_down and number > failing):
                    raise ConnectionError("the network is down")
                real(*args, **options)
                if failing == 0 or number >= failing - 1:
                    assert_whole_or_absent(url)

            return request

        with monkeypatch.context() as patch:
            for name in ("put_file", "rm_file"):
                patch.setattr(fs, name, unreliable(getattr(fs, name)))
            try:
                gr.save(models[1], url, overwrite=True)
                break
            except gr.ModelError as error:
                assert "the network is down" in str(error)
        assert_whole_or_absent(url)
        if not (replaces or stays_down):
            assert not fs.exists(url)
        gr.save(models[1], url, overwrite=True)  # Whatever was left is no obstacle.
    assert failing == len(whole[1]) * (1 + replaces)
    assert files_at(url) == whole[1]


def test_only_a_model_is_replaced_and_only_when_asked(bucket, models):
    gr.save(models[0], f"{bucket}/1")
    fs = fsspec.url_to_fs(bucket)[0]
    fs.pipe_file(f"{bucket}/1/assets.extra/stale", b"old")
    with pytest.raises(gr.UsageError, match="exists"):
        gr.save(models[1], f"{bucket}/1")
    with pytest.raises(gr.UsageError, match="not a model"):
        gr.save(models[1], bucket, overwrite=True)
    for output in (f"{bucket}/1", f"{bucket}/1/inner", bucket):
        with pytest.raises(gr.UsageError, match="would change the input"):
            gr.save(gr.load(f"{bucket}/1"), output, overwrite=True)
    gr.save(models[1], f"{bucket}/1", overwrite=True)
    assert "/assets.extra/stale" not in files_at(f"{bucket}/1")
    assert answer(f"{bucket}/1") == 222


def test_graph_files_and_the_checkpoint_of_a_meta_graph(bucket, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("w", initializer=3.0)
        tf.multiply(placeholder(), weight, name="y")
        session.run(weight.initializer)
        prefix = v1.train.Saver().save(session, str(tmp_path / "model"))
    fsspec.url_to_fs(bucket)[0].pipe_file(f"{bucket}/m", b"not a checkpoint")
    for overwrite in (False, True):
        gr.save(gr.load(f"{prefix}.meta"), f"{bucket}/m.meta", overwrite=overwrite)
    assert set(files_at(bucket)) == {"/m", "/m.meta", "/m.index", "/m.data-00000-of-00001"}
    assert gr.diff(f"{prefix}.meta", f"{bucket}/m.meta").is_same

    gr.save(graph(lambda: -placeholder()), f"{bucket}/graph.pbtxt")
    assert b'op: "Neg"' in files_at(bucket)["/graph.pbtxt"]
    assert gr.load(f"{bucket}/graph.pbtxt").kind == "graph_def"


def test_the_commands_take_urls(memory, cli):
    model, report, drawing = (f"{memory}/{name}" for name in ("1", "report.json", "graph.dot"))
    status, out, _ = cli("rewrite", DEMO, model, f"--report={report}")
    assert (status, out.splitlines()[-1]) == (0, f"Wrote {model}")
    assert cli("rewrite", model, f"{memory}/2", "--passes=")[0] == 0
    assert cli("diff", model, f"{memory}/2")[0] == cli("check", model)[0] == 0
    assert cli("draw", model, drawing)[0] == 0
    assert f"graphrewrite rewrite {model} OUT" in cli("inspect", model)[1]
    assert json.loads(files_at(memory)["/report.json"])["changed"]
    assert files_at(memory)["/graph.dot"].startswith(b"digraph")
    assert "The highest is read: 2" in cli("inspect", memory)[2]
    assert f"{memory}/3 is not there" in cli("inspect", f"{memory}/3")[2]
    assert "local folder" in cli("rewrite", DEMO, f"{memory}/3", f"--dump_dir={memory}/dumps")[2]
    assert cli("rewrite", memory, memory, "--next_version")[1].endswith(f"Wrote {memory}/3\n")


def test_a_file_url_is_a_local_path(models, tmp_path):
    gr.save(models[0], f"file://{tmp_path}/model")
    with pytest.raises(gr.UsageError, match="would change the input"):
        gr.save(gr.load(tmp_path / "model"), f"file://{tmp_path}/model", overwrite=True)
    assert answer(f"file://{tmp_path}/model") == 111


def test_the_local_copy_lasts_as_long_as_the_model(memory, models, tmp_path, monkeypatch, caplog):
    gr.save(models[0], memory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with caplog.at_level(logging.INFO, "graphrewrite.progress"):
        copy = gr.load(memory).copy()
    assert "Downloading variables.index" in caplog.messages
    gc.collect()
    assert copy.to_callable()(x=X)["output_0"][0, 0] == 111
    with pytest.raises(gr.ModelError):
        gr.load(f"{memory}/fingerprint.pb")
    del copy
    gc.collect()
    assert not list(tmp_path.glob("graphrewrite-*"))


def test_an_imported_model_keeps_its_files_until_the_result_is_saved(memory, models):
    gr.save(models[1], f"{memory}/second")
    model = models[0].copy()
    report = gr.run(model, f"append(model='{memory}/second')")
    gc.collect()
    gr.save(model, f"{memory}/joined")
    assert report.changed and answer(f"{memory}/joined") == 111 * 2 + 220


def test_a_model_that_is_replaced_during_the_download_is_refused(memory, models, monkeypatch):
    gr.save(models[0], memory)
    fs = fsspec.filesystem("memory")
    get_file = fs.get_file

    def replacing(remote, *args, **options):
        if remote.endswith("variables.index"):
            gr.save(models[1], memory, overwrite=True)
        get_file(remote, *args, **options)

    monkeypatch.setattr(fs, "get_file", replacing)
    with pytest.raises(gr.ModelError, match="replaced while it was read"):
        gr.load(memory)


def test_an_object_cannot_be_downloaded_to_outside_the_copy(memory, models):
    gr.save(models[0], memory)
    fsspec.filesystem("memory").pipe_file(f"{memory}/assets/../../escaped", b"")
    with pytest.raises(gr.ModelError, match="unusable name"):
        gr.load(memory)


def test_a_missing_bucket_is_not_created(s3, models):
    with pytest.raises(gr.ModelError, match="Cannot write s3://absent/1"):
        gr.save(models[0], "s3://absent/1")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["models"]


@pytest.mark.parametrize(
    ("missing", "url", "message"),
    [
        ("gcsfs", "gs://bucket/model", "pip install gcsfs"),
        ("fsspec", "s3://bucket/model", "pip install fsspec s3fs"),
        ("nothing", "floppy://model", "knows no file system for floppy://"),
    ],
)
def test_a_missing_driver_is_named(cli, monkeypatch, missing, url, message):
    monkeypatch.setitem(sys.modules, missing, None)
    for words in (["inspect", url], ["rewrite", DEMO, url]):
        status, _, err = cli(*words)
        assert (status, message in err) == (2, True)


def test_a_credential_reaches_no_message_or_report(s3, cli, tmp_path):
    class Guarded(MemoryFileSystem):
        protocol = "guarded"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2].partition("?")[0])

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    url = f"guarded://me:hunter2/secret@{uuid.uuid4().hex}/model"
    page = tmp_path / "report.html"
    runs = [
        cli("rewrite", DEMO, url),
        cli("rewrite", url, tmp_path / "out", f"--report={page}"),
        cli("rewrite", DEMO, url, "--json"),
        cli("inspect", f"{url}?token=hunter2"),
        cli("draw", url, f"{url}.dot", "--json"),
        cli("rewrite", DEMO, tmp_path / "joined", f"--passes=append(model='{url}')", "--json"),
        cli("inspect", url, url, "--json"),
        cli("inspect", f"{url}/absent"),
        cli("inspect", "s3://me:hunter2/secret@models/model", "--json"),  # Its driver quotes parts.
    ]
    assert [status for status, _, _ in runs] == [0, 0, 2, 0, 0, 2, 2, 3, 3]
    for text in (page.read_text(), *(out + err for _, out, err in runs)):
        assert "hunter2" not in text and "secret" not in text
    assert "guarded://***@" in runs[0][1]

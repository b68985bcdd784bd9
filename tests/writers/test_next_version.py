import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.writers import atomic
from tests.support.graphs import export
from tests.support.loaders import assert_same_results

pytestmark = pytest.mark.filterwarnings("ignore::graphrewrite.ModelWarning")


@pytest.fixture
def base(tmp_path):
    w = tf.Variable([2.0, 3.0])
    export(tmp_path / "base" / "009", lambda x: x * w, tf.TensorSpec([2], name="x"), w=w)
    return tmp_path / "base"


def test_a_folder_is_rewritten_into_its_next_version(base, cli):
    assert cli("rewrite", base, base, "--next_version", "--dry_run")[0] == 0
    assert cli("rewrite", base, base, "--next_version")[1].endswith(f"Wrote {base / '010'}\n")
    _, out, note = cli("rewrite", base, f"{base}/", "--next_version", "--passes=serve", "--json")

    assert json.loads(out)["version_path"] == str(base / "011")
    assert "The highest is read: 010" in note
    assert sorted(os.listdir(base)) == ["009", "010", "011"]
    assert_same_results(base / "009", base / "011", [("serving_default", {"x": [1.0, 2.0]})])


def test_writers_at_once_get_a_number_each(base):
    models, new = [gr.load(base) for _ in range(6)], base.with_name("new")
    with ThreadPoolExecutor(6) as pool:
        paths = list(pool.map(lambda model: gr.save_next_version(model, new), models))

    assert sorted(paths) == sorted(map(str, new.iterdir())) == [f"{new}/{n}" for n in range(1, 7)]
    assert all(sorted(os.listdir(path)) == sorted(os.listdir(base / "009")) for path in paths)


def test_a_failed_write_leaves_no_version(base, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(atomic, "write_pieces", fail)
    with pytest.raises(gr.ModelError, match="No space left"):
        gr.save_next_version(gr.load(base), base)
    assert os.listdir(base) == ["009"]


@pytest.mark.parametrize(
    ("place", "flag", "message"),
    [
        ("009", "--passes=", "is a model itself"),
        ("009/variables", "--passes=", "would change the input"),
        ("009/saved_model.pb", "--passes=", "Not a directory"),
        (".", "--output_format=graph_def", "A version is no graph_def"),
        (".", "--overwrite", "not allowed with"),
    ],
)
def test_refusals(base, cli, place, flag, message):
    status, _, error = cli("rewrite", base, base / place, "--next_version", flag)

    assert status == 2
    assert message in error
    assert os.listdir(base) == ["009"]

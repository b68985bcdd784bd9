"""What was written for and by the first release, 0.1.0, keeps working. Never update these files.

`served` and `report.json` are what that release made of `export` with `config.pbtxt`, and
`program_output.json` is what `program.py` printed with it.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import json_format

import graphrewrite as gr
from graphrewrite.pipeline import report_pb2
from tests.support.loaders import LOADERS, assert_same_results, run_saved_model
from tests.support.verifying import worker  # noqa: F401

FILES = Path(__file__).parents[1] / "testdata" / "first_release"
CALLS = [("serving_default", {"word": np.array([b"dog", b"cat", b"eel"], object)})]
PROBABILITIES = [0.49533597, 0.48585477, 0.4638219]


def json_types(value, path=""):
    """The path and type of everything in a JSON value."""
    found = {(path, type(value))}
    if isinstance(value, dict) and not path.endswith("counts"):  # Each pass names its own counts.
        found.update(*(json_types(item, f"{path}.{key}") for key, item in value.items()))
    elif isinstance(value, list):
        found.update(*(json_types(item, f"{path}[]") for item in value))
    return found


def test_its_program_prints_the_same(tmp_path, capsys):
    runpy.run_path(str(FILES / "program.py"))["main"](FILES / "export", tmp_path / "out")
    assert capsys.readouterr().out == (FILES / "program_output.json").read_text()


def test_its_configuration_gives_the_same_answers_and_every_field_of_its_report(cli, tmp_path):
    flags = (f"--config={FILES}/config.pbtxt", f"--report={tmp_path}/report.json")
    assert cli("rewrite", FILES / "export", tmp_path / "out", *flags)[0] == 0
    assert_same_results(FILES / "served", tmp_path / "out", CALLS, rtol=1e-5)

    old, new = (json.loads((folder / "report.json").read_text()) for folder in (FILES, tmp_path))
    assert json_types(old) <= json_types(new)
    for key in ("format_version", "pipeline", "changed", "before"):
        assert old[key] == new[key]
    assert json_format.ParseDict(old, report_pb2.Report()).passes[0].name == "rename_outputs"


@pytest.mark.parametrize("passes", ["", "prepare", "serve"])
def test_its_served_model_can_be_rewritten_again(tmp_path, passes):
    model = gr.load(FILES / "served")
    assert model.check() == []
    gr.run(model, passes)
    gr.save(model, tmp_path / "out")
    for loader in LOADERS:
        [outputs] = run_saved_model(tmp_path / "out", CALLS, loader)
        np.testing.assert_allclose(outputs["probability"], PROBABILITIES, rtol=1e-5)

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import graphrewrite as gr

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "testdata" / "demo"
REWRITE_AND_TELL = """
import sys
from graphrewrite.cli.main import parse_arguments, run_command
assert run_command(parse_arguments(sys.argv[1:])) == 0
print("imported" if "tensorflow" in sys.modules else "light")
"""


def start(*argv, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, argv)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
    )


def test_every_pass_of_prepare_does_something_to_the_demo(cli, tmp_path):
    status, out, err = cli("rewrite", DEMO, tmp_path / "out", f"--report={tmp_path}/report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, err) == (0, "")
    assert [entry["changed"] for entry in report["passes"]] == [True] * 5
    assert all(entry["name"] in out for entry in report["passes"])


def test_a_dry_run_writes_nothing(cli, tmp_path):
    status, out, _ = cli("rewrite", DEMO, tmp_path / "out", "--dry_run", "--json")
    assert status == 0 and json.loads(out)["changed"]
    assert not list(tmp_path.iterdir())


def test_an_empty_pipeline_changes_nothing(cli, tmp_path):
    assert cli("rewrite", DEMO, tmp_path / "out", "--passes=")[0] == 0
    assert gr.load(tmp_path / "out").to_proto() == gr.load(DEMO).to_proto()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_and_a_flagfile(cli, tmp_path, encoding):
    config = '# Ours.\r\npasses: "prepare(device=\'CPU\')"\r\npasses: "fold_branches" tags: "serve"'
    (tmp_path / "config").write_bytes(config.encode(encoding))
    (tmp_path / "flags").write_text(f"--config={tmp_path / 'config'}\n--json\n")
    status, out, _ = cli("rewrite", DEMO, tmp_path / "out", f"--flagfile={tmp_path / 'flags'}")
    assert (status, json.loads(out)["pipeline"]) == (0, "prepare(device='CPU'),fold_branches")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["rewrite", "absent"], 3, "no such file"),
        (["rewrite", ROOT / "LICENSE"], 3, "a file of another kind"),
        (["rewrite", DEMO, "--passes=prepar"], 2, "Did you mean 'prepare'"),
        (["rewrite", DEMO, "--passes=prepare(devic='CPU')"], 2, "Did you mean 'device'"),
        (["rewrite", DEMO, "--pases=prepare"], 2, "Did you mean '--passes'"),
        (["rewrite", DEMO, "--tags=train"], 2, "There are: 'serve'"),
        (["rewrite", DEMO, f"--config={ROOT / 'LICENSE'}"], 2, "not a pipeline configuration"),
        (["rewrite", DEMO, f"--config={os.devnull}"], 2, "names no passes"),
        (["rewrite", DEMO, "--flagfile=absent"], 2, "flag file"),
        (["rewrite", DEMO, "--output_format=graph_def"], 3, "cannot hold the weights"),
        (["rewrite", DEMO, "--op_library=absent.so"], 2, "op library"),
        (["rewite", DEMO], 2, "Did you mean 'rewrite'"),
    ],
)
def test_a_failure_is_a_short_message_and_no_output(cli, tmp_path, arguments, status, message):
    result = cli(*arguments, tmp_path / "out")
    assert result[:2] == (status, "")
    assert message in result[2] and len(result[2].splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_an_existing_output_needs_overwrite(cli, tmp_path):
    flags = [[], [], ["--overwrite"]]
    assert [cli("rewrite", DEMO, tmp_path / "out", *extra)[0] for extra in flags] == [0, 2, 0]


def test_passes_lists_and_describes(cli):
    assert "sink_into_branches" in cli("passes")[1]
    assert "max_bytes: int | None (default None)" in cli("passes", "assign_const_devices")[1]


def test_the_cache_spares_the_import_and_only_ever_costs_time(tmp_path):
    cache = tmp_path / "cache"

    def run(name, seed="0"):
        arguments = ["-c", REWRITE_AND_TELL, "rewrite", DEMO, tmp_path / name]
        return start(*arguments, GRAPHREWRITE_CACHE=str(cache), PYTHONHASHSEED=seed)

    def verdict(process):
        out, err = process.communicate()
        assert process.returncode == 0, err
        return out.split()[-1]

    assert "imported" in list(map(verdict, [run("a"), run("b")]))  # Two first runs at once.
    assert [verdict(run(f"seed{seed}", seed)) for seed in "12"] == ["light"] * 2
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes().replace(b"MatMul", b"MatMuX"))
    assert [verdict(run("damaged")), verdict(run("mended"))] == ["imported", "light"]
    assert len({path.read_bytes() for path in tmp_path.glob("*/saved_model.pb")}) == 1


def test_an_unwritable_cache_is_silent(tmp_path):
    (tmp_path / "file").touch()
    arguments = ["-m", "graphrewrite", "rewrite", DEMO, tmp_path / "out"]
    process = start(*arguments, GRAPHREWRITE_CACHE=str(tmp_path / "file" / "cache"))
    assert (process.communicate()[1], process.returncode) == ("", 0)

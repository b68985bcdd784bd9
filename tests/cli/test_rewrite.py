import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import json_format

import graphrewrite as gr
from graphrewrite.pipeline import report_pb2

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "testdata" / "demo"
GRAPH = ROOT / "testdata" / "passes" / "fold_device_index" / "placed_and_not.pbtxt"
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
        (["rewrite", DEMO, "--passes=prune", "--passes=serve"], 2, "--passes is given twice"),
        (["rewrite", DEMO, "--outputs=a", "--outputs=b"], 2, "--outputs is given twice"),
        (["rewrite", DEMO, "--passes=serve('CPU')"], 2, "serve(device=..., without=...)"),
        (["rewrite", "gs:/bucket/model"], 3, "is a URL"),
        (["--pdb", "rewrite", DEMO], 2, "'--pdb' is not expected"),
        (["rewite", DEMO], 2, "Did you mean 'rewrite'"),
    ],
)
def test_a_failure_is_a_short_message_and_no_output(cli, tmp_path, arguments, status, message):
    result = cli(*arguments, tmp_path / "out")
    assert result[:2] == (status, "")
    assert message in result[2] and len(result[2].splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        (DEMO, "frozen.pb", "Add --output_format=graph_def (and --passes=portable"),
        (DEMO / "saved_model.pb", "out/saved_model.pb", "would be a saved_model"),
        (GRAPH, "export/", "Add --output_format=saved_model"),
        (GRAPH, "model.meta", "Add --output_format=meta_graph"),
        (DEMO, "model.onnx", "not .onnx files"),
        (DEMO, "gs:/bucket/model", "is a URL"),
    ],
)
def test_a_name_that_expects_something_else_is_refused(
    cli, tmp_path, monkeypatch, source, output, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("rewrite", source, output)
    assert status == 2 and message in err
    assert not list(tmp_path.iterdir())


def test_a_format_that_is_spelled_out_may_have_any_name(cli, tmp_path):
    assert cli("rewrite", DEMO, tmp_path / "out.pb", "--output_format=saved_model")[0] == 0


def test_the_report_of_a_graph_def_fits_its_schema(cli, tmp_path):
    out = cli("rewrite", GRAPH, tmp_path / "out.pb", "--output_format=graph_def", "--json")[1]
    assert json_format.Parse(out, report_pb2.Report()).tensor_names["entries"]


def test_a_frozen_graph_says_which_tensor_has_which_key(cli, tmp_path):
    flags = ("--passes=freeze_variables", "--output_format=graph_def")
    out = cli("rewrite", DEMO, tmp_path / "out.pb", *flags)[1]
    assert "  refine is serving_default_refine:0\n  x is serving_default_x:0\n" in out


def test_no_command_shows_the_commands(cli):
    status, _, err = cli()
    assert status == 2 and "draw a graph" in err


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_output_that_cannot_be_printed_is_no_success_and_no_traceback():
    def run(stdout):
        command = [sys.executable, "-m", "graphrewrite", "passes", "prune"]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, cwd=ROOT)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        assert run(closed) == (141, "")
        assert run(full) == (3, "graphrewrite: Cannot print the result: No space left on device.\n")


def test_an_interrupt_while_a_command_is_imported_is_silent():
    script = (
        "import signal; from graphrewrite.cli import main\n"
        "main.parse_arguments = lambda argv: signal.raise_signal(signal.SIGINT)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); main.main()"
    )
    process = start("-c", script)
    assert (process.communicate()[1], process.returncode) == ("", 130)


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

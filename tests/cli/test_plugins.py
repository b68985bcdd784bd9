import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes.registry import PassTable
from graphrewrite.testing import assert_pass_contract
from tests.support import graphs
from tests.support.loaders import LOADERS, assert_same_results, run_saved_model
from tests.support.views import chain

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "writing-passes.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with the files of the guide."""
    for code in blocks("python"):
        (tmp_path / code.split("\n")[0].removeprefix("# ")).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("my_passes", None)


def install(project, package, entry_points):
    folder = project / f"{package}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[graphrewrite.passes]\n{entry_points}")


def test_the_test_in_the_guide_passes(project):
    runpy.run_path("test_my_passes.py")["test_only_the_square_is_left"]()


def test_the_fusion_in_the_guide_works_on_an_export(project):
    rng = np.random.default_rng(0)
    shapes = [(3, 3, 2, 4), *[(4,)] * 4]
    w = [tf.Variable(rng.uniform(0.5, 1, shape), dtype=tf.float32) for shape in shapes]

    def function(x):
        x = tf.nn.conv2d(x, w[0], 2, "SAME")
        return tf.compat.v1.nn.fused_batch_norm(x, *w[1:], is_training=False)[0]

    source = graphs.export(project / "model", function, tf.TensorSpec([None, 5, 5, 2]), w=w)
    fusion = gr.Rules([runpy.run_path("fusion.py")["fold_batch_norm"]])
    model = assert_pass_contract(source, ["freeze_variables,inline_functions", fusion])
    assert not graphs.nodes_of(model, "FusedBatchNormV3")


def test_the_merging_rule_in_the_guide_finds_every_spelling(project, cli):
    w = [
        tf.Variable(np.random.default_rng(n).normal(size=(3, 4)), dtype="float32") for n in range(3)
    ]

    def towers(x):
        image = tf.nn.conv2d(x, w[2][None, None], 1, "SAME")
        layers = [x @ w[0] + 1, 2 * tf.einsum("bhwc,cd->bhwd", x, w[1]), image]
        return {"y": tf.concat([tf.nn.relu(layer) for layer in layers], -1)}

    source = graphs.export(
        project / "model", towers, tf.TensorSpec([None, None, 2, 3], name="x"), w=w
    )
    passes = "--passes=freeze_variables,inline_functions,fold_constants,merge_towers"
    assert cli("rewrite", "model", "out", "--plugin=towers.py", passes)[0] == 0

    assert len(graphs.nodes_of(gr.load("out"), "MatMul", "Einsum", "Conv2D", "BatchMatMulV2")) == 1
    calls = [("serving_default", {"x": np.ones((size, 3, 2, 3))}) for size in (1, 2)]
    assert_same_results(source, project / "out", calls, rtol=1e-5, atol=1e-5)


def test_the_edit_of_weights_in_the_guide_reaches_every_loader(project, cli):
    w = tf.Variable([0.25, -3.0], name="dense/kernel")
    graphs.export(project / "model", lambda x: {"y": x * w}, tf.TensorSpec([2], name="x"), w=w)
    passes = "--passes=zero_small_weights(below=0.5)"
    assert cli("rewrite", "model", "out", "--plugin=weights.py", passes)[0] == 0
    for loader in LOADERS:
        calls = [("serving_default", {"x": [1.0, 1.0]})]
        [answer] = run_saved_model(project / "out", calls, loader)
        assert answer["y"].tolist() == [0, -3]


@pytest.mark.parametrize("code", re.findall(r"`((?:[^`\n]+ = )?b\.[^`]+)`", GUIDE))
def test_the_builder_calls_in_the_guide_work(code):
    graph = graphs.model_of(lambda: graphs.placeholder("x", shape=[None])).graph
    b, x = gr.Builder(graph), graph.value("x")
    values = {"x": x, "y": b.Neg(x), "x2": b.Abs(x), "batch": b.Size(x), "n": b.Size(x)}
    count = graph.node_count
    exec(code, {"gr": gr, "b": b, "flag": True, **values})
    assert graph.node_count > count
    assert not graph.model.check()


def test_the_commands_in_the_guide_work(project, cli):
    def function(x):
        with tf.name_scope("teacher"):
            kept = tf.stop_gradient(x)
        return tf.square(-tf.stop_gradient(-kept))

    graphs.export(project / "model", function, tf.TensorSpec([3]))
    [commands] = blocks("sh")
    lines = commands.replace("\\\n", "").splitlines()
    statuses, outs, _ = zip(*(cli(*shlex.split(line)[1:]) for line in lines), strict=True)
    assert statuses == (0, 0, 0)
    assert re.search(r"remove_stop_gradients +inference .*\n +Options: keep_scope=None", outs[0])
    assert re.search(r"cancel_double_negation +exact +Replaces", outs[0])
    assert "remove_stop_gradients" in outs[1]
    assert "skipped teacher/StopGradient: it is in keep_scope" in outs[2]
    assert [n.op for n in graphs.nodes_of(gr.load("rewritten"), "Neg", "StopGradient")] == [
        "StopGradient"
    ]


def test_a_module_is_a_plugin_too(project, cli):
    flags = ("--plugin=my_passes", "--plugin=my_passes", "--json")
    [page] = json.loads(cli("passes", "remove_stop_gradients", *flags)[1])["passes"]
    assert [(o["name"], o["type"]) for o in page["options"]] == [("keep_scope", "str | None")]


def test_installed_packages_add_passes(project, cli):
    [table] = blocks("toml")
    install(project, "mine", table.partition("\n")[2].replace('"', ""))
    assert "Plugins:\n  cancel_double_negation" in cli("passes")[1]
    assert cli("passes", "--plugin=my_passes")[0] == 0
    assert len(gr.rewrite(chain("abc"), "cancel_double_negation").node) == 2
    assert not hasattr(gr.passes, "RemoveStopGradients")


def test_packages_are_not_searched_for_built_in_names(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", pytest.fail)
    assert gr.rewrite(chain("a"), "prepare,fold_branches") == chain("a")


PASS = "import graphrewrite as gr\nclass {}(gr.GraphPass):\n  def run(self, graph, ctx): {}\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport no_such_thing", r"No module named 'no_such_thing' \(.*bad.py, line 2\)"),
        ("def (", r"SyntaxError.*line 1"),
        ("raise SystemExit(0)", "SystemExit"),
        ("from graphrewrite.passes import FoldBranches", "defines no GraphPass"),
        (
            PASS.format("FoldBranches", "pass"),
            "named 'fold_branches', from graphrewrite itself and",
        ),
        (PASS.format("RemoveStopGradients", "pass"), "from the plugin my_passes.py and from"),
        (PASS.format("Odd", "pass") + "  def __init__(self, size): pass", "must be a dataclass"),
        (PASS.format("Odd", "pass") + "  size: int = 1", "must be a dataclass"),
        (PASS.format("Odd", "pass") + "  guarantee = 'lossy'", "must be one of 'exact'"),
    ],
)
def test_a_broken_plugin_is_a_clear_error(project, cli, code, message):
    (project / "bad.py").write_text(code)
    status, out, err = cli("passes", "--plugin=my_passes.py", "--plugin=bad.py")
    assert (status, out) == (2, "")
    assert re.search(message, err)
    assert "the plugin bad.py" in err
    assert "Traceback" not in err


@pytest.mark.parametrize("plugin", ["absent.py", "absent", "absent.module", "", "./folder"])
def test_a_missing_plugin_is_a_clear_error(project, cli, plugin):
    status, _, err = cli("passes", f"--plugin={plugin}")
    assert status == 2
    assert err.startswith(f"graphrewrite: Cannot load the plugin {plugin}:")


def test_a_failing_plugin_is_not_called_our_bug(project, cli):
    (project / "bad.py").write_text(PASS.format("Divide", "1 / 0"))
    (project / "in.pb").write_bytes(chain("a").SerializeToString())
    status, _, err = cli("rewrite", "in.pb", "out.pb", "--plugin=bad.py", "--passes=divide")
    assert status == 3
    assert re.search(r"The pass divide failed: ZeroDivisionError.*bad.py, line 3\)", err)


def test_what_a_plugin_prints_stays_out_of_the_result(project, cli):
    (project / "loud.py").write_text(PASS.format("Talk", "print('hello')"))
    (project / "in.pb").write_bytes(chain("a").SerializeToString())
    _, out, err = cli("rewrite", "in.pb", "out.pb", "--plugin=loud.py", "--passes=talk", "--json")
    assert (json.loads(out)["pipeline"], err) == ("talk", "hello\n")


@pytest.mark.parametrize(
    ("entry_point", "message"),
    [
        ("broken = no_such_thing:Broken", "Cannot load the entry point 'broken' of theirs"),
        ("whole = my_passes", "is not a pass or a rule"),
        ("other = my_passes:RemoveStopGradients", "its pass is named 'remove_stop_gradients'"),
        ("prune = graphrewrite.passes:Prune", "Two passes are named 'prune'"),
        ("cancel_double_negation = a:b", "of theirs"),
    ],
)
def test_a_broken_package_does_not_hide_the_other_passes(project, cli, entry_point, message):
    install(project, "mine", "cancel_double_negation = my_passes:cancel_double_negation")
    install(project, "theirs", entry_point)
    status, out, err = cli("passes")
    assert status == 2
    assert message in err
    assert "fold_branches" in out


def test_the_reference_has_every_pass_and_notices_a_stale_page(tmp_path, monkeypatch):
    def generate(*flags):
        monkeypatch.setattr(sys, "argv", ["generate", f"--page={page}", *flags])
        runpy.run_path(str(ROOT / "tools" / "generate_pass_reference.py"), run_name="__main__")

    page = tmp_path / "passes.md"
    generate()
    generate("--check")
    text = page.read_text(encoding="utf-8")
    assert set(re.findall(r"^### (\w+)", text, re.MULTILINE)) == set(PassTable().built_in)
    assert set(re.findall(r"\]\(#(\w+)\)", text)) == set(PassTable().built_in)
    assert "| `max_bytes` | `int \\| None` | `None` | Leaves larger constants alone. |" in text
    page.write_text(text.replace("larger", "smaller"), encoding="utf-8")
    with pytest.raises(SystemExit, match="out of date"):
        generate("--check")

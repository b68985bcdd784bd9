import json
import subprocess
import sys

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.analysis.addresses import Addresses
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.dry_run import Forecast, forecast, passes_without_options
from graphrewrite.runtime import tf_import
from graphrewrite.views.summary import summarize
from graphrewrite.views.summary_text import format_summary
from tests.support import graphs
from tests.support.views import DEMO, chain, tangle, written


def test_the_summary_fits_on_a_screen(cli):
    status, out, err = cli("inspect", DEMO)
    assert (status, err) == (0, "")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    for line in (
        "in x float32[?,4] serving_default_x:0",
        "__inference_squash_48 2 nodes, XLA",
        "Control flow 1 If, 1 Case",
        "XLA 1 compiled call",
        "Variables 1, with 16 elements in 64 B",
        "Unregistered none",
    ):
        assert line in lines
    assert len(lines) < 40
    assert max(map(len, out.splitlines())) <= 100


def test_json_gives_types_as_data(cli):
    [entry] = json.loads(cli("inspect", DEMO, "--json")[1])["entries"]
    assert entry["outputs"] == [
        {
            "key": "y",
            "dtype": "float32",
            "shape": [None, 4],
            "tensors": ["StatefulPartitionedCall:0"],
        }
    ]


def test_the_forecast_is_true_and_imports_no_tensorflow():
    script = (
        "import sys; from graphrewrite.cli.main import *\n"
        "status = run_command(parse_arguments(['inspect', sys.argv[1], '--json']))\n"
        "sys.exit(status or 'tensorflow' in sys.modules)"
    )
    warm_up = "import sys, graphrewrite; graphrewrite.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", warm_up, DEMO], check=True, capture_output=True)
    out = subprocess.run([sys.executable, "-c", script, DEMO], check=True, capture_output=True)
    forecasts = json.loads(out.stdout)["passes"]

    model = gr.load(DEMO)
    passes = passes_without_options(PassTable()[name] for name in forecasts)
    assert forecasts == {name: each.name.lower() for name, each in forecast(model, passes).items()}
    assert str(model) == str(gr.load(DEMO))
    assert (forecasts["fold_device_index"], forecasts["fold_branches"]) == ("change", "no_change")
    for step in passes:
        if forecasts[step.name] in ("change", "no_change"):
            assert gr.run(gr.load(DEMO), step).changed is (forecasts[step.name] == "change")


def test_a_pass_that_backs_out_fails_or_needs_tensorflow_is_no_change():
    class BacksOut(gr.GraphPass):
        def run(self, graph, ctx):
            graph.remove(graph.add_constant(1.0))

    class Fails(gr.GraphPass):
        def run(self, graph, ctx):
            raise ValueError

    class Computes(gr.GraphPass):
        guarantee = "edit"

        def run(self, graph, ctx):
            graph["a"].device = "/device:CPU:0"
            tf_import.tensorflow()

    model = gr.from_proto(chain("a"))
    assert list(forecast(model, [BacksOut(), Fails(), Computes()]).values()) == [
        Forecast.NO_CHANGE,
        Forecast.FAILS,
        Forecast.NEEDS_TENSORFLOW,
    ]
    assert tf_import.tensorflow() is tf


def test_tf1_control_flow_and_unregistered_ops_are_counted():
    def build():
        x = graphs.placeholder("x")
        tf.compat.v1.disable_control_flow_v2()
        try:
            tf.while_loop(lambda i, s: i < 3, lambda i, s: (i + 1, s + x), (0, x))
            tf.cond(x > 0, lambda: x, lambda: -x)
        finally:
            tf.compat.v1.enable_control_flow_v2()

    graph = graphs.graph_def(build)
    graph.node.add(name="odd", op="Odd", input=["x"], device="/gpu:0")
    summary = summarize(gr.from_proto(graph))
    assert summary.control_flow == {"TF1 loop": 1, "TF1 branch condition": 1}
    assert summary.unregistered_ops == {"Odd": 1}
    assert summary.devices["/device:GPU:0"] == 1


def test_a_recursive_call_tree_ends():
    summary = summarize(gr.from_proto(tangle()))
    assert "and more; --all lists them" in format_summary(summary, [])
    assert format_summary(summary, [], in_full=True).count(" f_") == 301


@pytest.mark.parametrize(
    ("pattern", "ops"),
    [("DENSE", {"MatMul", "ReadVariableOp"}), ("sigmoid", {"Sigmoid"}), ("part*/t?nh", {"Tanh"})],
)
def test_found_addresses_resolve(cli, pattern, ops):
    found = json.loads(cli("inspect", DEMO, f"--find={pattern}", "--json")[1])["tensors"]
    assert {tensor["op"] for tensor in found} == ops
    addresses = Addresses(gr.load(DEMO))
    assert all(addresses.resolve(t["address"]).name == t["address"] for t in found)


def test_shapes_are_inferred_on_request(tmp_path, cli):
    graph = graphs.graph_def(lambda: tf.negative(graphs.placeholder("x", shape=(2, 3)), "y"))
    path = written(graph, tmp_path / "graph.pb")
    assert cli("inspect", path, "--find=y")[1].startswith("Neg  float32[...]  y:0\n1 tensor. --inf")
    assert cli("inspect", path, "--find=y", "--infer_shapes")[1].startswith("Neg  float32[2,3]")
    assert cli("inspect", path, "--find=nothing")[1] == "No tensor matches.\n"
    assert cli("inspect", path, "--infer_shapes")[0] == 2


def test_functions_and_nodes_are_printed(tmp_path, cli):
    assert cli("inspect", DEMO, "--nodes")[1] == str(gr.load(DEMO))
    assert "  Tanh = Tanh(x)\n" in cli("inspect", DEMO, "--function=squash_48")[1]
    assert "Did you mean" in cli("inspect", DEMO, "--function=__inference_sqush")[2]
    assert "Did you mean 'squash'" in cli("inspect", DEMO, "--function=sqush")[2]
    status, _, err = cli("inspect", written(tangle(9), tmp_path / "graph.pb"), "--function=f")
    assert status == 2
    assert "ambiguous: f_0, f_1" in err

import json
import shlex
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder, v1

KERNEL = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)

PLUGIN = '''
import dataclasses
import graphrewrite as gr

@dataclasses.dataclass(frozen=True, kw_only=True)
class SinToCos(gr.GraphPass):
    """Is wrong."""

    def run(self, graph, ctx):
        for node in graph.find("Sin"):
            node.op = "Cos"
'''


@dataclass(frozen=True, kw_only=True)
class Fragile(gr.GraphPass):
    """Fails at a Sin behind a Tanh, and in another way at any other Sin."""

    def run(self, graph, ctx):
        for node in graph.find("Sin"):
            if node.inputs[0].node.op == "Tanh":
                raise KeyError(node.name)
            raise KeyError("another failure")


@dataclass(frozen=True, kw_only=True)
class DropMinimum(gr.GraphPass):
    """Is wrong only for values above the bound."""

    def run(self, graph, ctx):
        for node in graph.find("Minimum"):
            node.become("Identity", node.inputs[:1])


def layers(x, kernel=KERNEL):
    return tf.nn.softmax(tf.sin(tf.tanh(tf.nn.relu(x @ kernel) + x)) @ kernel)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    kernel, spec = tf.Variable(KERNEL), tf.TensorSpec([None, 3], name="x")
    inner = tf.function(lambda x: layers(x, kernel), autograph=False)
    signatures = {"a": (lambda x: x @ kernel, spec), "b": (lambda x: {"y": inner(x * 2)}, spec)}
    return export(tmp_path_factory.mktemp("saved") / "model", signatures, kernel=kernel)


@pytest.fixture
def frozen(tmp_path):
    gr.save(graph(lambda: layers(placeholder())), tmp_path / "in.pb")
    return tmp_path / "in.pb"


def test_other_answers_shrink_to_one_node_and_the_printed_command_shows_them(saved, cli, tmp_path):
    (plugin := tmp_path / "wrong_pass.py").write_text(PLUGIN)
    flags = ["--passes=sin_to_cos", f"--plugin={plugin}", "--json"]
    status, out, err = cli("reduce", saved, tmp_path / "small", *flags)
    result = json.loads(out)
    assert (status, result["ops"], result["is_complete"]) == (0, {"Sin": 1}, True)
    assert "Nodes: 1, after" in err
    small = gr.load(tmp_path / "small")
    assert list(small.signatures) == ["b"] and not small.variables
    assert cli(*shlex.split(result["command"])[1:])[0] == 1


def test_an_error_stays_the_same_error(saved, tmp_path):
    model = gr.load(saved)
    before = str(model)
    result = gr.reduce(model, tmp_path / "small", passes=Fragile())
    assert result.ops == {"Tanh": 1, "Sin": 1}
    assert str(model) == before
    with pytest.raises(gr.PassError, match="/Sin"):
        gr.run(gr.load(tmp_path / "small"), Fragile())


def test_the_values_that_a_failure_needs_follow_the_cuts(tmp_path):
    model = graph(lambda: tf.sqrt(tf.minimum(tf.square(tf.square(placeholder())), 1e30)))
    feeds = [{"x": [[1, 1, 1]]}, {"x": [[1, 2, 1e8]]}]
    result = gr.reduce(model, tmp_path / "small.pb", passes=DropMinimum(), feeds=feeds)
    assert result.ops == {"Minimum": 1, "Const": 1}
    [value] = np.load(result.feeds).values()
    np.testing.assert_allclose(value, [[1, 16, 1e32]], rtol=1e-5)
    small, wrong = gr.load(result.output), gr.load(result.output)
    gr.run(wrong, DropMinimum())
    assert gr.verify(small, wrong, feeds=result.feeds).differences


@pytest.mark.parametrize("is_tf1", [False, True])
def test_a_command_fails_on_an_op_in_a_loop_and_a_branch(is_tf1, tmp_path):
    def body(i, x):
        return i + 1, v1.cond(i > 0, lambda: tf.exp(tf.math.erf(x)), lambda: x) * 2

    def build():
        return tf.tanh(v1.while_loop(lambda i, x: i < 3, body, (0, placeholder() + 1))[1])

    output = tmp_path / "small model.pbtxt"
    model = graph(build, tf1_control_flow=is_tf1)
    result = gr.reduce(model, output, command="""! grep -q 'op: "Erf"' {}""")
    assert result.command.endswith(f"'{output}'")
    assert {"Exp", "Tanh", "Mul"}.isdisjoint(result.ops) and "Erf" in result.ops
    assert is_tf1 or result.ops == {"Erf": 1}
    assert gr.verify(output, output)


def test_a_checkpointed_meta_graph_keeps_the_variable_that_fails(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.identity(layers(placeholder(), v1.Variable(KERNEL, name="kernel")), name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    command = "! (grep -aq Relu {} && grep -aq VarHandleOp {})"
    result = gr.reduce(
        tmp_path / "model.meta", tmp_path / "small.meta", command=command, outputs="y"
    )
    assert "Relu" in result.ops and "Softmax" not in result.ops
    np.testing.assert_array_equal(gr.load(result.output).variables["kernel"].numpy(), KERNEL)


def test_a_conversion_fails_on_one_op(tmp_path):
    model = graph(lambda: tf.tanh(tf.math.digamma(tf.exp(placeholder()))))
    result = gr.reduce(model, tmp_path / "small.pb", target="tflite")
    assert result.ops == {"Digamma": 1}
    assert result.command.startswith(f"graphrewrite convert {result.output} converted.tflite")


def test_the_best_so_far_is_written_when_the_time_is_up(frozen, cli, tmp_path):
    status, out, _ = cli(
        "reduce", frozen, tmp_path / "o.pb", "--command=false {}", "--seconds=1e-6"
    )
    assert status == 0 and "The time ran out" in out
    assert gr.diff(frozen, tmp_path / "o.pb").is_same


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("o.pb", ["--passes=serve"], "does not fail"),
        ("o.pb", ["--command=rm {}"], "does not fail"),
        ("o.pb", [], "is required"),
        ("o.pb", ["--command=false"], "needs {}"),
        ("o.pb", ["--command=./absent {}"], "cannot be run"),
        ("o.pb", ["--command=sleep 9 # {}", "--timeout=0.1"], "did not end"),
        ("o.pb", ["--command=false {}", "--seconds=0"], "positive"),
        ("in.pb", ["--command=false {}", "--overwrite"], "would change the input"),
        ("x.npz", ["--command=false {}", "--feeds=x.npz", "--overwrite"], "would change the input"),
        ("x.npz", ["--command=false {}"], "exists"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_is(frozen, cli, monkeypatch, output, flags, message):
    monkeypatch.chdir(frozen.parent)
    np.savez("x.npz", x=KERNEL)
    before = {path: path.read_bytes() for path in frozen.parent.iterdir()}
    status, _, err = cli("reduce", frozen, output, *flags)
    assert status == 2 and message in err
    assert {path: path.read_bytes() for path in frozen.parent.iterdir()} == before

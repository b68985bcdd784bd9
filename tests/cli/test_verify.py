import json

import numpy as np
import pytest
import tensorflow as tf

from tests.support.verifying import graph_def, placeholder, worker  # noqa: F401

PLUGIN = '''
import dataclasses
import graphrewrite as gr

@dataclasses.dataclass(frozen=True, kw_only=True)
class SineToCosine(gr.GraphPass):
    """Is wrong."""

    def run(self, graph, ctx):
        for node in graph.find("Sin"):
            node.op = "Cos"
'''


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, op in {"sin": tf.sin, "cos": tf.cos, "random": tf.random.shuffle}.items():
        message = graph_def(lambda op=op: op(placeholder()))
        (tmp_path / f"{name}.pb").write_bytes(message.SerializeToString())


@pytest.mark.parametrize(
    ("a", "b", "status", "verdict"),
    [
        ("sin", "sin", 0, "The models are equal."),
        ("sin", "cos", 1, "The models are different."),
        ("random", "random", 4, "Could not verify."),
    ],
)
def test_outcomes_and_exit_codes(cli, a, b, status, verdict):
    code, out, err = cli("verify", f"{a}.pb", f"{b}.pb")
    assert (code, out.splitlines()[-1], err) == (status, verdict, "")
    assert "abs. error  rel. error" in out


def test_feeds_tolerances_and_json(cli):
    np.savez("feeds.npz", x=np.full((1, 3), 0.78))
    code, out, _ = cli("verify", "sin.pb", "cos.pb", "--feeds=feeds.npz", "--atol=0.01", "--json")
    [row] = json.loads(out)["comparisons"]
    assert code == 0
    assert row["max_absolute_error"] == pytest.approx(np.cos(0.78) - np.sin(0.78), rel=1e-3)


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["verify", "sin.pb", "missing.pb"], 3, "missing.pb"),
        (["verify", "sin.pb", "sin.pb", "--rtol=-1"], 2, "rtol must be"),
        (["verify", "sin.pb", "sin.pb", "--atol=nan"], 2, "atol must be"),
        (["verify", "sin.pb", "sin.pb", "--timeout=0"], 2, "timeout must be"),
        (["verify", "sin.pb", "sin.pb", "--seed=-1"], 2, "seed must be"),
        (["verify", "sin.pb", "sin.pb", "--feeds=cos.pb"], 2, "Cannot read the feeds"),
        (["verify", "sin.pb"], 2, "either a second model or expected answers"),
        (["verify", "sin.pb", "sin.pb", "--min_top1=99"], 2, "between 0 and 1"),
        (["rewrite", "sin.pb", "out.pb", "--seed=1"], 2, "without --verify"),
    ],
)
def test_wrong_usage(cli, argv, status, message):
    code, out, err = cli(*argv)
    assert (code, out) == (status, "")
    assert message in err


def test_a_flag_may_stand_between_the_models(cli):
    assert cli("verify", "sin.pb", "--seed=1", "cos.pb")[0] == 1


def test_rewrite_writes_what_is_equal(cli, tmp_path):
    code, out, _ = cli("rewrite", "sin.pb", "out.pb", "--verify", "--json")
    assert (code, json.loads(out)["verification"]["outcome"]) == (0, "equal")
    assert (tmp_path / "out.pb").exists()


def test_rewrite_does_not_write_what_is_unverified(cli, tmp_path):
    assert cli("rewrite", "random.pb", "out.pb", "--verify")[0] == 4
    assert not (tmp_path / "out.pb").exists()


def test_rewrite_names_the_wrong_pass_and_writes_nothing(cli, tmp_path, monkeypatch):
    (tmp_path / "wrong_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    passes = "--passes=prepare,sine_to_cosine,prepare"
    code, out, _ = cli("rewrite", "sin.pb", "out.pb", "--verify", "--plugin=wrong_plugin", passes)
    assert code == 1
    assert out.endswith("different, first after sine_to_cosine.\nNothing was written.\n")
    assert not (tmp_path / "out.pb").exists()

import json

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.api import tune as tune_api
from graphrewrite.measure import tune as tuning
from graphrewrite.measure.tune import is_faster
from tests.support import tuning as steps
from tests.support.verifying import graph, placeholder


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(tuning, "_TURN_SECONDS", 0)
    monkeypatch.setattr(tuning, "_WARM_UP_SECONDS", 0)


@pytest.fixture
def offer(monkeypatch):
    def offer(*pipelines):
        monkeypatch.setattr(tune_api, "_PIPELINES", pipelines)

    return offer


def slow_model():
    """Most of its time goes into a check, which `strip_debug_ops` removes."""

    def build():
        x = placeholder()
        check = tf.debugging.Assert(tf.reduce_max(tf.fill([2**22], x[0, 0])) < 1e30, ["too large"])
        with tf.control_dependencies([check]):
            return -x

    return graph(build, tf1_control_flow=True)


def test_the_fastest_is_written_and_its_configuration_reproduces_it(offer, cli, tmp_path):
    offer("clear_devices", "strip_debug_ops,prune", "strip_debug_ops,prune,prune")
    source, tuned, again, config = (tmp_path / name for name in ("in.pb", "a.pb", "b.pb", "config"))
    gr.save(slow_model(), source)
    flags = ("--outputs=y", "--batch_sizes=1,4", f"--save_config={config}", "--json")
    status, out, err = cli("tune", source, tuned, *flags)
    result = json.loads(out)
    assert (status, result["pipeline"]) == (0, "strip_debug_ops,prune")
    outcomes = [each["outcome"] for each in result["candidates"]]
    assert outcomes == ["measured", "duplicate", "measured", "duplicate"]
    assert len(result["candidates"][2]["speedups"]) == 2
    assert "Verifying strip_debug_ops,prune (2 of 3)" in err
    assert cli("rewrite", source, again, f"--config={config}")[0] == 0
    assert again.read_bytes() == tuned.read_bytes() != source.read_bytes()


def test_a_candidate_that_is_wrong_fails_or_crashes_is_only_a_row(offer, tmp_path):
    offer([steps.DropNegation()], [steps.Raise()], [steps.Crash()])
    model = graph(lambda: -placeholder())
    result = gr.tune(model, tmp_path / "out.pb", batch_sizes=[1], save_config=tmp_path / "config")
    _, wrong, failing, crashing = result.candidates
    assert wrong.outcome == "not_verified"
    assert (failing.outcome, crashing.outcome) == ("failed", "failed")
    assert "on purpose" in failing.reason and "crashed" in crashing.reason
    assert result.pipeline == "" and "left as it is" in str(result)
    assert str(gr.load(tmp_path / "out.pb", outputs="y")) == str(model)
    assert 'passes: ""' in (tmp_path / "config").read_text()


def test_nothing_is_started_once_the_time_is_up():
    result = gr.tune(graph(lambda: -placeholder()), seconds=1e-6, allow_xla=True)
    assert {each.outcome for each in result.candidates[1:]} == {"out_of_time"}
    assert any("compile_with_xla" in each.pipeline for each in result.candidates)
    assert "--seconds" in str(result)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([0.9] * 6, True),
        ([0.99] * 16, False),  # Steady, but no more than two sessions of one model differ by.
        ([0.5, 1.1] * 3 + [0.5] * 2, False),  # Large, but in too few of the turns.
        ([0.5] * 14 + [3, 3], True),
        ([0.5] * 5, False),
    ],
)
def test_a_gain_inside_the_noise_does_not_count(ours, expected):
    assert is_faster([[each] for each in ours], than=[[1]] * len(ours)) is expected


def test_batch_sizes_count_equally():
    assert is_faster([[1, 120]] * 8, than=[[4, 100]] * 8)
    assert not is_faster([[2, 90]] * 8, than=[[1, 100]] * 8)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--batch_sizes=1,x", "not a list of sizes"),
        ("--batch_sizes=0", "at least 1"),
        ("--batch_sizes=", "at least one"),
        ("--seconds=0", "positive"),
        ("--save_config={out}", "must lie apart"),
    ],
)
def test_bad_flags_are_refused(cli, tmp_path, flag, message):
    gr.save(graph(lambda: -placeholder()), tmp_path / "in.pb")
    output = tmp_path / "out.pb"
    status, _, err = cli("tune", tmp_path / "in.pb", output, flag.format(out=output))
    assert (status, message in err, output.exists()) == (2, True, False)

import json
import os
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.api import tune as tune_api
from graphrewrite.api._tune_choices import Plan, lowerings, variations
from graphrewrite.measure import server_settings, tune_settings, turns
from graphrewrite.measure.server_settings import Settings
from graphrewrite.measure.turns import is_faster
from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from tests.support import tuning as steps
from tests.support.precision import answers_of, lowest_cosine, normal, with_a_sensitive_layer
from tests.support.verifying import graph, placeholder, worker  # noqa: F401


@pytest.fixture(autouse=True)
def short_turns_and_default_settings(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)
    monkeypatch.setattr(tune_settings, "variations", lambda best: ())


@dataclass(frozen=True)
class Fixed:
    pipeline: object

    def steps(self):
        return resolve_pipeline(self.pipeline)


@pytest.fixture
def offer(monkeypatch):
    def offer(*pipelines):
        monkeypatch.setattr(tune_api, "variations", lambda *_, **__: map(Fixed, pipelines))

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
    assert "Verifying strip_debug_ops,prune" in err
    assert cli("rewrite", source, again, f"--config={config}")[0] == 0
    assert again.read_bytes() == tuned.read_bytes() != source.read_bytes()


def test_a_candidate_that_fails_or_crashes_is_only_a_row(offer, tmp_path):
    offer(steps.Raise(), steps.Crash())
    model = graph(lambda: -placeholder())
    result = gr.tune(model, tmp_path / "out.pb", batch_sizes=[1], save_config=tmp_path / "config")
    _, failing, crashing = result.candidates
    assert (failing.outcome, crashing.outcome) == ("failed", "failed")
    assert "on purpose" in failing.reason and "crashed" in crashing.reason
    assert result.pipeline == "" and "left as it is" in str(result)
    assert str(gr.load(tmp_path / "out.pb", outputs="y")) == str(model)
    assert 'passes: ""' in (tmp_path / "config").read_text()


def test_a_wrong_winner_gives_way_to_the_next(offer, monkeypatch, tmp_path):
    monkeypatch.setattr(turns, "MIN_GAIN", 3)  # The second does not overtake the first by chance.
    monkeypatch.setattr(turns, "_FAR_SLOWER", 1e9)
    offer(("strip_debug_ops,prune", steps.DropNegation()), "strip_debug_ops,prune")
    result = gr.tune(slow_model(), tmp_path / "out.pb", batch_sizes=[1])
    assert [each.outcome for each in result.candidates] == ["measured", "not_verified", "measured"]
    assert result.pipeline == "strip_debug_ops,prune"
    assert {"Neg"} == {"Neg", "Assert"} & {node.op for node in gr.load(tmp_path / "out.pb").graph}


def test_a_candidate_that_is_far_slower_takes_no_turns(offer):
    offer(steps.AddWork())
    _, slow = gr.tune(graph(lambda: -placeholder()), batch_sizes=[1]).candidates
    assert (slow.outcome, slow.speedups) == ("too_slow", ())


def test_nothing_is_started_once_the_time_is_up():
    result = gr.tune(graph(lambda: -placeholder()), seconds=1e-6, allow_xla=True)
    assert {each.outcome for each in result.candidates[1:]} == {"out_of_time"}
    assert any("compile_with_xla" in each.pipeline for each in result.candidates)
    assert "--seconds" in str(result)


def test_the_sizes_of_the_feeds_are_timed(offer):
    offer()
    feeds = [{"x:0": np.ones((rows, 3))} for rows in (7, 2, 2, 1, 3, 4, 5, 6)]
    result = gr.tune(graph(lambda: -placeholder()), feeds=feeds)
    assert result.batch_sizes == (1, 3, 5, 7)
    assert "Of the feeds' 7 sizes" in result.notes[0]
    assert gr.tune(graph(lambda: -placeholder()), feeds=feeds, batch_sizes=[9]).batch_sizes == (9,)


@pytest.mark.parametrize("problem", [None, "it differs"])
def test_settings_are_verified_in_a_process_that_has_them(offer, monkeypatch, problem):
    offer()
    settings = Settings(onednn=False, intra_op_threads=1, inter_op_threads=-1)
    monkeypatch.setattr(tune_settings, "variations", lambda best: [settings])
    monkeypatch.setattr(turns, "is_faster", lambda *_, **__: True)
    monkeypatch.setattr(turns, "_FAR_SLOWER", 1e9)
    seen, environment = [], dict(os.environ)

    def verify(*_):
        seen.append(shared_worker().ask(steps.settings))
        return problem

    monkeypatch.setattr(tune_api, "_why_not_equal", verify)
    result = gr.tune(graph(lambda: -placeholder()), batch_sizes=[1])

    assert seen == [(False, "1", "-1")] and dict(os.environ) == environment
    command = (
        "TF_ENABLE_ONEDNN_OPTS=0 tensorflow_model_server "
        "--tensorflow_intra_op_parallelism=1 --tensorflow_inter_op_parallelism=-1"
    )
    assert (command in str(result)) == bool(result.flags) == (problem is None)


def test_a_negative_count_of_threads_comes_with_a_positive_one():
    """TF Serving would otherwise ignore it."""
    found = list(server_settings.variations(Settings(onednn=True)))
    assert Settings(onednn=False) in found
    assert {each.intra_op_threads > 0 for each in found if each.inter_op_threads < 0} == {True}


def two_regions():
    def build():
        text = tf.as_string(tf.round(placeholder() @ tf.ones([3, 3])))
        return tf.nn.relu(tf.strings.to_number(text) @ tf.ones([3, 3]))

    return graph(build)


def test_each_region_is_a_choice_but_only_if_xla_is_allowed():
    plain, compiled = Plan(), Plan(uses_xla=True)
    reports = {plan: gr.run(two_regions(), plan.steps()) for plan in (plain, compiled)}

    for best in (plain, compiled):
        plans = list(variations(best, reports, allow_xla=True))
        assert {plan.regions for plan in plans} == {(), (0,), (1,)}
        for text in (format_pipeline(plan.steps()) for plan in plans):
            assert format_pipeline(resolve_pipeline(text)) == text
    assert not any(plan.uses_xla for plan in variations(plain, reports, allow_xla=False))


def test_only_a_pass_that_changed_the_model_is_left_out():
    def build():
        x = placeholder()
        return tf.nn.relu(x) - tf.constant([0.1, 0.2, 0.3]) * tf.nn.relu(-x)

    reports = {Plan(): gr.run(graph(build), Plan().steps())}
    plans = variations(Plan(), reports, allow_xla=False)
    assert {name for plan in plans for name in plan.left_out} == {"simplify_prelus"}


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
        ("--min_cosine=0.99", "no --feeds"),
        ("--save_config={out}", "must lie apart"),
    ],
)
def test_bad_flags_are_refused(cli, tmp_path, flag, message):
    gr.save(graph(lambda: -placeholder()), tmp_path / "in.pb")
    output = tmp_path / "out.pb"
    status, _, err = cli("tune", tmp_path / "in.pb", output, flag.format(out=output))
    assert (status, message in err, output.exists()) == (2, True, False)


@pytest.fixture
def lowering_wins(monkeypatch):
    """int8 in XLA, which every host runs, is the only candidate, and counts as faster."""
    int8 = lambda keep: Plan(lowering="xla", keep=tuple(keep))  # noqa: E731
    monkeypatch.setattr(tune_api, "variations", lambda *_, **__: ())
    monkeypatch.setattr(tune_api, "lowerings", lambda *_, **__: [int8])
    monkeypatch.setattr(turns, "is_faster", lambda *_, **__: True)
    monkeypatch.setattr(turns, "_FAR_SLOWER", 1e9)


def test_under_a_floor_the_layer_at_fault_stays_in_float(lowering_wins, cli, tmp_path):
    source, tuned, again, config = (tmp_path / name for name in ("in", "a", "b", "config"))
    with_a_sensitive_layer(source)
    feeds, unseen = {"x": normal(64, 64)}, normal(50, 64)
    result = gr.tune(source, tuned, feeds=feeds, min_cosine=0.99, save_config=config)

    _, lowered, chosen = result.candidates
    assert (lowered.outcome, chosen.pipeline) == ("below_floor", result.pipeline), str(result)
    assert lowered.cosine < 0.99 < chosen.cosine and result.batch_sizes == (1, 32)
    assert [name.rpartition("/")[2] for name in chosen.kept] == ["second"]
    assert 0.99 < lowest_cosine(source, tuned, unseen) < 0.99999
    assert cli("rewrite", source, again, f"--config={config}")[0] == 0
    assert np.array_equal(answers_of(again, unseen), answers_of(tuned, unseen))


def test_without_a_floor_no_precision_is_lowered(lowering_wins, tmp_path):
    result = gr.tune(with_a_sensitive_layer(tmp_path / "in"), feeds={"x": normal(64, 64)})
    assert len(result.candidates) == 1


def test_only_allow_xla_offers_its_int8():
    for allow_xla in (False, True):
        plans = [each(["a:0"]) for each in lowerings(Plan(), allow_xla=allow_xla)]
        texts = [format_pipeline(plan.steps()) for plan in plans]
        assert all(format_pipeline(resolve_pipeline(text)) == text for text in texts)
        assert any("xla" in text for text in texts) == allow_xla


def test_a_first_call_that_is_far_slower_is_not_repeated():
    calls = []
    process = SimpleNamespace(configure=lambda *_, **__: None)
    process.ask = lambda *_, **__: calls.append(None) or 4.0
    slow = turns.Contender(process, None, [None], SimpleNamespace(op_libraries=()))
    with pytest.raises(turns.TooSlow, match="400 times"):
        slow.screen([0.01], limit=60, setup_seconds=1)
    assert len(calls) == 1

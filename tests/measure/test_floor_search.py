import numpy as np
import pytest

from graphrewrite.execution.similarity import Thresholds
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.measure import floor_search, samples
from graphrewrite.measure.accuracy import Tally
from tests.support.precision import normal
from tests.support.verifying import graph, placeholder

X = normal(200, 32)
FLOOR = Thresholds(min_cosine=0.99)


def searched(tmp_path, noises, floor=FLOOR, scale=lambda x: 1):
    """The model is the identity, and each lowered layer adds its noise."""
    model = graph(lambda: placeholder(shape=[None, 32]) * 1)
    entry, seen = interface_of(model).entries[None], []

    def trial(keep):
        def answers(calls):
            seen.append((tuple(keep), np.concatenate([call["x:0"] for call in calls])))
            for x in (call["x:0"] for call in calls):
                lowered = (n for name, n in noises.items() if name not in keep)
                size = sum(n**2 for n in lowered) ** 0.5
                yield {"y:0": x + np.float32(size * scale(x)) * np.roll(x, 1, axis=1)}

        return answers

    batches = samples.in_batches([{"x:0": X}], entry)
    rows = samples.Samples(batches, model, entry, trial(noises), tmp_path)
    return floor_search.search(list(noises), trial, rows, floor), seen


def test_the_fewest_layers_stay_and_other_rows_judge(tmp_path):
    choice, seen = searched(tmp_path, {"a": 0.02, "b": 0.5, "c": 0.05, "d": 0.2, "e": 0.03})
    assert choice.is_met and list(choice.kept) == ["b", "d"]
    assert choice.kept["b"] == "it alone moves the answers by 50%"
    (kept, judged), trials = seen[-1], seen[2:-1]  # The original runs first.
    assert kept == ("b", "d") and len(judged) == 100
    assert not any(np.isin(rows[:, 0], judged[:, 0]).any() for _, rows in trials)


def test_nothing_is_ranked_if_all_layers_meet_the_floor(tmp_path):
    choice, seen = searched(tmp_path, {"a": 0.02, "b": 0.03})
    assert choice.is_met and [keep for keep, _ in seen[2:]] == [(), ()]


def test_a_choice_that_the_held_out_rows_reject_gives_way_to_a_safer_one(tmp_path):
    def scale(x):
        return 2 if (x == X[30]).all(axis=1).any() else 1

    choice, _ = searched(tmp_path, {"a": 0.02, "b": 0.1}, scale=scale)
    assert choice.is_met and list(choice.kept) == ["b"]


def test_no_floor_is_given_up_while_more_layers_could_stay(tmp_path):
    def scale(x):
        return 20 if (x == X[30]).all(axis=1).any() else 1

    choice, _ = searched(tmp_path, {f"layer {n}": 0.004 + n / 1e5 for n in range(20)}, scale=scale)
    assert choice.is_met and 17 <= len(choice.kept) < 20


def test_a_floor_out_of_reach_gives_the_best_figure(tmp_path):
    choice, _ = searched(tmp_path, {"a": 0.3, "b": 0.2})
    assert not choice.is_met and 0.97 < choice.accuracy.cosine < 0.99


@pytest.mark.parametrize(
    ("actual", "floor", "reason"),
    [
        (X[:, :1] * 1.01, Thresholds(min_top1=0.9), "only --min_cosine would apply"),
        (X[:, :1] * 2, Thresholds(), "off by 100%"),
        (X[:, :1] * np.float32(np.inf), FLOOR, "not finite"),
        (X[:, :2], FLOOR, "another shape"),
    ],
)
def test_no_output_goes_unjudged(actual, floor, reason):
    tally = Tally(is_ranking=False)
    tally.add(X[:, :1], actual)
    assert reason in tally.result().shortfall(floor)

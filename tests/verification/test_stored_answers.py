import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export

X = np.float32([[1, 2], [3, 4]])
SPECS = tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([], name="k")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    serve = (lambda x, k: {"y": x * k, "best": tf.argmax(x, 1)}, *SPECS)
    return export(tmp_path_factory.mktemp("answers") / "a", {"serving_default": serve})


@pytest.mark.parametrize(("y", "status"), [(X / 3, 0), (X / 3.01, 1), (X[:1] / 3, 1)])
def test_answers_in_an_npz_file(cli, model, tmp_path, y, status):
    np.savez(tmp_path / "in.npz", x=X, k=1 / 3)
    np.savez(tmp_path / "out.npz", y=y)
    files = f"--feeds={tmp_path}/in.npz", f"--expected={tmp_path}/out.npz"
    code, out, _ = cli("verify", model, *files)
    assert code == status
    assert "serving_default/best has no expected answer" in out
    assert ("the expected answer is" in out) == bool(status)


def test_responses_of_tf_serving_pair_with_requests_in_order(model, tmp_path):
    requests = [{"inputs": {"x": [[1, 2]], "k": k}} for k in (1, 2)]
    responses = [{"predictions": [{"y": [1, 2], "best": 1}]}, {"outputs": {"y": [[2, 4]]}}]
    (tmp_path / "in.json").write_text(json.dumps(requests))
    for order, outcome in ((1, "equal"), (-1, "different")):
        (tmp_path / "out.json").write_text(json.dumps(responses[::order]))
        result = gr.verify(model, feeds=tmp_path / "in.json", expected=tmp_path / "out.json")
        assert result.outcome == outcome


def test_the_measures_apply(model):
    assert gr.verify(model, feeds={"x": X, "k": 1}, expected={"y": X + 0.01}, min_cosine=0.999)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a second model or expected answers"),
        ({"expected": {"y": X}}, "need the feeds"),
        ({"feeds": {"x": X}, "expected": {"y": X}}, "they lack 'k'"),
        (
            {"feeds": {"x": X, "k": 1}, "expected": {"bets": 1}},
            "unknown output.*Did you mean 'best'",
        ),
        ({"feeds": {"x": X, "k": 1}, "expected": [{"y": X}] * 2}, "for 1 calls, but .* for 2"),
    ],
)
def test_wrong_usage(model, arguments, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.verify(model, **arguments)


def test_shared_compares_what_has_the_same_key(model, tmp_path):
    def other(name, offset):
        serve = (lambda x, k: {"y": x * k + offset, "a_worst": tf.argmin(x, 1)}, *SPECS)
        return export(tmp_path / name, {"serving_default": serve, "more": serve})

    b = other("b", 0)
    assert gr.verify(model, b).outcome == "different"
    result = gr.verify(model, b, shared=True)
    assert result
    assert {each.name for each in result.comparisons} == {"serving_default/y"}
    assert gr.verify(model, other("c", 1), shared=True).outcome == "different"

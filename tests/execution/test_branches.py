import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.execution.planning import trials
from tests.support.verifying import export, graph, placeholder


def either(predicate, k):
    x = placeholder(name="data")
    return tf.cond(predicate, lambda: x * k, lambda: x)


def nested(k):
    count = placeholder(tf.int32, [], "count")
    mode = placeholder(tf.string, [], "mode")
    x = placeholder()
    inner = lambda: tf.cond(tf.equal(mode, "fast"), lambda: x * k, lambda: -x)  # noqa: E731
    return tf.cond(tf.equal(count, 41), inner, lambda: x)


def case(k):
    x = placeholder()
    arms = [lambda i=i: x * (k if i == 11 else float(i)) for i in range(13)]
    return tf.switch_case(placeholder(tf.int32, [], "index"), arms)


def loop(k):
    return tf.while_loop(lambda x: x > 5000, lambda x: [x / k], [placeholder(shape=[]) + 0.0])[0]


def only_at_one_length(k):
    """A trial on the way to the largest call gets there, but is not kept."""
    return either(tf.equal(tf.shape(placeholder(shape=[1, None]))[1], 16), k)


CASES = {
    "length": only_at_one_length,
    "flag": lambda k: either(placeholder(tf.bool, []), k),
    "sign": lambda k: either(tf.reduce_max(placeholder()) < 0, k),
    "far": lambda k: either(tf.reduce_mean(placeholder()) > 1e6, k),
    "batch": lambda k: either(tf.shape(placeholder())[0] > 20, k),
    "nested": nested,
    "case": case,
    "loop": loop,
}


@pytest.mark.parametrize("tf1", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_change_in_one_branch_is_found(name, tf1):
    a, b = (graph(CASES[name], k, tf1_control_flow=tf1) for k in (2.0, 3.0))
    result = gr.verify(a, b)
    assert result.outcome == "different"
    assert not result.unreached_branches


@pytest.mark.parametrize("tf1", [False, True])
def test_a_branch_that_nothing_reaches_is_listed(tf1):
    def build():
        return either(tf.sin(placeholder(shape=[])) > 2, 2.0)

    model = graph(build, tf1_control_flow=tf1)
    result = gr.verify(model, model)
    assert result
    [branch] = result.unreached_branches
    assert branch.startswith("the true branch of 'cond")


def test_branches_inside_compiled_functions_are_observed(tmp_path):
    def model(name, k):
        @tf.function(jit_compile=True, autograph=False)
        def inner(x):
            return tf.cond(tf.reduce_mean(x) > 300, lambda: x * k, lambda: x)

        return export(tmp_path / name, {"serve": (lambda x: inner(x), tf.TensorSpec([2]))})

    result = gr.verify(model("a", 2.0), model("b", 3.0))
    assert (result.outcome, result.unreached_branches) == ("different", ())


def test_an_input_on_which_a_loop_never_ends_is_dropped(monkeypatch):
    def doubling(k):
        return tf.while_loop(lambda x: x < 9, lambda x: [x * k], [placeholder(shape=[])])[0]

    monkeypatch.setattr(trials, "_MIN_TIME_LIMIT", 0.1)
    assert gr.verify(graph(doubling, 2.0), graph(doubling, 3.0)).outcome == "different"

import itertools

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, nodes_of, placeholder
from tests.support.lowering import assert_lowered, reasons_to_stay
from tests.support.tf1 import switch_and_merge, v1


def test_nested_conditionals_with_several_results():
    def build(x, p, q):
        def inner():
            same = tf.cond(p, lambda: x * 3, lambda: x)
            constant = tf.cond(q, lambda: tf.constant(1.0), lambda: tf.constant(2.0))
            return tf.cond(q, lambda: tf.gather(same, [1, 0]), lambda: -x), constant

        def noisy():
            return x + tf.floor(tf.random.uniform([2])), tf.constant(5.0)

        first, second = tf.cond(p, inner, noisy)
        return tf.cond(second > 1, lambda: first, lambda: first + second), second

    flags = itertools.product(np.array([False, True]), repeat=2)
    calls = [[np.float32([1, 2]), p, q] for p, q in flags]
    with switch_and_merge():
        assert_lowered("raise_tf1_conds", build, [[2], [], []], calls, ["Switch", "Merge"])


def test_effects_stay():
    def build():
        p, count = placeholder("p", tf.bool), v1.get_variable("count", initializer=0.0)

        def drawn_once():
            number = tf.random.uniform([])
            return number + 1, number + 2

        tf.cond(p, lambda: count.assign_add(1.0), lambda: 0.0)
        tf.cond(p, drawn_once, lambda: (0.0, 0.0))

    with switch_and_merge():
        reasons = reasons_to_stay("raise_tf1_conds", build)
    assert len(reasons) == 3 and all("has effects" in reason for reason in reasons)


def test_conditionals_before_and_after_a_loop_that_stays():
    def build(x, p):
        start = tf.cond(p, lambda: x + 1, lambda: x)
        end = tf.while_loop(lambda y: y < 9, lambda y: y * 2, [start])
        return tf.cond(p, lambda: tf.negative(end), lambda: tf.identity(end))

    calls = [[np.array(1, np.float32), np.array(p)] for p in (False, True)]
    with switch_and_merge():
        model = assert_lowered("raise_tf1_conds", build, [[], []], calls, [])
    assert len(nodes_of(model, "Merge")) == 1 and len(nodes_of(model, "StatelessIf")) == 2


def _under_dependency(update, p):
    with tf.control_dependencies([update]):
        p = tf.identity(p)
    return tf.cond(p, lambda: tf.constant(1.0), lambda: tf.constant(2.0))


def _behind_identity_n(update, p):
    _, p = tf.identity_n([update, p])
    return tf.cond(p, lambda: tf.constant(1.0), lambda: tf.constant(2.0))


def _one_switch_waits(update, p):
    data = tf.constant(1.0)
    with tf.control_dependencies([update]):
        waiting, _ = tf.raw_ops.Switch(data=data, pred=p)
    _, plain = tf.raw_ops.Switch(data=data, pred=p)
    return tf.raw_ops.Merge(inputs=[waiting + 1, -plain]).output


@pytest.mark.parametrize("choose", [_under_dependency, _behind_identity_n, _one_switch_waits])
def test_an_update_that_a_conditional_waits_for_still_runs(choose):
    def build():
        count = v1.get_variable("count", initializer=0.0)
        tf.identity(choose(count.assign_add(1.0), placeholder("p", tf.bool)), "y")
        tf.identity(count, "total")

    with switch_and_merge():
        model = gr.from_proto(graph_def(build), outputs=["y", "total", "count/Assign"])
    gr.run(model, "raise_tf1_conds,prune")
    assert not nodes_of(model, "Switch", "Merge")
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(model.to_proto(), name="")
        session.run("count/Assign")
        for p in (False, True):
            session.run("y:0", {"p:0": p})
        assert session.run("total:0") == 2

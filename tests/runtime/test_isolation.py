import os
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.runtime import isolation, registry, shape_functions
from tests.support.folding import computing_ops, rewrite
from tests.support.graphs import placeholder


def pid():
    return isolation.call(os.getpid, ops=())


@pytest.fixture
def fresh_process():
    """Patches reach the process only by a new fork, and must not outlive the test there."""

    def crash():
        with pytest.raises(isolation.Aborted):
            isolation.call(os.abort, ops=())

    crash()
    yield
    crash()


def fail_a_check():
    os.write(2, b"F0000 00:00:00 1 tensor.cc:1] Check failed: 1 == 2\n")
    os.abort()


def test_a_crash_names_the_failed_check_and_costs_one_call():
    before = pid()
    assert before == pid() != os.getpid()
    with pytest.raises(isolation.Aborted, match=r"crashes on it \(Abort.*Check failed: 1 == 2"):
        isolation.call(fail_a_check, ops=())
    assert pid() != before


def test_an_exception_comes_back_and_the_process_lives_on():
    before = pid()
    with pytest.raises(ValueError, match="invalid literal"):
        isolation.call(int, "x", ops=())
    assert pid() == before


def test_a_call_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(isolation, "_MAX_CALL_SECONDS", 0.05)
    with pytest.raises(isolation.Aborted, match="did not finish"):
        isolation.call(time.sleep, 60, ops=())


def test_an_idle_process_ends_and_is_replaced(fresh_process, monkeypatch):
    monkeypatch.setattr(isolation, "_MAX_IDLE_SECONDS", 0.5)
    before = pid()
    os.waitid(os.P_PID, before, os.WEXITED | os.WNOWAIT)
    assert pid() != before


def test_an_op_that_was_registered_later_gets_a_new_process(monkeypatch):
    before, find_op = pid(), registry.find_op
    monkeypatch.setattr(registry, "find_op", lambda op: find_op("Neg" if op == "Late" else op))
    assert isolation.call(os.getpid, ops=["Late"]) != before


def test_threads_get_their_own_answers():
    results = {}

    def ask(number):
        results[number] = {isolation.call(abs, -number, ops=()) for _ in range(20)}

    threads = [threading.Thread(target=ask, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: {number} for number in range(3)}


def test_parallel_kernels_run_although_the_parent_has_started_its_threads(fresh_process):
    ones = np.ones([400, 400], np.float32)
    assert tf.matmul(ones, ones)[0, 0] == 400
    model, _ = rewrite(
        lambda: tf.reduce_sum(tf.exp(tf.matmul(ones, ones) / 400), 0), "fold_constants"
    )
    assert not computing_ops(model)


def test_a_kernel_that_aborts_costs_only_its_own_fold(fresh_process, monkeypatch):
    load = tf.import_graph_def

    def abort_on_cosh(graph_def, **options):
        return (
            os.abort()
            if any(n.op == "Cosh" for n in graph_def.node)
            else load(graph_def, **options)
        )

    monkeypatch.setattr(tf, "import_graph_def", abort_on_cosh)
    model, skips = rewrite(
        lambda: tf.sqrt(4.0) + tf.cosh(1.0, "bad") + tf.exp(1.0), "fold_constants"
    )
    assert computing_ops(model) == {"Cosh": 1, "AddV2": 2}
    assert list(skips) == ["bad"] and "crashes" in skips["bad"]


def test_a_shape_function_that_aborts_leaves_the_shape_unknown(fresh_process, monkeypatch):
    add = shape_functions._ScratchGraph._add
    monkeypatch.setattr(shape_functions, "_shared", shape_functions.ShapeFunctions())
    monkeypatch.setattr(
        shape_functions._ScratchGraph,
        "_add",
        lambda self, op, *rest: os.abort() if op == "Cosh" else add(self, op, *rest),
    )

    def build():
        x = placeholder("x", shape=[2])
        return tf.raw_ops.Shape(input=tf.cosh(x)) + tf.raw_ops.Shape(input=tf.exp(x))

    model, _ = rewrite(build, "fold_constants", [1, 2])
    assert computing_ops(model) == {"Cosh": 1, "Shape": 1, "AddV2": 1}


def test_a_real_abort_is_a_skip():
    """The kernel of RFFT aborts on a length of 0 in TensorFlow 2.22."""
    with tf.Graph().as_default() as graph:
        tf.raw_ops.RFFT(input=[1.0] * 4, fft_length=[0], name="y")
    model = gr.from_proto(graph.as_graph_def())
    (entry,) = gr.run(model, "fold_constants").passes
    assert model.graph["y"].op == "Const" or [skip.node for skip in entry.skips] == ["y"]

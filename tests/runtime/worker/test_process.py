"""Losing the worker costs an import of TensorFlow, so each way of losing it is tested once."""

import threading

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from tests.support.verifying import graph, placeholder


def aborts():
    x = placeholder()
    with tf.control_dependencies([tf.raw_ops.Abort(error_msg="on purpose")]):
        return tf.identity(x)


def waits():
    return tf.queue.FIFOQueue(1, tf.float32).dequeue()


def test_a_crash_becomes_a_message():
    [difference] = gr.verify(graph(placeholder), graph(aborts)).differences
    assert "TensorFlow crashed (Abort" in difference
    assert "on purpose, while running the graph of B" in difference


def test_a_hang_becomes_a_message_and_the_next_verification_works():
    model = graph(waits)
    [obstacle] = gr.verify(model, model, timeout=2).obstacles
    assert "did not finish within the time limit of 2 s" in obstacle
    assert gr.verify(graph(placeholder), graph(placeholder))


def test_an_interrupt_as_a_request_starts_leaves_no_thread_to_wait_for(monkeypatch):
    def start_and_interrupt(timer, start=threading.Timer.start):
        start(timer)
        timers.append(timer)
        raise KeyboardInterrupt

    timers = []
    monkeypatch.setattr(threading.Timer, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Worker().ask(Host.unload)
    timers[0].join(10)
    assert not timers[0].is_alive()

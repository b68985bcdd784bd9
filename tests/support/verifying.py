"""Small models for the tests of `verify`, and one worker process for all of them."""

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.runtime.worker.process import shared_worker

v1 = tf.compat.v1


@pytest.fixture(scope="session", autouse=True)
def worker():
    with shared_worker() as shared:
        yield shared


def graph_def(build, *args, tf1_control_flow=False):
    """The graph that `build` makes, with its result named `y`."""
    with tf.Graph().as_default() as graph:
        if tf1_control_flow:
            v1.disable_control_flow_v2()
        try:
            tf.identity(build(*args), name="y")
        finally:
            v1.enable_control_flow_v2()
    return graph.as_graph_def()


def graph(build, *args, **options):
    return gr.from_proto(graph_def(build, *args, **options), outputs=["y:0"])


def placeholder(dtype=tf.float32, shape=(None, 3), name="x"):
    return v1.placeholder(dtype, shape, name=name)


def export(path, functions, **attributes):
    """Saves a module whose signatures are given as `key: (function, *specs)`."""
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    signatures = {
        key: tf.function(function, input_signature=specs, autograph=False)
        for key, (function, *specs) in functions.items()
    }
    tf.saved_model.save(module, str(path), signatures=signatures)
    return path

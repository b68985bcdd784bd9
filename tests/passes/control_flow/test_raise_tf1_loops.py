import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.loaders import assert_same_values, run_graph
from tests.support.sequence_models import ops, reasons
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1
FEEDS = [{"x:0": np.random.default_rng(n).normal(size=(n, 3))} for n in (1, 2, 7)]


def raised(build, passes="raise_tf1_loops", feeds=FEEDS):
    with tf.Graph().as_default() as graph, switch_and_merge():
        results = build(v1.placeholder(tf.float32, [None, 3], name="x"))
    outputs, graph_def = [y.name for y in tf.nest.flatten(results)], graph.as_graph_def()
    model = gr.from_proto(graph_def, outputs=outputs)
    report = gr.run(model, passes)
    assert not [problem for problem in model.check() if problem.severity == "error"]
    for feed in feeds:
        assert_same_values(*(run_graph(g, outputs, feed) for g in (graph_def, model.to_proto())))
    return model, reasons(report, "raise_tf1_loops")


def counted(x, body, *variables):
    n = tf.shape(x)[0]
    return tf.while_loop(lambda i, *_: i < n, lambda i, *v: (i + 1, *body(i, *v)), (0, *variables))


def conditionals(x):
    """Two in a row on one predicate, one inside another, and a write in a branch."""

    def body(i, total, kept):
        row, is_odd = x[i], tf.equal(i % 2, 1)
        inner = lambda: tf.cond(row[0] > 0, lambda: total + row, lambda: tf.ones(3))  # noqa: E731
        total, kept = tf.cond(is_odd, lambda: (inner(), kept.write(i, row)), lambda: (-total, kept))
        return tf.cond(is_odd, lambda: total * 2, lambda: total - x[0]), kept

    kept = tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[3])
    _, total, kept = counted(x, body, x[0], kept)
    return total, kept.stack()


def growing(x):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False).write(0, x[0])
    _, items = counted(x, lambda i, items: [items.write(i + 1, items.read(i) + x[i])], items)
    return items.stack(), items.size(), items.read(1), items.gather([1, 0])


def scattered(x):
    n = tf.shape(x)[0]
    items = tf.TensorArray(tf.float32, n + 1).scatter(tf.range(n)[::-1], x)
    return counted(x, lambda i, total: [total * 2 + items.read(i)], x[0])


def within_a_branch(x):
    return tf.cond(tf.shape(x)[0] > 1, lambda: tf.scan(tf.add, x[1:] + x[1]), lambda: x)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.map_fn(lambda row: tf.scan(tf.multiply, row), x),
        lambda x: counted(x, lambda i, rows: [tf.maximum(rows, x[i])], x),
        lambda x: tf.while_loop(lambda y: tf.reduce_sum(y * y) < 99, lambda y: [y * 2], [x]),
        conditionals,
        growing,
        scattered,
        within_a_branch,
    ],
)
def test_loops_become_while_nodes(build):
    model, found = raised(build)

    assert not found
    assert not [op for op in ops(model) if op == "Enter" or op.startswith("TensorArray")]


def test_portable_raises_loops_for_tflite_and_not_for_tf2onnx():
    assert "Switch" not in ops(raised(conditionals, "portable(target='tflite')")[0])
    assert "LoopCond" in ops(raised(conditionals, "portable", feeds=[])[0])


def test_serve_inlines_the_calls_of_a_loop_that_it_raises():
    step = tf.function(lambda total: tf.sin(total) + 1)
    model, _ = raised(lambda x: counted(x, lambda i, total: [step(total)], x), "serve")

    assert not {"LoopCond", "PartitionedCall"} & set(ops(model))


def test_it_still_waits_for_a_check():
    def build(x):
        with tf.control_dependencies([tf.Assert(tf.shape(x)[0] < 5, ["too long"])]):
            return tf.while_loop(lambda i: i < 3, lambda i: [i + 1], [0])

    model, found = raised(build, feeds=FEEDS[:1])

    assert not found
    with pytest.raises(tf.errors.InvalidArgumentError, match="too long"):
        run_graph(model.to_proto(), "while/Exit:0", FEEDS[-1])


def random(x):
    return counted(x, lambda i, y: [y + 0 * tf.random.uniform([])], x)


def shared_array(x):
    items = tf.TensorArray(tf.float32, tf.shape(x)[0])
    _, items = counted(x, lambda i, items: [items.write(i, x[i])], items)
    return counted(x, lambda i, total: [total + items.read(i)], x[0])


def ordered_by_control_edges(x):
    items = tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[3])

    def body(i, total):
        with tf.control_dependencies([items.write(i, x[i]).flow]):
            return [total + 1]

    with tf.control_dependencies(counted(x, body, 0)):
        return items.stack()


def concatenated(x):
    items = tf.TensorArray(tf.float32, tf.shape(x)[0])
    return counted(x, lambda i, items: [items.write(i, x[i])], items)[1].concat()


def partly_needed(x):
    other = v1.placeholder(tf.float32, [], name="other")
    return counted(x, lambda i, a, b: [a + 1, b + 1], x, other)[1:]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (random, "has other effects"),
        (shared_array, "a list cannot stand for"),
        (ordered_by_control_edges, "more than its flow orders"),
        (concatenated, "a list cannot stand for"),
        (partly_needed, "needs only some of its inputs"),
    ],
)
def test_other_loops_get_a_reason(build, reason):
    model, found = raised(build, feeds=[])

    assert any(reason in text for text in found), found
    assert not model.functions

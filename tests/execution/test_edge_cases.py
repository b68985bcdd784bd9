"""Each model takes a constant `k`, which shows only at an edge of what the model accepts."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.execution.planning import edge_cases, input_search
from graphrewrite.runtime.worker.messages import Crashed, Loader
from graphrewrite.runtime.worker.sessions import Host
from tests.support.verifying import export, graph, placeholder, v1

KERNEL = np.random.default_rng(0).standard_normal((3, 2)).astype(np.float32)


def nan_after_scaling(k):
    x = (placeholder() - 2) / 3
    return tf.where(tf.math.is_nan(x), k, x) @ KERNEL


def nan_in_one_column(k):
    a, b, c = tf.unstack(placeholder(), axis=1)
    return tf.nn.relu(tf.stack([a, tf.where(tf.not_equal(b, b), k, b), c], 1) @ abs(KERNEL))


def nan_in_one_feature_of_an_example(k):
    spec = dict.fromkeys("ab", tf.io.FixedLenFeature([3], tf.float32))
    x = tf.io.parse_example(placeholder(tf.string, [None]), spec)
    return (x["a"] + tf.where(tf.math.is_nan(x["b"]), k, x["b"])) @ KERNEL


def negative_infinity(k):
    x = placeholder(shape=[])
    return tf.where(tf.equal(x, -np.inf), k, x)


def padding_id(k):
    return k * (1 - tf.reduce_sum(tf.one_hot(placeholder(tf.int32, [None]), 9), 1))


def end_of_a_large_table(row):
    def build(k):
        table = np.ones(200_000, np.float32)
        table[row] = k
        return tf.gather(table, placeholder(tf.int32, [1]))

    return build


def long_sequence(k):
    x = placeholder(shape=[None, None, 2])
    return tf.reduce_mean(x[:, :700], 1) + k * tf.reduce_sum(x[:, 700:], 1)


def long_text(k):
    words = tf.size(v1.string_split(placeholder(tf.string, [1])).values)
    return k * tf.cast(words - tf.minimum(words, 300), tf.float32)


def large_batch(k):
    x = placeholder()
    return tf.concat([x[:100], k * x[100:]], 0)


def broadcast(axis):
    def build(k):
        x, y = (placeholder(shape=[None, None], name=name) for name in "uv")
        # 1 if x has a single row or position and y has several, else 0.
        sizes = [tf.cast(tf.shape(each)[axis], tf.float32) for each in (x, y)]
        return x + y + k * tf.nn.relu(2 - sizes[0]) * tf.sign(sizes[1] - 1)

    return build


def empty_batch(k):
    return k * tf.nn.relu(1 - tf.reduce_sum(placeholder() ** 0))


CASES = {
    case.__name__: case
    for case in (
        *(nan_after_scaling, nan_in_one_column, nan_in_one_feature_of_an_example),
        *(negative_infinity, padding_id, long_sequence, long_text, large_batch, empty_batch),
    )
} | {
    "first_row": end_of_a_large_table(0),
    "last_row": end_of_a_large_table(-1),
    "one_row": broadcast(0),
    "one_position": broadcast(1),
}


@pytest.mark.parametrize("case", CASES)
def test_an_edge_case_runs_and_reveals_a_change(case):
    a, b = graph(CASES[case], 2.0), graph(CASES[case], 3.0)
    same = gr.verify(a, a)
    assert same, str(same)
    assert gr.verify(a, b).outcome == "different"


def total(length):
    return tf.reduce_sum(placeholder(shape=[None, None])[:, :length], 1)


def test_a_cut_that_only_b_makes_is_passed():
    assert gr.verify(graph(total, None), graph(total, 256)).outcome == "different"


def test_a_cut_that_is_too_costly_to_pass_is_named(monkeypatch):
    monkeypatch.setattr(edge_cases, "_MAX_LONG_SECONDS", 0)
    [note] = gr.verify(graph(total, 5000), graph(total, 5000)).notes
    assert "at 5,000" in note


def test_nan_is_not_fed_where_its_fate_is_up_to_the_kernel():
    def build(relu):
        x = placeholder()
        return relu(x @ KERNEL) + tf.reduce_sum(tf.cast(tf.math.is_nan(x), tf.float32))

    assert gr.verify(graph(build, tf.nn.relu), graph(build, lambda y: tf.where(y > 0, y, 0.0)))


def test_a_cheap_table_is_covered_and_the_share_of_another_is_told(monkeypatch):
    def build():
        table = tf.constant(np.arange(20_000, dtype=np.float32), name="rows")
        return tf.gather(table, placeholder(tf.int32, [None]))

    monkeypatch.setattr(input_search, "_CHEAP_SWEEP_SECONDS", np.inf)
    model = graph(build)
    assert not gr.verify(model, model).notes
    [note] = gr.verify(model, model, feeds={"x": np.int32([5, 7, 5])}).notes
    assert "reached 2 of the 20,000 rows of 'rows'" in note


def test_the_share_of_a_vocabulary_is_told():
    def build():
        entries = tf.lookup.KeyValueTensorInitializer(["cat", "dog", "okapi"], [1.0, 2.0, 3.0])
        return tf.lookup.StaticHashTable(entries, -1.0).lookup(placeholder(tf.string, [None]))

    model = graph(build)
    assert not gr.verify(model, model).notes
    [note] = gr.verify(model, model, feeds={"x": [b"dog", b"yak", b"dog"]}).notes
    assert "reached 1 of the 3 keys" in note


def test_requests_are_batched_where_one_row_is_declared(tmp_path):
    def model(name, function, batch=1):
        return export(tmp_path / name, {"serve": (function, tf.TensorSpec([batch, 3], name="x"))})

    apart = model("apart", lambda x: 2 * x)
    joined = model("joined", lambda x: tf.cumsum(2 * x))
    result = gr.verify(apart, joined, locate=True)
    [difference] = result.differences
    assert result.first_difference, str(result)
    assert "Session" in difference
    assert "x = float32[3, 3]" in difference
    # Batching does not work on this A, so nothing depends on it.
    assert gr.verify(joined, apart)
    assert gr.verify(model("free", lambda x: 2 * x, None), joined, shared=True)


def test_an_input_on_which_a_aborts_is_the_only_one_lost():
    def build(k):
        x = placeholder()

        def abort():
            with tf.control_dependencies([tf.raw_ops.Abort(error_msg="on purpose")]):
                return tf.identity(x)

        y = tf.cond(tf.reduce_any(tf.math.is_nan(x)), abort, lambda: x)
        return tf.where(tf.math.is_inf(x), k, y)

    result = gr.verify(graph(build, 2.0), graph(build, 3.0))
    assert result.outcome == "different"
    assert not result.obstacles
    assert any("A crashed on them" in note for note in result.notes)


def test_a_call_that_crashes_only_the_second_loader_is_left_out(tmp_path, worker, monkeypatch):
    path = export(tmp_path / "a", {"serve": (lambda x: 2 * x, tf.TensorSpec([None], name="x"))})
    ask, loaders = worker.ask, []

    def crashing(method, *args):
        if method is Host.load:
            loaders.append(args[0].loader)
        is_empty = method is Host.run and not all(each.size for each in args[0].feeds.values())
        if is_empty and loaders[-1] is Loader.OBJECTS:
            raise Crashed("TensorFlow crashed")
        return ask(method, *args)

    monkeypatch.setattr(worker, "ask", crashing)
    result = gr.verify(path, path)
    assert result, str(result)
    assert len(result.comparisons) == 2
    assert "x = float32[0]: TensorFlow crashed" in result.notes[0]


def test_a_scalar_that_asks_for_a_huge_result_is_dropped():
    def build(huge):
        return tf.zeros([tf.where(placeholder(tf.int32, []) > 999, huge, 2)], tf.uint8)

    assert gr.verify(graph(build, 2**26), graph(build, 3))
    assert gr.verify(graph(build, 4), graph(build, 3)).outcome == "different"

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_results, graph_session, run_graph
from tests.support.tf1 import export_v1, v1

X = tf.TensorSpec([2], tf.float32, name="x")
TWICE = [("serving_default", {"x": [1.0, 2.0]})] * 2


def function(body):
    return tf.function(body, autograph=False)


def test_a_bare_graph_keeps_the_initializers_of_what_stays():
    def build():
        tables = [
            v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [value]), 0.0)
            for value in (2.0, 3.0)
        ]
        weight = v1.get_variable("weight", initializer=5.0)
        y = tf.multiply(tables[0][placeholder("x", tf.string)], weight, name="y")
        v1.train.AdamOptimizer().minimize(y)
        v1.tables_initializer()
        v1.global_variables_initializer()

    model = model_of(build, outputs=["y"])
    gr.run(model, "prune")

    assert len(nodes_of(model, "HashTableV2", "VarHandleOp")) == 2
    with graph_session(model.to_proto()) as session:
        session.run(["init", "init_all_tables"])
        assert session.run("y:0", {"x:0": "a"}) == 10


def test_a_tf1_model_keeps_its_assets_its_saver_and_its_train_op(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")

    def build(x):
        words = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1
        )
        number = v1.lookup.StaticHashTable(words, -1)[tf.constant("b")]
        tf.sin(x, name="unused")
        return {"serving_default": x * v1.get_variable("w", [2]) + tf.cast(number, tf.float32)}

    source = export_v1(tmp_path / "m", build)
    target, _ = rewritten(source, "prune")

    model = gr.load(target)
    assert "unused" not in model.graph and "train" in model.graph and nodes_of(model, "SaveV2")
    assert_same_results(source, target, TWICE)


def test_calls_and_branches_lose_unused_arguments_and_results():
    def build():
        x, other = placeholder("x"), placeholder("other")
        pair = function(lambda a, b: tf.cond(a > 0, lambda: (tf.sin(b), a), lambda: (b, -a)))
        tf.identity(pair(x, tf.cos(other))[1], name="y")

    model = model_of(build, outputs=["y"])
    gr.run(model, "prune")

    assert not nodes_of(model, "Sin", "Cos")
    assert {(len(f.arguments), len(f.results)) for f in model.functions.values()} == {(1, 1)}
    assert run_graph(model.to_proto(), "y:0", {"x:0": -2}) == 2


def test_a_loop_loses_idle_variables_but_not_effects_or_its_gradient(tmp_path):
    count = tf.Variable(0.0)

    def step(i, idle, relayed, y):
        count.assign_add(1.0)
        return i + 1, tf.sin(idle), relayed + 1, y * relayed

    def f(x):
        return tf.while_loop(lambda i, *_: i < 3, step, [0, x, x, x])[3] + count

    source = export(tmp_path / "m", f, X, count=count)
    target, _ = rewritten(source, "prune")

    assert not nodes_of(gr.load(target), "Sin")
    assert_same_results(source, target, TWICE)

    def gradient(folder):
        loaded, x = tf.saved_model.load(str(folder)), tf.constant([1.0, 2.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loaded.f(x)
        return tape.gradient(y, x)

    np.testing.assert_array_equal(gradient(source), gradient(target))


def test_a_call_still_waits_for_the_effect_behind_an_unused_argument():
    def build():
        count = v1.get_variable("count", initializer=0.0, use_resource=True)
        read = function(lambda _: count.read_value())
        tf.identity(read(count.assign(3.0).read_value()), name="y")

    model = model_of(build, outputs=["y"])
    report = gr.run(model, "prune")

    assert report.passes[0].counts == {"arguments and results": 1}
    assert run_graph(model.to_proto(), "y:0") == 3

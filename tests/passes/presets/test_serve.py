import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import graphrewrite as gr
from tests.support import corpus
from tests.support.graphs import export, nodes_of, rewritten
from tests.support.loaders import LOADERS, assert_same_results, assert_same_values, run_saved_model
from tests.support.tf1 import export_v1, switch_and_merge, v1

FILE_NAMES = {"saved_model": "served", "meta_graph": "served.meta", "graph_def": "served.pb"}


def served(entry, folder):
    model = corpus.load(entry)
    gr.run(model, "serve")
    gr.save(model, folder / FILE_NAMES[model.kind])
    return folder / FILE_NAMES[model.kind]


@pytest.mark.parametrize("passes", ["serve", "serve,compress_weights"])
def test_serving_a_served_file_again_writes_the_same_model(passes, tmp_path):
    w = tf.Variable(np.random.default_rng(0).normal(size=(160, 160)).astype("f"))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [3.0, 4.0]), 0.0)

    def f(x):
        return tf.tanh(x @ w + 1) * table.lookup(tf.shape(x)[0])

    source = export(tmp_path / "m", f, tf.TensorSpec([None, 160], name="x"), w=w, table=table)
    once, _ = rewritten(source, passes, name="once")
    twice, _ = rewritten(once, "serve", name="twice")

    assert "The models are the same" in str(gr.diff(once, twice))


def test_a_variable_that_only_a_dead_branch_writes_is_frozen(tmp_path):
    mean = tf.Variable([1.0, 2.0])

    @tf.function(autograph=False)
    def layer(x, training):
        return tf.cond(training, lambda: x - mean.assign(x), lambda: x - mean)

    spec = tf.TensorSpec([2], name="x")
    source = export(tmp_path / "m", lambda x: layer(x, tf.constant(False)), spec, v=mean)
    (source / "assets.extra").mkdir()
    (source / "assets.extra" / "tf_serving_warmup_requests").write_bytes(b"warm")

    target, _ = rewritten(source, "serve")

    model = gr.load(target)
    assert not nodes_of(model, "VarHandleOp", "If", "StatelessIf")
    assert (target / "assets.extra" / "tf_serving_warmup_requests").read_bytes() == b"warm"
    assert_same_results(source, target, [("serving_default", {"x": [5.0, 7.0]})])


def test_a_served_model_can_be_served_again(tmp_path):
    weight = tf.Variable(np.random.default_rng(0).normal(size=(2, 2**14)).astype(np.float32))
    spec = tf.TensorSpec([1, 2], name="x")
    source = export(tmp_path / "m", lambda x: x @ weight, spec, v=weight)

    once, _ = rewritten(source, "serve", "once")
    twice, _ = rewritten(once, "serve", "twice")

    assert [g.node_count for g in gr.load(twice).graphs] == [
        g.node_count for g in gr.load(once).graphs
    ]
    assert (twice / "saved_model.pb").stat().st_size < 10_000
    assert_same_results(source, twice, [("serving_default", {"x": [[1.0, 2.0]]})])


@pytest.mark.parametrize("pipeline", ["serve", "serve(device='CPU')", "freeze_variables"])
def test_a_device_that_was_a_hint_stays_one(pipeline, tmp_path):
    scale = tf.Variable([2.0, 3.0])

    @tf.function(autograph=False)
    def layer(x):
        with tf.device("/device:GPU:1"):
            return tf.sin(x * scale) + tf.gather(scale, [1, 0])

    source = export(tmp_path / "m", lambda x: -layer(x), tf.TensorSpec([2], name="x"), v=scale)
    target, _ = rewritten(source, pipeline)

    calls = [("serving_default", {"x": [1.0, 2.0]})]
    assert_same_results(source, target, calls, loaders=["session", "cc"], soft_placement=False)
    assert_same_results(source, target, calls, loaders=["v2"])
    assert (b"GPU:1" in (target / "saved_model.pb").read_bytes()) == ("CPU" not in pipeline)


def test_weights_in_nested_tf1_loops_are_tracked(tmp_path):
    weight = np.random.default_rng(0).normal(size=(2, 2**13)).astype(np.float32) / 90

    def repeated(step, x):
        return v1.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]

    def layer(x):
        return tf.tanh(tf.reduce_sum(x[:, None] * tf.constant(weight), 1))

    def build(x):
        with switch_and_merge():
            return {"serving_default": repeated(lambda y: repeated(layer, y), x)}

    source = export_v1(tmp_path / "m", build)
    target, report = rewritten(source, "serve")
    inner = tf.saved_model.load(str(target))
    wrapped = export(
        tmp_path / "wrapped",
        lambda x: inner.signatures["serving_default"](x=x),
        tf.TensorSpec([2], name="x"),
        inner=inner,
    )

    assert report.passes[-1].counts["weights stored"] == 1
    calls = [("serving_default", {"x": [1.0, 2.0]})]
    assert_same_results(source, target, calls, rtol=1e-5)
    assert_same_results(source, wrapped, calls, loaders=["v2"], rtol=1e-5)


def test_shards_that_the_export_does_not_tell_apart_are_refused(tmp_path):
    shards = ShardedVariable([tf.Variable([[1.0], [2.0]]), tf.Variable([[3.0]])])
    spec = tf.TensorSpec([None], tf.int32, name="x")
    module, source = tf.Module(), tmp_path / "m"
    module.shards = shards
    lookup = tf.function(lambda x: tf.nn.embedding_lookup(shards, x), autograph=False)
    tf.saved_model.save(module, str(source), lookup.get_concrete_function(spec))
    with pytest.raises(gr.ModelError, match="shard of a ShardedVariable"):
        rewritten(source, "serve")


def test_a_second_serve_leaves_stored_weights_as_they_are(tmp_path):
    weight = tf.Variable(np.random.default_rng(0).normal(size=(2, 2**14)).astype(np.float32))
    spec = tf.TensorSpec([None, 2], name="x")
    model = gr.load(export(tmp_path / "m", lambda x: x @ weight, spec, v=weight))
    assert gr.run(model, "serve").changed
    served = sorted(str(model).splitlines())

    assert not gr.run(model, "serve").changed
    assert sorted(str(model).splitlines()) == served


@corpus.each(run="plain")
def test_a_real_model_answers_as_before_in_every_loader(entry, tmp_path):
    target = served(entry, tmp_path)
    expected = corpus.results(entry, corpus.path(entry))
    close = {"rtol": 1e-4, "atol": 1e-4}

    assert_same_values(expected, corpus.results(entry, target), **close)
    if entry["kind"] == "saved_model":
        signatures = gr.load(target).signatures
        calls = [
            (key, {name: feeds[t.values[0].name] for name, t in signatures[key].inputs.items()})
            for key, (_, feeds) in corpus.calls(entry).items()
        ]
        loaders = ["cc", "v2"] if entry["name"] in ("basic-pitch", "tfx-taxi-keras") else ["cc"]
        in_session = run_saved_model(target, calls, "session", tags=entry["tags"])
        for loader in loaders:
            actual = run_saved_model(target, calls, loader, tags=entry["tags"])
            assert_same_values(in_session, actual, **close)


@pytest.mark.parametrize("name", ["tfx-taxi-tfma-eval", "tfdf-adult-rf", "tfnet-kmeans-meta"])
def test_a_real_model_that_cannot_run_here_gains_no_fault(name, tmp_path):
    entry = corpus.named(name)

    def faults(model):
        return {problem.kind for problem in model.check() if problem.severity == "error"}

    assert faults(corpus.load(entry, served(entry, tmp_path))) <= faults(corpus.load(entry))


def test_a_sparse_lookup_keeps_its_order_with_an_update_of_the_table(tmp_path):
    table = tf.Variable([[1.0], [2.0]])

    def lookup(ids):
        return tf.nn.embedding_lookup_sparse(table, tf.sparse.from_dense(ids), None, combiner="sum")

    def f(ids):
        before = lookup(ids)
        table.assign_add([[10.0], [10.0]])
        return before * 100 + lookup(ids)

    source = export(tmp_path / "m", f, tf.TensorSpec([None, 1], tf.int64, name="x"), v=table)
    target, _ = rewritten(source, "serve")

    for loader in LOADERS:
        results = run_saved_model(target, [("serving_default", {"x": [[1]]})] * 2, loader)
        assert [y.item() for result in results for y in result.values()] == [212, 1222]

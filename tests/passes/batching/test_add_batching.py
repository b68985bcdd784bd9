"""`add_batching` and `remove_batching`. Callers wait for each other, so batches do form."""

import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_results, assert_same_values, graph_session
from tests.support.serving import encoded_images, warmup_records, write_warmup
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
PATIENCE = 10  # Seconds for which a batch waits to be full.
WHEN_FULL = f"add_batching(max_batch_size=6, batch_timeout_micros={PATIENCE * 10**6})"
AT_ONCE = "add_batching(max_batch_size=4, batch_timeout_micros=0)"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def together(call, requests):
    start = time.monotonic()
    with ThreadPoolExecutor(len(requests)) as callers:
        answers = list(callers.map(call, requests))
    assert time.monotonic() - start < PATIENCE, "the requests did not form one batch"
    return answers


def graph_of(function, shape=(None, 4, 6)):
    return graph_def(lambda: tf.identity(function(placeholder("x", shape=shape)), "y"))


def batched(source, requests=None):
    """Asserts that requests of six rows in all get together what each got alone."""
    requests = requests or [{"x:0": normal(rows, 4, 6)} for rows in (1, 2, 3)]
    model = assert_pass_contract(source, WHEN_FULL, outputs="y")
    with graph_session(source) as before, graph_session(model.to_proto()) as after:
        expected = [before.run("y:0", feeds) for feeds in requests]
        actual = together(lambda feeds: after.run("y:0", feeds), requests)
    assert_same_values(expected, actual, **CLOSE)
    return model


def shape(x):
    return tf.raw_ops.Shape(input=x)


def rows(x):
    return shape(x)[0]


def rolled(x):
    return tf.roll(tf.reshape(x, [-1, 6]), 1, 1)


def dense(x, units=6):
    return tf.tensordot(x, normal(x.shape[-1], units), 1)


def attention(x):
    heads = tf.transpose(tf.reshape(dense(x), [rows(x), -1, 2, 3]), [0, 2, 1, 3])
    return tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True)) @ heads


def batch_norm(x, training):
    statistics = [np.ones(6, "f")] * 4
    return v1.nn.fused_batch_norm(x[:, None], *statistics, is_training=training)[0]


def scan(x):
    steps = tf.transpose(x, [1, 0, 2])
    states = tf.scan(lambda h, step: tf.tanh(dense(h) + step), steps, tf.zeros([rows(x), 6]))
    return tf.transpose(states, [1, 0, 2])


def after_tf1_branch(x):
    with switch_and_merge():
        return dense(tf.cond(rows(x) > 1, lambda: x, lambda: -x))


ROW_BY_ROW = {
    "attention": attention,
    "class_token": lambda x: dense(tf.concat([tf.tile(normal(1, 1, 6), [rows(x), 1, 1]), x], 1)),
    "time_major": lambda x: tf.reduce_sum(dense(tf.transpose(x, [1, 0, 2])), 0),
    "by_length": lambda x: dense(x) / tf.cast(shape(x)[1], tf.float32),
    "dilated": lambda x: tf.nn.convolution(x, normal(2, 6, 3), padding="SAME", dilations=2),
    "siamese": lambda x: tf.subtract(*tf.split(dense(tf.concat([x, -x * x], 0)), 2)),
    "loop": scan,
    "batch_norm": lambda x: dense(batch_norm(dense(x), training=False)),
    "no_product": lambda x: x * 2,
    # Each of these has a part that must run for each request.
    "range_before": lambda x: dense(x + tf.cast(tf.range(rows(x)), tf.float32)[:, None, None]),
    "range_after": lambda x: dense(x) + tf.cast(tf.range(rows(x)), tf.float32)[:, None, None],
    "size_after": lambda x: dense(x) * tf.cast(rows(x) + 1, tf.float32),
    "transposed_output": lambda x: tf.transpose(tf.nn.relu(x @ normal(6, 2))),
    "squeezed": lambda x: tf.squeeze(x @ normal(6, 1)),
    "branch_on_size": lambda x: dense(tf.cond(rows(x) > 1, lambda: x, lambda: -x)),
    "masked_by_size": lambda x: dense(tf.where(rows(x) > 1, x, -x)),
    # Behind the Roll there are four times as many rows.
    "size_of_other_rows": lambda x: rolled(x) @ normal(6, 2) * tf.cast(shape(x)[1], tf.float32),
    "shaped_by_other_rows": lambda x: tf.reshape(rolled(x) @ normal(6, 2), [rows(x), -1]),
    "tf1_branch": after_tf1_branch,
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_each_caller_gets_its_own_rows(name):
    model = batched(graph_of(ROW_BY_ROW[name]))
    assert len(nodes_of(model, "BatchFunction")) == 1
    assert not any(model.graph.find(*gr.ops.CONTRACTIONS, *gr.ops.WHILES))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: dense(x - tf.reduce_mean(x, 0)), "mix in the Mean"),
        (lambda x: tf.nn.softmax(dense(x)[:, 0, 0]), "mix in the Softmax"),
        (lambda x: batch_norm(dense(x), training=True), "mix in the FusedBatchNorm"),
        (lambda x: dense(x)[1:], "mix in the StridedSlice"),
        (lambda x: dense(x)[::-1], "mix in the StridedSlice"),
        (lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_b=True), "mix in the MatMul"),
        (lambda x: x[:, None] - x, "mix in the Sub"),
        (lambda x: dense(x) / tf.cast(rows(x), tf.float32), "mix in the Cast"),
        (lambda x: tf.scan(lambda h, row: dense(h) + row, x), "cannot be shown"),
    ],
)
def test_rows_that_mix_are_refused(function, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.rewrite(graph_of(function), AT_ONCE, outputs=["y"])


def test_scalars_and_assertions_stay_with_their_request():
    def build():
        x, k = placeholder("x", shape=[None, 4, 6]), placeholder("k")
        with tf.control_dependencies([tf.debugging.Assert(k > 0, [k])]):
            tf.add(dense(x * k), k, "y")

    requests = [{"x:0": normal(n, 4, 6), "k:0": n} for n in (1, 2, 3)]
    model = batched(graph_def(build), requests)
    with graph_session(model.to_proto()) as session, pytest.raises(tf.errors.InvalidArgumentError):
        session.run("y:0", {"x:0": normal(6, 4, 6), "k:0": -1})


def test_towers_may_get_different_numbers_of_rows():
    def build():
        a, b = (placeholder(name, shape=[None, 6]) for name in "ab")
        tf.multiply(dense(a), dense(b), "y")

    source = graph_def(build)
    result = gr.rewrite(source, AT_ONCE, outputs=["y"])
    assert sum(node.op == "BatchFunction" for node in result.node) == 2
    with graph_session(source) as before, graph_session(result) as after:
        feeds = {"a:0": normal(1, 6), "b:0": normal(3, 6)}
        assert_same_values(before.run("y:0", feeds), after.run("y:0", feeds), **CLOSE)


def test_images_are_decoded_for_each_request():
    source = graph_of(lambda x: tf.nn.conv2d(x, normal(2, 2, 3, 2), 1, "SAME"), [None, 4, 4, 3])
    source = gr.rewrite(source, "decode_images(input='x', scale=0.01)", outputs=["y"])
    images = encoded_images()
    batched(source, [{"x:0": images[:1]}, {"x:0": images[1:6]}])


def network(library):
    layers = library.layers
    ids, x = library.Input((3,), dtype="int32", name="ids"), library.Input((4,), name="x")
    text = layers.SimpleRNN(4)(layers.Embedding(9, 4)(ids))
    hidden = layers.BatchNormalization()(layers.Dense(5)(layers.Concatenate()([text, x])))
    return library.Model([ids, x], layers.Dense(2, "softmax")(hidden))


def tf1_export(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        ids, x = placeholder("ids", tf.int32, [None, 3]), placeholder("x", shape=[None, 4])
        table, kernel = (v1.Variable(normal(n, 4), use_resource=False) for n in (9, 4))
        y = tf.matmul(tf.reduce_sum(tf.gather(table, ids), 1) + x, kernel)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder), {"ids": ids, "x": x}, {"y": y})


EXPORTS = {
    "tf1": tf1_export,
    "keras_2": lambda folder: network(tf_keras).export(str(folder)),
    "keras_3": lambda folder: network(keras).export(folder, verbose=False),
}


def request(n):
    return {"ids": np.arange(n * 3, dtype="int32").reshape(n, 3) % 9, "x": normal(n, 4)}


@pytest.mark.parametrize("kind", EXPORTS)
def test_exports_in_every_loader(kind, tmp_path):
    EXPORTS[kind](source := tmp_path / "in")
    result, _ = rewritten(source, AT_ONCE)
    calls = [("serving_default", request(n)) for n in (1, 9)]
    assert_same_results(source, result, calls, **CLOSE)
    for passes, count in (("serve", 1), ("portable" if kind == "tf1" else "remove_batching", 0)):
        again, _ = rewritten(result, passes, passes)
        assert min(len(nodes_of(gr.load(again), "BatchFunction")), 1) == count
        assert_same_results(source, again, calls, loaders=["session"], **CLOSE)


def test_a_fused_lstm_is_batched(tmp_path):
    layers = [keras.Input((3, 4), name="x"), keras.layers.LSTM(4)]
    keras.Sequential(layers).export(source := tmp_path / "in", verbose=False)
    result, _ = rewritten(source, f"serve(device='CPU'),{AT_ONCE}")
    assert not any(gr.load(result).graph.find("BlockLSTMV2", *gr.ops.IFS))
    calls = [("serve", {"x": normal(6, 3, 4)})]
    assert_same_results(source, result, calls, loaders=["session"], **CLOSE)


def product(folder, factor=1):
    w = tf.Variable(normal(4, 2) * factor)
    return export(folder, lambda x: x @ w, tf.TensorSpec([None, 4], name="x"), w=w)


def test_requests_without_rows_padding_and_the_warm_up_file(tmp_path):
    source = product(tmp_path / "in")
    write_warmup(source, [warmup.predict_log("", {"x": gr.Tensor(normal(9, 4))})])
    result, _ = rewritten(source, "add_batching(max_batch_size=4, allowed_batch_sizes=[2, 4])")
    calls = [("serving_default", {"x": normal(n, 4)}) for n in (0, 3, 99)]
    assert_same_results(source, result, calls, **CLOSE)
    assert warmup_records(result) == warmup_records(source)
    assert gr.check(result)


def test_two_models_in_one_process_have_a_queue_each(tmp_path):
    passes = "add_batching(max_batch_size=2, batch_timeout_micros=200_000)"
    paths = [rewritten(product(tmp_path / f"{k}", k), passes, f"out{k}")[0] for k in (1, 2)]
    loaded, x = [tf.saved_model.load(str(path)) for path in paths], tf.constant(normal(1, 4))
    once, twice = together(lambda m: m.signatures["serving_default"](x=x)["output_0"], loaded)
    np.testing.assert_allclose(once * 2, twice, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([1, 4, 6], "4", r"'x' is \[1,4,6\].*free_batch"),
        ([None, None, 6], "4", "the others are fixed"),
        ([None, 4, 6], "0", "max_batch_size must be from 1"),
        ([None, 4, 6], "4, num_batch_threads=0", "num_batch_threads must be"),
        ([None, 4, 6], "4, batch_timeout_micros=-1", "batch_timeout_micros must be"),
        ([None, 4, 6], "4, allowed_batch_sizes=[2, 3]", "must rise to max_batch_size"),
        ([None, 4, 6], "4, signatures=['other']", "no signature 'other'"),
        ([None, 4, 6], "4),add_batching(max_batch_size=8", "remove_batching first"),
    ],
)
def test_refusals(shape, options, message):
    source = graph_of(lambda x: x @ normal(6, 2), shape)
    with pytest.raises(gr.UsageError, match=message):
        gr.rewrite(source, f"add_batching(max_batch_size={options})", outputs=["y"])


def test_a_model_with_state_is_refused(tmp_path):
    total = tf.Variable(0.0, name="total")
    spec = tf.TensorSpec([None, 6])
    source = export(tmp_path / "in", lambda x: dense(x) + total.assign_add(1), spec, total=total)
    with pytest.raises(gr.UsageError, match="updates 'total'"):
        rewritten(source, AT_ONCE)


@pytest.mark.parametrize(("size", "left"), [(None, 0), (4, 1)])
def test_a_function_that_needs_its_padding_stays_batched(size, left):
    def pads(x):
        body = tf.function(lambda x: -x).get_concrete_function(tf.TensorSpec([size, 4, 6]))
        options = {"num_batch_threads": 1, "max_batch_size": 4, "batch_timeout_micros": 0}
        options |= {"allowed_batch_sizes": [4], "Tout": [tf.float32]}
        return tf.raw_ops.BatchFunction(in_tensors=[x], captured_tensors=[], f=body, **options)[0]

    model = assert_pass_contract(graph_of(pads), "remove_batching", outputs="y", verify=False)
    assert len(nodes_of(model, "BatchFunction")) == left

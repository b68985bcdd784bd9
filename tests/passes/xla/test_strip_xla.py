import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.folding import random
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results, run_graph
from tests.support.tf1 import export_v1, v1

CALLS = [("serving_default", {"x": [1, 2]})]


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def mentions_xla(folder):
    data = (folder / "saved_model.pb").read_bytes()
    return any(word in data for word in (b"_Xla", b"_noinline", b"xla_cluster"))


@pytest.mark.parametrize("first", ["", "form_xla_clusters"])
def test_marks_and_clusters_go_from_a_tf2_model(first, tmp_path):
    weight = tf.Variable([3.0, 4.0])
    inner = compiled(lambda x: x * weight)
    source = export(tmp_path / "in", lambda x: inner(x) + 1, tf.TensorSpec([2]), g=inner, w=weight)
    result, _ = rewritten(source, [first, "strip_xla"])
    assert mentions_xla(source) and not mentions_xla(result)
    assert gr.load(result).functions.keys() == gr.load(source).functions.keys()
    assert_same_results(source, result, CALLS, loaders=PYTHON_LOADERS)
    assert tf.saved_model.load(source).g._jit_compile
    assert not tf.saved_model.load(result).g._jit_compile


def test_jit_scopes_go_from_a_tf1_model(tmp_path):
    def build(x):
        with tf.xla.experimental.jit_scope():
            return {"serving_default": x * tf.compat.v1.Variable([3.0, 4.0]) + 1}

    source = export_v1(tmp_path / "in", build)
    result, _ = rewritten(source, "strip_xla")
    assert mentions_xla(source) and not mentions_xla(result)
    assert_same_results(source, result, CALLS, loaders=PYTHON_LOADERS)


def test_a_function_that_only_xla_can_run_keeps_its_marks():
    pool = compiled(lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID", data_format="NCHW"))
    outer = compiled(lambda x: pool(x) * 2)
    model = model_of(lambda: tf.identity(outer(placeholder("x", shape=[1, 1, 2, 2])), name="y"))
    (entry,) = gr.run(model, "strip_xla").passes
    (skip,) = entry.skips
    assert "channels first" in skip.reason and entry.warnings
    marked = [f for f in model.functions.values() if f.attrs.get("_XlaMustCompile")]
    assert [function.name for function in marked] == [skip.function]
    assert run_graph(model.to_proto(), "y:0", {"x:0": np.ones([1, 1, 2, 2])}) == 2


def test_an_xla_call_module_is_said_to_stay():
    def build():
        from tensorflow.compiler.tf2xla.ops import gen_xla_ops

        gen_xla_ops.xla_call_module([placeholder("x")], 5, b"", [[]], [tf.float32])

    model = model_of(build)
    (entry,) = gr.run(model, "strip_xla").passes
    assert "XlaCallModule cannot be removed" in entry.warnings[0]
    assert nodes_of(model, "XlaCallModule")


@pytest.mark.parametrize(
    ("word", "function"),
    [
        ("scatter", lambda x: tf.scatter_nd(x[:, None], [1.0], [2])),
        ("division", lambda x: 7 // x),
        (None, lambda x: tf.gather(tf.cast(x // 2, tf.float32), 0)),
    ],
)
def test_it_warns_where_xla_means_something_else(word, function):
    model = model_of(lambda: compiled(function)(placeholder("x", tf.int32, [1])))
    (entry,) = gr.run(model, "strip_xla").passes
    assert [word in warning for warning in entry.warnings] == ([True] if word else [])


def test_what_xla_clamps_is_still_clamped(tmp_path):
    table = tf.Variable(np.arange(12, dtype="float32").reshape(3, 4))

    def slide(i, total):
        return i + 1, total + tf.slice(table, [i - 1, 3 - i], [2, 2])

    def function(x):
        ids = tf.cast(x, tf.int32)
        pairs = tf.reshape(ids, [-1, 2])
        casts = (tf.int8, tf.int32, tf.int64)
        return {dtype.name: tf.cast(x, dtype) for dtype in casts} | {
            "uint8": tf.cast(tf.abs(x), tf.uint8),
            "half": tf.cast(tf.cast(x, tf.float16), tf.int16),
            "rows": tf.gather(table, ids),
            "columns": tf.gather(table + 0, ids, axis=-1),
            "elements": tf.gather_nd(table + 0, pairs),
            "window": tf.while_loop(lambda i, _: i < 5, slide, (0, tf.zeros([2, 2])))[1],
        }

    spec = tf.TensorSpec([10], name="x")
    source = export(tmp_path / "in", lambda x: compiled(function)(x), spec, table=table)
    result, report = rewritten(source, "strip_xla")
    assert not mentions_xla(result) and not report.passes[0].warnings
    x = [-1.5, 7, 2.9, 300, -300, np.nan, np.inf, -np.inf, 3e9, 1]
    assert_same_results(source, result, [("serving_default", {"x": x})], loaders=PYTHON_LOADERS)


def clustered(folder, body, shape):
    with tf.Graph().as_default(), v1.Session() as session:
        x = placeholder("x", shape=shape)
        (y,) = tf.xla.experimental.compile(body, [x])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
    return folder


def embedding(x):
    table = v1.get_variable("table", [5, 3], use_resource=True)
    return tf.tanh(tf.gather(table, tf.cast(x * 0, tf.int32)))


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        (lambda x: tf.function(tf.tanh, autograph=False)(x + 1) * 3, "serve"),
        (embedding, "serve"),
        (lambda x: tf.nn.conv2d(x + 1, random(3, 3, 2, 4), 1, "SAME") * x, "serve"),
        (lambda x: tf.nn.conv2d(x + 1, random(3, 3, 4, 4), 1, "SAME") * 2 + random(4), "serve"),
        (lambda x: tf.tanh(tf.math.erfc(x + 1)), "lower_uncommon_ops"),
        (lambda x: tf.nn.conv2d(x, random(3, 3, 2, 4), 1, "SAME") + random(4), "strip_xla"),
        (lambda x: tf.nn.depth_to_space(x + 1, 2, data_format="NCHW"), "strip_xla"),
    ],
)
def test_a_cluster_stays_whole(tmp_path, body, passes):
    before = clustered(tmp_path / "before", body, [2, 4, 4, 4])
    calls = [("serving_default", {"x": random(2, 4, 4, 4)})]
    after, _ = rewritten(before, passes)
    assert_same_results(before, after, calls, loaders=["session"], rtol=1e-4, atol=1e-4)

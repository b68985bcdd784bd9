import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes.precision import _lookups, _weights, compress_weights
from graphrewrite.passes.precision._weights import served_nodes
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import LOADERS, assert_same_results, run_graph, run_saved_model

v1 = tf.compat.v1

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.1, (128, 64)).astype("float32")
X = RNG.normal(0, 1, (3, 128)).astype("float32")
CALLS = [("serving_default", {"x": X})]


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def restored(weight, options="", use=lambda w: w):
    """What `use(weight)` is after compression in a bare graph, and the report."""
    model = gr.from_proto(graph_def(lambda: tf.identity(use(tf.constant(weight, name="w")), "y")))
    report = gr.run(model, f"compress_weights({options})")
    assert not gr.run(model, f"compress_weights({options})").changed
    return run_graph(model.to_proto(), "y:0"), report


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    keras, folder = tf.keras, tmp_path_factory.mktemp("compress") / "in"
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    layers = [dense(1024), keras.layers.BatchNormalization(), dense(512, name="head")]
    keras.Sequential([keras.Input((128,), name="x"), *layers]).export(folder)
    return folder


@pytest.mark.parametrize(
    ("passes", "share", "atol"),
    [
        ("compress_weights", 0.28, 0.03),
        ("serve,compress_weights(to='int8')", 0.27, 0.03),
        ("serve,compress_weights(to='float16')", 0.52, 0.002),
        ("compress_weights(to='bfloat16'),serve", 0.52, 0.02),
    ],
)
def test_a_keras_export_shrinks_and_runs_in_every_loader(source, passes, share, atol):
    result, _ = rewritten(source, passes, passes)
    weights = 4 * (128 * 1024 + 1024 * 512)
    assert size(result) < share * weights + 20_000
    assert_same_results(source, result, CALLS, atol=atol)
    assert "Cast" not in {node.op for node in served_nodes(gr.load(result))}


def test_a_served_model_on_disk_stays_small_when_served_or_saved_again(source, tmp_path):
    served, _ = rewritten(source, "serve", "served")
    small, report = rewritten(served, "compress_weights", "small")
    (entry,) = report.passes
    assert entry.counts["weight bytes after"] < 0.26 * entry.counts["weight bytes before"]
    assert len(entry.errors) == 2 and 0 < max(entry.errors.values()) < 1 / 127
    again, _ = rewritten(small, "serve", "again")
    assert size(again) < 1.001 * size(small)
    loaded = tf.saved_model.load(again)
    tf.saved_model.save(loaded, tmp_path / "saved", loaded.signatures)
    assert_same_results(small, again, CALLS)
    assert_same_results(small, tmp_path / "saved", CALLS, atol=1e-5)


def test_a_second_serve_keeps_the_ops_and_the_checkpoint(source):
    small, _ = rewritten(source, "serve,compress_weights", "once")
    again, _ = rewritten(small, "serve", "twice")
    assert gr.inspect(again).to_dict()["ops"] == gr.inspect(small).to_dict()["ops"]
    assert not gr.diff(small, again).to_dict()["weights"]


@pytest.mark.parametrize("name", ["head/kernel", "head/kernel/weight"])
def test_a_stored_weight_is_kept_by_either_name(source, name):
    keep = f"serve,compress_weights(keep=['{name}'])"
    (other,) = gr.run(gr.load(source), keep).passes[-1].errors
    assert "head" not in other and not other.endswith("/weight")


@pytest.mark.parametrize(("keep", "count"), [("head", 1), ("MatMul", 0), ("Conv2D", 2)])
def test_keep(source, keep, count):
    (entry,) = gr.run(gr.load(source), f"compress_weights(keep=['{keep}'])").passes
    assert len(entry.errors) == count


def test_the_contract_with_a_stated_bound(source):
    assert_pass_contract(source, "compress_weights", min_cosine=0.9999)


def test_a_tf1_model_with_a_table_a_loop_and_state(tmp_path):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = placeholder("x", shape=[3, 128])
            w, total = v1.Variable(W, use_resource=False), v1.Variable(W, name="total")
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0)
            step = lambda i, h: (i + 1, tf.tanh(h @ W[:64]))  # noqa: E731
            h = tf.while_loop(lambda i, _: i < 2, step, (0, x @ w))[1]
            outputs = {"y": h * table.lookup(tf.constant(1)), "total": total.assign_add(W) + 0}
            session.run(v1.global_variables_initializer())
            init = v1.tables_initializer()
            v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, outputs, init)
    finally:
        v1.enable_control_flow_v2()
    result, report = rewritten(tmp_path / "in", "compress_weights")
    assert "writes it" in reasons(report)["total"]
    assert report.passes[0].counts["weights compressed"] == 2  # Not what the state adds up.
    assert_same_results(tmp_path / "in", result, CALLS * 2, atol=0.05)


@pytest.mark.parametrize("to", ["int8", "float16"])
@pytest.mark.parametrize("piece_bytes", [2**30, 2**11])
def test_a_large_table_stays_small_in_memory(tmp_path, monkeypatch, to, piece_bytes):
    monkeypatch.setattr(_lookups, "_LARGE_TABLE_BYTES", 2**10)
    monkeypatch.setattr(_weights, "_BLOCK_BYTES", 2**12)
    monkeypatch.setattr(compress_weights, "_PIECE_BYTES", piece_bytes)
    rows = W * np.logspace(-2, 2, 128, dtype="float32")[:, None]
    table, spec = tf.Variable(rows), tf.TensorSpec([None, 2], tf.int32, "ids")
    source = export(tmp_path / "in", lambda ids: tf.gather(table, ids), spec, table=table)
    result, _ = rewritten(source, f"compress_weights(to='{to}')")
    shutil.rmtree(source)
    assert gr.DType.FLOAT32 not in {
        n.attrs["dtype"] for n in nodes_of(gr.load(result), "VarHandleOp")
    }
    ids = np.arange(128).reshape(-1, 2)
    for loader in LOADERS:
        (answer,) = run_saved_model(result, [("serving_default", {"ids": ids})], loader)
        errors = np.abs(answer["output_0"] - rows[ids]).max(-1)
        assert (errors <= np.abs(rows[ids]).max(-1) / 250).all()


def test_a_table_that_two_signatures_of_a_served_model_share(tmp_path, monkeypatch):
    monkeypatch.setattr(_lookups, "_LARGE_TABLE_BYTES", 2**10)
    layers = [tf.keras.Input((2,), dtype="int32", name="ids"), tf.keras.layers.Embedding(4096, 64)]
    tf.keras.Sequential(layers).export(tmp_path / "in")
    served, _ = rewritten(tmp_path / "in", "serve", "served")
    small, _ = rewritten(served, "compress_weights")
    assert size(small) < 0.3 * size(served)
    calls = [(key, {"ids": [[0, 4095]]}) for key in ("serve", "serving_default")]
    assert_same_results(served, small, calls, atol=0.05 / 250)


@pytest.mark.parametrize(
    ("shape", "axis", "use"),
    [
        ((64, 32), 1, lambda w: tf.ones([1, 64]) @ w),
        ((64, 32), 0, lambda w: tf.matmul(tf.ones([1, 32]), w, transpose_b=True)),
        ((64, 32), 0, lambda w: w @ tf.ones([32, 1])),
        ((3, 3, 16, 16), 3, lambda w: tf.nn.conv2d(tf.ones([1, 3, 3, 16]), w, 1, "VALID")),
        (
            (3, 3, 64, 2),
            2,
            lambda w: tf.nn.depthwise_conv2d(tf.ones([1, 3, 3, 64]), w, [1] * 4, "VALID"),
        ),
    ],
)
def test_each_output_channel_has_its_own_scale(shape, axis, use):
    scales = np.logspace(-6, 6, shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    weight = (RNG.uniform(0.5, 1, shape) * scales).astype("float32")
    actual, report = restored(weight, use=use)
    assert report.changed
    np.testing.assert_allclose(actual, use(tf.constant(weight)), rtol=0.005)


def test_the_rounding_errors_of_a_channel_cancel():
    weight = np.where(W > -0.1, W, 0)
    actual, _ = restored(weight)
    steps = (actual - weight) / (np.abs(weight).max(0) / 127)
    assert np.abs(steps.sum(0)).max() < 0.501 and np.abs(steps).max() < 0.65
    assert not actual[weight == 0].any()


@pytest.mark.parametrize("to", ["int8", "float16", "bfloat16"])
@pytest.mark.parametrize("factor", [1e-20, 1e7, 1e38])
def test_any_magnitude_is_held(to, factor):
    weight = W * np.float32(factor)
    actual, report = restored(weight, f"to='{to}'")
    assert report.changed
    np.testing.assert_allclose(actual, weight, atol=np.abs(weight).max() / 200)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_float_types(dtype):
    actual, report = restored(W.astype(dtype))
    assert report.changed and actual.dtype == dtype
    np.testing.assert_allclose(actual, W, atol=0.003)


@pytest.mark.parametrize(
    ("weight", "to", "reason"),
    [
        (np.where(W > 0.2, -np.inf, W), "float16", "infinities"),
        (np.where(W > 0.2, np.nan, W), "int8", "NaNs"),
        (np.where(W > 0, -1e9, W), "int8", "many would be zero"),
        (np.where(W > 0.3, 1e30, W), "float16", "many would be zero"),
        (np.where(W > 0, np.finfo("float32").max, 0), "bfloat16", "would become infinite"),
        (np.arange(4096).reshape(64, 64), "float16", "whole numbers"),
        (W.ravel(), "int8", "vector"),
    ],
)
def test_what_the_type_cannot_hold_is_skipped(weight, to, reason):
    actual, report = restored(weight.astype("float32"), f"to='{to}'")
    assert reason in reasons(report)["w"]
    np.testing.assert_array_equal(actual, weight.astype("float32"))


UNITS = np.where(np.arange(128) % 16, 1, 1e6).astype("float32")
STEPS = np.arange(128)[:, None]
# A bias, and a mask that hides a few or most of the places.
MASKS = [
    np.where(hidden, fill, W * 20).astype("float32")
    for hidden, fill in ((STEPS < 8, -1e4), (np.arange(64) != STEPS % 64, -1e3))
]
LOSSY = [
    *(f"compress_weights(to='{to}')" for to in ("int8", "float16", "bfloat16")),
    *(f"convert_precision(to='{to}')" for to in ("float16", "bfloat16")),
    *("quantize_weights", "round_weights"),
]


def in_a_function(read):
    return tf.function(lambda w: read(tf.transpose(tf.transpose(w))), autograph=False)


READERS = {
    "few_masked": (MASKS[0] - 3000 * (STEPS > 120), lambda w, x: tf.nn.softmax(x[0, :64] + w)),
    "most_masked": (MASKS[1], lambda w, x: tf.nn.softmax(tf.tanh(x[:1] @ W) + w)),
    "gathered_mask": (MASKS[1], lambda w, x: tf.nn.softmax(x[:, :64] + tf.gather(w, [0, 5, 9]))),
    "huge_features": (W / UNITS[:, None], lambda w, x: (x * UNITS) @ w),
    "huge_features_transposed": (W.T / UNITS, lambda w, x: w @ tf.transpose(x * UNITS)),
    "table_of_mixed_units": (W.T * UNITS, lambda w, x: tf.gather(w, [[1], [7]]) / UNITS * x),
    "means": (W + 1000, lambda w, x: (x[0, :64] + 1000) - w),
    "divisors": (np.exp(W * 40), lambda w, x: tf.math.log(tf.abs(x[0, :64]) / w)),
    "thresholds": (W, lambda w, x: tf.cast(x[0, :64] / 10 > w, tf.float32)),
    "fake_quant": (
        W,
        lambda w, x: x[0, 0] + 9 * in_a_function(tf.quantization.fake_quant_with_min_max_args)(w),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_no_lossy_pass_changes_what_a_reader_sees(reader):
    weight, read = READERS[reader]

    def build():
        x = placeholder("x", shape=X.shape)
        tf.identity(read(tf.constant(weight, tf.float32), x), "y")

    before = graph_def(build)
    expected = run_graph(before, "y:0", {"x:0": X})
    for passes in LOSSY:
        actual = run_graph(gr.rewrite(before, passes, outputs=["y"]), "y:0", {"x:0": X})
        np.testing.assert_allclose(actual, expected, atol=0.05, err_msg=passes)


@pytest.mark.parametrize(("to", "share"), [("int8", 0.28), ("float16", 0.53)])
def test_features_of_other_units_get_scales_of_their_own(to, share):
    units = UNITS**2
    actual, report = restored(W / units[:, None], f"to='{to}'", lambda w: (X * units) @ w)
    counts = report.passes[0].counts
    assert counts["weight bytes after"] < share * counts["weight bytes before"]
    np.testing.assert_allclose(actual, X @ W, atol=0.04)


def test_a_large_table_with_scales_for_its_columns(monkeypatch):
    monkeypatch.setattr(_lookups, "_LARGE_TABLE_BYTES", 2**10)
    for ids in (3, [[1, 2], [3, 4]]):
        actual, report = restored(W.T * UNITS, use=lambda w, ids=ids: tf.gather(w, ids))
        assert report.changed
        np.testing.assert_allclose(actual / UNITS, W.T[ids], atol=0.003)


def test_int8_keeps_a_grid_or_skips_it():
    on_grid = (np.rint(W * 200) * 0.013).astype("float32")
    actual, report = restored(on_grid)
    assert report.changed
    np.testing.assert_allclose(actual, on_grid, rtol=1e-6)
    clustered = RNG.choice(W[0, :16], W.shape)
    actual, report = restored(clustered)
    assert "grid of its own" in reasons(report)["w"]
    np.testing.assert_array_equal(actual, clustered)


def test_a_bare_graph_stays_small_through_serve():
    before = graph_def(lambda: tf.matmul(placeholder("x", shape=[3, 128]), W, name="y"))
    model = assert_pass_contract(before, "compress_weights", verify=False)
    gr.run(model, "serve")
    assert model.to_proto().ByteSize() < 0.3 * before.ByteSize()
    np.testing.assert_allclose(run_graph(model.to_proto(), "y:0", {"x:0": X}), X @ W, atol=0.04)
    assert not gr.run(gr.from_proto(before), f"compress_weights(min_bytes={W.nbytes + 1})").changed

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.transforms.const_eval import evaluator
from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import export, graph_def, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results, graph_session, run_graph

v1 = tf.compat.v1
PASS = "fold_constants"


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.sqrt(tf.identity(tf.constant([4.0, -1.0]) * 2)) / 0.0,
        lambda: tf.strings.join([tf.constant(b"a\0"), tf.strings.as_string(5), b"\0"]),
        lambda: tf.add_n(tf.split(tf.range(0.0, 6.0) * 0.1, 3)[1:]),
        lambda: tf.fill(tf.cast(tf.constant([1.5, 2.0]) * 2, tf.int32), 1.0),
        lambda: tf.cast(tf.where(tf.constant([1.0, -1.0, 2.0]) > 0), tf.bfloat16),
        lambda: tf.math.top_k(random(9), 2).values,
        lambda: tf.zeros([0, 3]) + 1,
    ],
)
def test_constant_work_becomes_what_tensorflow_computes(build):
    model, skips = rewrite(build, PASS, {})
    assert not computing_ops(model) and not skips


def test_the_order_of_arithmetic_on_inputs_is_kept():
    model, _ = rewrite(lambda: -tf.math.log((1 - placeholder("x")) + 1e-9), PASS, 1.0)
    value = run_graph(model.to_proto(), "y:0", {"x:0": 1.0}, grappler=False)
    assert value == pytest.approx(20.72, abs=0.01)


def test_a_folded_node_may_feed_nested_concats():
    def build():
        c = tf.constant([1.0]) + 1
        return tf.concat(
            [tf.concat([c, placeholder("x", shape=[1]), c], 0), tf.concat([c, c], 0)], 0
        )

    assert computing_ops(rewrite(build, PASS, [5.0])[0]) == {"ConcatV2": 2}


def test_known_dimensions_of_a_partly_known_shape_fold():
    def build():
        x = placeholder("x", shape=[None, 4, 6])
        batch, rows, _ = tf.unstack(tf.shape(x))
        width = tf.cast(tf.cast(tf.shape(x)[2], tf.float32) * 0.5, tf.int32)
        halves = tf.reshape(x, [batch, rows * 2, width])
        return halves * tf.cast(tf.shape(halves)[2], tf.float32)

    model, _ = rewrite(build, PASS, random(3, 4, 6), random(0, 4, 6))
    assert computing_ops(model) == {"Reshape": 1, "Mul": 1}


def test_a_stale_recorded_shape_is_not_folded():
    with tf.Graph().as_default() as graph:
        tf.raw_ops.Shape(input=tf.nn.relu(placeholder("x", shape=[128])), name="y")
    message = graph.as_graph_def(add_shapes=True)
    message.node[0].attr["shape"].shape.dim[0].size = -1
    folded = gr.rewrite(message, PASS)
    for node in folded.node:  # The importer would hold the feed to them.
        node.attr.pop("_output_shapes", None)
    assert run_graph(folded, "y:0", {"x:0": [1, 2, 3]}, grappler=False) == [3]


def test_an_effect_behind_a_folded_shape_still_happens():
    def build():
        x = placeholder("x", shape=[2])
        counter = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="counter")
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=counter, value=7)]):
            x = tf.negative(x)
        tf.raw_ops.Shape(input=x, name="y")
        tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int32, name="count")

    model = gr.from_proto(graph_def(build))
    gr.run(model, PASS)
    assert model.graph["y"].op == "Const"
    with graph_session(model.to_proto(), grappler=False) as session:
        session.run("y:0", {"x:0": [1, 2]})
        assert session.run("count:0") == 7


def test_constants_stay_in_their_tf1_branch_and_loop():
    def build():
        x = placeholder("x", shape=[2])

        def body(i, total):
            size = tf.cast(tf.raw_ops.Shape(input=total)[0], tf.float32)
            step = tf.cond(
                i < 1,
                lambda: tf.sqrt(4.0),
                lambda: tf.cast(tf.raw_ops.Size(input=x), tf.float32) * 5,
            )
            return i + 1, total + step * tf.exp(0.0) + size

        return tf.while_loop(lambda i, _: i < 3, body, [0, x])[1]

    model, _ = rewrite(build, PASS, [1.0, 2.0], tf1=True)
    assert not nodes_of(model, "Sqrt", "Exp", "Shape", "Size", "Cast")


@pytest.mark.parametrize("tf1", [False, True])
def test_a_shape_that_a_loop_changes_is_not_folded(tf1):
    def build():
        def body(i, x):
            return i + tf.raw_ops.Size(input=x), tf.concat([x, x], 0)

        invariants = [tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(lambda i, _: i < 10, body, [0, tf.ones([1])], invariants)[0]

    assert nodes_of(rewrite(build, PASS, {}, tf1=tf1)[0], "Size")


def test_what_can_be_fed_is_not_folded():
    def build():
        return tf.negative(tf.constant(1.0, name="x")) + v1.placeholder_with_default(2.0, []) * 3

    model, _ = rewrite(build, PASS, 5.0, inputs=["x"])
    assert computing_ops(model) == {"Neg": 1, "AddV2": 1}
    model, _ = rewrite(build, PASS)
    assert computing_ops(model) == {"PlaceholderWithDefault": 1, "Mul": 1, "AddV2": 1}


@pytest.mark.parametrize(
    ("build", "op", "reason"),
    [
        (lambda: tf.io.read_file("absent"), "ReadFile", None),
        (lambda: tf.random.uniform([2]), "RandomUniform", None),
        (
            lambda: tf.raw_ops.StatelessRandomNormal(shape=[2], seed=[1, 2]),
            "StatelessRandomNormal",
            "device",
        ),
        (
            lambda: tf.quantization.fake_quant_with_min_max_vars([1.0], 0.0, 6.0),
            "FakeQuantWithMinMaxVars",
            "converters",
        ),
        (
            lambda: tf.raw_ops.Dequantize(
                input=tf.bitcast(tf.constant([1], tf.uint8), tf.quint8), min_range=0, max_range=1
            ),
            "Dequantize",
            "converters",
        ),
        (lambda: tf.fill([2**19, 2**19], 1.0), "Fill", "max_growth_bytes"),
        (lambda: tf.strings.as_string(1, width=2**21), "AsString", "max_growth_bytes"),
        (
            lambda: tf.raw_ops.DecodeRaw(bytes="abcd", out_type=tf.uint8),
            "DecodeRaw",
            "cannot be told",
        ),
        (
            lambda: tf.raw_ops.InplaceAdd(x=tf.fill([1, 1], 0.0), i=[0], v=[[1.0]]),
            "Fill",
            "overwrites",
        ),
    ],
)
def test_some_nodes_stay(build, op, reason):
    model, skips = rewrite(build, PASS)
    (node,) = nodes_of(model, op)
    assert reason in skips[node.name] if reason else not skips


def test_a_kernel_that_fails_holds_up_only_its_readers():
    def build():
        bad = tf.gather([1.0, 2.0], 5, name="bad")
        return tf.stack([tf.sqrt(4.0), tf.negative(bad), tf.exp(tf.abs(1.0))])

    model, skips = rewrite(build, PASS)
    assert computing_ops(model) == {"GatherV2": 1, "Neg": 1, "Pack": 1}
    assert list(skips) == ["bad"] and "is not in [0, 2)" in skips["bad"]


def test_a_constant_that_claims_a_terabyte_is_never_expanded():
    def build():
        c = tf.constant(1.0, shape=[2], name="c")
        tf.reduce_sum(c, 0, name="sum")
        tf.expand_dims(c, 0, name="expanded")

    message = graph_def(build)
    message.node[0].attr["value"].tensor.tensor_shape.dim[0].size = 2**38
    assert set(reasons(gr.run(gr.from_proto(message), PASS))) == {"sum", "expanded"}


def test_growth_counts_only_the_constants_that_go():
    def build(shared):
        w = tf.constant(random(8, 8))
        return tf.transpose(w) * placeholder("x") + (w if shared else 0)

    limited = "fold_constants(max_growth_bytes=0)"
    assert not nodes_of(rewrite(lambda: build(False), limited, 2.0)[0], "Transpose")
    assert nodes_of(rewrite(lambda: build(True), limited, 2.0)[0], "Transpose")
    with pytest.raises(gr.UsageError, match="negative"):
        gr.run(gr.from_proto(graph_def(lambda: build(True))), "fold_constants(max_growth_bytes=-1)")


def test_a_weight_that_is_only_passed_on_is_not_read():
    model = gr.from_proto(
        graph_def(lambda: tf.reshape(tf.stop_gradient(tf.constant(0.0, name="w")), [-1], "y"))
    )
    reads = []
    weights = random(1000, 1000)
    model.graph["w"].attrs["value"] = gr.Tensor.lazy(
        gr.DType.FLOAT32, weights.shape, lambda: reads.append(1) or weights
    )
    gr.run(model, PASS)
    assert model.graph["y"].op == "Const" and not reads
    np.testing.assert_array_equal(run_graph(model.to_proto(), "y:0"), weights.reshape(-1))


def test_a_long_chain_of_reshapes_does_not_nest():
    message = graph_def(lambda: tf.constant(random(100), name="n0"))
    for index in range(1200):
        node = message.node.add(name=f"n{index + 1}", op="StopGradient", input=[f"n{index}"])
        node.attr["T"].type = 1
    np.testing.assert_array_equal(run_graph(gr.rewrite(message, PASS), "n1200:0"), random(100))


def test_nodes_run_in_batches_of_bounded_size(monkeypatch):
    def build():
        value = tf.constant(random(200, 200))
        for _ in range(12):
            value = tf.sin(value)
        return value

    batches, compute = [], evaluator._compute
    monkeypatch.setattr(evaluator, "_compute", lambda n: batches.append(len(n)) or compute(n))
    monkeypatch.setattr(evaluator, "_BATCH_BYTES", 200 * 200 * 4 * 4)
    assert not computing_ops(rewrite(build, PASS, {})[0])
    assert batches == [4, 4, 4]


def test_functions_of_a_saved_model_fold_for_both_loaders(tmp_path):
    def function(x):
        return tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * 2]) * tf.sqrt(tf.constant(2.0))

    before = export(tmp_path / "before", function, tf.TensorSpec([None, 3, 2]))
    after, _ = rewritten(before, PASS)
    assert not nodes_of(gr.load(after), "Shape", "Sqrt", "StridedSlice")
    calls = [("serving_default", {"x": random(5, 3, 2)})]
    assert_same_results(before, after, calls, loaders=PYTHON_LOADERS)


def flattened(x):
    return tf.reduce_sum(tf.reshape(x, [tf.shape(x)[0], -1]), 1)


@pytest.mark.parametrize(
    ("declared", "build"),
    [
        ([1, None, 2], flattened),
        ([1, 1, 1], lambda x: tf.reshape(x, [1, -1, 1])),
        ([1, 1, 1], lambda x: tf.raw_ops.Size(input=tf.function(tf.negative)(x))),
    ],
)
def test_a_declared_batch_of_one_is_not_folded(declared, build):
    model, _ = rewrite(lambda: build(placeholder("x", shape=declared)), f"{PASS},simplify_ops")
    x, message = random(3, declared[1] or 4, declared[2]), model.to_proto()
    next(n for n in message.node if n.name == "x").attr["shape"].shape.dim[0].size = -1
    np.testing.assert_array_equal(run_graph(message, "y:0", {"x:0": x}), build(x), strict=True)


def test_portable_folds_a_batch_that_was_pinned():
    passes = "set_input_shapes(shapes={'x': [1, 4, 2]}),portable(target='tflite')"
    model, _ = rewrite(lambda: flattened(placeholder("x", shape=[None, None, 2])), passes)
    assert computing_ops(model) == {"Reshape": 1, "Sum": 1}


@pytest.mark.parametrize("dtype", [tf.int8, tf.uint8, tf.float16, tf.bfloat16])
@pytest.mark.parametrize("preset", ["serve", "portable"])
def test_compressed_weights_stay_compressed(dtype, preset):
    def build():
        stored = tf.constant(np.abs(random(64, 64) * 30).astype(dtype.as_numpy_dtype))
        weights = tf.cast(tf.transpose(stored), tf.float32) * 0.001
        return placeholder("x", shape=[None, 64]) @ weights * random(64) + random(64)

    model, skips = rewrite(build, preset, random(2, 64), tolerance=1e-5)
    sizes = [node.attrs["value"].nbytes for node in nodes_of(model, "Const")]
    assert max(sizes) == 64 * 64 * dtype.size and not nodes_of(model, "Transpose")
    assert "16 bits" in "".join(skips.values())


def test_packed_weights_and_palettes_stay_compressed():
    def build():
        packed = tf.constant(np.arange(256, dtype=np.uint8))
        codes = tf.stack([tf.bitwise.bitwise_and(packed, 15), tf.bitwise.right_shift(packed, 4)])
        return tf.gather(random(16), tf.cast(codes, tf.int32)) * placeholder("x")

    model, _ = rewrite(build, PASS, 2.0)
    assert sum(node.attrs["value"].nbytes for node in nodes_of(model, "Const")) < 400


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + (tf.random.uniform(tf.shape(x)) * 1.0 + 0.0))


def masked_dropout(x, keep):
    return x * (1 / keep) * tf.cast(tf.random.uniform(tf.shape(x)) >= 1 - keep, tf.float32)


@pytest.mark.parametrize(
    "dropout", [old_dropout, masked_dropout, lambda x, keep: tf.nn.dropout(x, 1 - keep)]
)
def test_dropout_goes_only_if_it_keeps_everything(dropout):
    def build(keep):
        return lambda: dropout(placeholder("x", shape=[None, 4]), tf.sqrt(keep))

    assert not computing_ops(rewrite(build(1.0), "serve", random(3, 4))[0])
    assert nodes_of(rewrite(build(0.99), "serve")[0], "RandomUniform")


def test_noise_that_something_else_reads_stays():
    def build():
        noise = tf.random.uniform([2])
        return tf.floor(1 + noise) + noise

    assert nodes_of(rewrite(build, PASS)[0], "RandomUniform")


def test_the_report_says_how_to_fold_a_training_flag():
    def build():
        x, phase = placeholder("x", shape=[2]), v1.placeholder_with_default(False, [], "phase")
        tf.identity(tf.cond(phase, lambda: tf.nn.dropout(x, 0.5), lambda: x), name="y")

    model = gr.from_proto(graph_def(build), outputs=["y:0"])
    advice = "bind_inputs(values={'phase': False})"
    assert advice in str(gr.run(model, "serve"))
    assert "bind_inputs" not in str(gr.run(model, f"{advice},serve").passes[1:])
    assert not computing_ops(model)

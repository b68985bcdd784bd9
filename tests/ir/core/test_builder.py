"""The builder, used as the author of a pass outside this package would."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_results, run_graph
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("float32")


@gr.rule("FusedBatchNormV3", guarantee="inference")
def fold_batch_norm(node, ctx):
    match node:
        case gr.Node(
            _,
            [gr.Value(gr.Node("Conv2D", [x, w]) as conv, is_exclusive=True), *stats],
            attrs={"is_training": False, "data_format": layout},
        ) if layout == conv.attrs["data_format"]:
            if not all(v.constant for v in (w, *stats)) or any(
                v.use_count for v in node.outputs[1:]
            ):
                return ctx.skip(node, "its parameters vary, or its statistics are read")
            w, gamma, beta, mean, variance = (v.constant.numpy() for v in (w, *stats))
            scale = gamma / np.sqrt(variance + node.attrs["epsilon"])
            b = gr.Builder(node)
            y = b.Conv2D(x, w * scale, **conv.attrs)
            y = b.BiasAdd(y, beta - mean * scale, data_format=layout)
            node.graph.replace(node, [y, *[None] * 5])
    return None


FOLD = [gr.Rules([fold_batch_norm])]


def block(x):
    rng = np.random.default_rng(1)
    x = tf.nn.conv2d(x, rng.normal(size=(1, 1, 3, 3)).astype("float32"), 1, "SAME")
    stats = rng.uniform(0.5, 1, size=(4, 3)).astype("float32")
    return v1.nn.fused_batch_norm(x, *stats, is_training=False)[0]


def twice(body, x):
    return v1.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, body(h)), [0, x])[1]


def in_a_tf1_loop(x):
    with switch_and_merge():
        return twice(block, x)


def in_nested_tf1_loops(x):
    with switch_and_merge():
        return twice(lambda h: twice(block, h), x)


def in_tf1_loops_with_the_weights_outside(x):
    taps = tf.constant(np.random.default_rng(1).normal(size=(1, 1, 3, 3)), tf.float32)
    stats = [tf.identity(tf.constant([0.5, 0.7, size])) for size in (0.6, 0.8, 0.9, 1.0)]

    def layer(h):
        h = tf.nn.conv2d(h, taps, 1, "SAME")
        return v1.nn.fused_batch_norm(h, *stats, is_training=False)[0]

    with switch_and_merge():
        return twice(lambda h: twice(layer, h), x)


def in_a_tf1_cond(x):
    with switch_and_merge():
        return v1.cond(tf.reduce_sum(x) > -1e6, lambda: block(x), lambda: x)


def in_an_xla_cluster(x):
    with tf.xla.experimental.jit_scope():
        return block(x)


def image_graph(place):
    return graph_def(lambda: tf.identity(place(placeholder("x", shape=X.shape)), name="y"))


@pytest.mark.parametrize(
    "place",
    [
        block,
        in_a_tf1_loop,
        in_nested_tf1_loops,
        in_tf1_loops_with_the_weights_outside,
        in_a_tf1_cond,
        in_an_xla_cluster,
    ],
)
def test_a_fusion_works_wherever_its_nodes_are(place):
    before = image_graph(place)
    model = assert_pass_contract(before, FOLD, outputs=["y"], verify=False)
    assert not nodes_of(model, "FusedBatchNormV3")
    assert len(nodes_of(model, "Conv2D")) == 1
    assert [len(n.attrs["value"].shape) for n in nodes_of(model, "Const")].count(4) == 1
    expected, actual = (run_graph(g, "y:0", {"x:0": X}) for g in (before, model.to_proto()))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_fusion_works_in_a_function(tmp_path, jit_compile):
    inner = tf.function(block, jit_compile=jit_compile, autograph=False)
    source = export(tmp_path / "m", lambda x: inner(x), tf.TensorSpec(X.shape, name="x"))
    result, _ = rewritten(source, FOLD)
    assert not nodes_of(gr.load(result), "FusedBatchNormV3")
    assert_same_results(source, result, [("serving_default", {"x": X})], rtol=1e-4, atol=1e-4)


def test_new_nodes_get_the_scope_device_and_cluster_of_the_anchor():
    def placed(x):
        with tf.name_scope("layer"), tf.device("/device:CPU:1"):
            return in_an_xla_cluster(x)

    model = gr.from_proto(image_graph(placed), outputs=["y"])
    scope = model.graph["layer/Conv2D"].attrs["_XlaScope"]
    gr.run(model, FOLD)
    inner = [node for node in model.graph if node.name not in ("x", "y")]
    assert sorted(node.op for node in inner) == ["BiasAdd", "Const", "Const", "Conv2D"]
    found = {(n.name.split("/")[0], n.device, n.attrs["_XlaScope"]) for n in inner}
    assert found == {("layer", "/device:CPU:1", scope)}


def start(dtype=tf.float32, shape=(None,)):
    """A builder beside `y = Identity(x)`, and x."""
    model = model_of(lambda: tf.identity(placeholder("x", dtype, shape), name="y"), outputs=["y"])
    return gr.Builder(model.graph["y"]), model.graph.value("x")


def evaluate(values, x):
    message = values[0].node.graph.model.to_proto()
    return [result.tolist() for result in run_graph(message, [v.name for v in values], {"x:0": x})]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex128"])
def test_a_number_takes_the_dtype_of_the_other_operand(name):
    b, x = start(tf.as_dtype(name))
    for product in (b.Mul(x, 0.1), b.Mul(0.1, x), b.Mul(x, np.array([0.1]))):
        [factor] = [value.constant for value in product.node.inputs if value.constant]
        assert factor.dtype is product.dtype is x.dtype
        assert factor.numpy() == np.array(0.1, x.dtype.numpy)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda b, x: b.Sum(x, 0).node.inputs[1], "int32"),
        (lambda b, x: b.Reshape(x, []).node.inputs[1], "int32"),
        (lambda b, x: b.Reshape(x, [2**40]).node.inputs[1], "int64"),
        (lambda b, x: b.Sum(x, 0, Tidx=np.int64).node.inputs[1], "int64"),
        (lambda b, x: b.SelectV2(True, x, 0).node.inputs[2], "float64"),
        (lambda b, x: b.ConcatV2([[1], x], 0).node.inputs[0], "float64"),
        (lambda b, x: b.Mul(2, 0.5), "float32"),
        (lambda b, x: b.Sqrt(2), "float32"),
        (lambda b, x: b.Fill([2], np.float64(1)), "float64"),
        (lambda b, x: b.StringJoin(["a", b"b"]), "string"),
        (lambda b, x: b.Cast(x, DstT=tf.float16), "float16"),
        (lambda b, x: b.constant(1, np.float64), "float64"),
        (lambda b, x: b.constant(np.array([1.0, -2.0]), "int8"), "int8"),
    ],
)
def test_a_literal_takes_the_dtype_that_the_op_asks_for(build, dtype):
    assert str(build(*start(tf.float64)).dtype) == dtype


def test_a_list_may_mix_values_and_numbers():
    b, x = start()
    padded = b.Pad(x, [[0, b.Size(x)]])
    assert evaluate([b.Reshape(padded, [b.Size(x), -1])], [1, 2]) == [[[1, 2], [0, 0]]]


def test_the_result_is_a_value_a_tuple_or_a_node():
    b, x = start()
    assert isinstance(b.Neg(x), gr.Value)
    assert [len(b.TopKV2(x, 1)), len(b.Split(0, x, num_split=1))] == [2, 1]
    assert isinstance(b.NoOp(), gr.Node)


def test_a_large_array_reaches_the_output():
    b, x = start()
    weights = np.arange(50_000, dtype="float32")
    assert evaluate([b.Mul(x, weights)], [2]) == [(2 * weights).tolist()]


def test_a_body_captures_values_at_any_depth():
    b, x = start()
    double = b.Mul(x, 2)
    results = b.call(lambda b, a: b.call(lambda b: [b.Add(a, double), x]), b.Neg(x))
    assert evaluate(results, [3]) == [[3], [3]]


def test_an_existing_function_is_called_again():
    b, x = start()
    [once] = b.call(lambda b, a: b.Square(a), x, name="square")
    [function] = gr.Call.of(once.node).functions
    assert evaluate(b.call(function, once), [2]) == [[16]]
    assert len(function.callers) == 2


@pytest.mark.parametrize(("x", "expected"), [([2], [-2]), ([-3], [9])])
def test_branches_may_capture_different_values(x, expected):
    b, value = start()
    negated, squared = b.Neg(value), b.Square(value)
    results = b.cond(b.Greater(b.Sum(value, 0), 0), lambda b: negated, lambda b: squared)
    assert evaluate(results, x) == [expected]


def test_a_loop_variable_may_grow():
    b, x = start(shape=[1])
    limit = b.constant(3)
    results = b.while_loop(
        lambda b, i, h: b.Less(i, limit),
        lambda b, i, h: [b.AddV2(i, 1), b.ConcatV2([h, x], 0)],
        [0, x],
    )
    assert evaluate(results, [7]) == [3, [7, 7, 7, 7]]


@gr.rule("Square")
def square_the_long_way(node, ctx):
    def power(b, x):
        _, y = b.while_loop(
            lambda b, i, y: b.Less(i, 2),
            lambda b, i, y: [b.AddV2(i, 1), b.Mul(y, x)],
            [0, b.OnesLike(x)],
        )
        return y

    b, [x] = gr.Builder(node), node.inputs
    is_empty = b.Equal(b.Size(x), 0)
    node.graph.replace(node, b.cond(is_empty, lambda b: x, lambda b: b.call(power, x)))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_new_calls_branches_and_loops_run_in_every_loader(tmp_path, jit_compile):
    inner = tf.function(lambda x: tf.square(x), jit_compile=jit_compile, autograph=False)
    source = export(tmp_path / "m", lambda x: inner(x), tf.TensorSpec([None], name="x"))
    result, _ = rewritten(source, [gr.Rules([square_the_long_way])])
    assert not nodes_of(gr.load(result), "Square")
    assert_same_results(source, result, [("serving_default", {"x": [2.0, -3.0]})])


def test_new_calls_branches_and_loops_run_inside_a_tf1_loop():
    with switch_and_merge():
        model = model_of(lambda: tf.identity(twice(tf.square, placeholder("x")), name="y"))
    gr.run(model, [gr.Rules([square_the_long_way])])
    assert not nodes_of(model, "Square")
    assert evaluate([model.graph.value("y")], 3) == [81]


def test_the_effects_of_a_body_run_in_order():
    def body(b, handle, x):
        b.AssignVariableOp(handle, x)
        b.AssignAddVariableOp(handle, x)
        return b.ReadVariableOp(handle, dtype=x.dtype)

    b, x = start()
    [result] = b.call(body, b.VarHandleOp(dtype=x.dtype, shape=[None], shared_name="v"), x)
    assert result.node.op == "StatefulPartitionedCall"
    assert evaluate([result], [4]) == [[8]]


def test_copy_moves_a_computation_into_a_loop():
    b, x = start()
    step = b.AddV2(b.Mul(x, 2), 1)
    _, result = b.while_loop(
        lambda b, i, h: b.Less(i, 3),
        lambda b, i, h: [b.AddV2(i, 1), *b.copy([step], inputs={x: h})],
        [0, x],
    )
    assert evaluate([result], [0]) == [[7]]


def test_copy_in_a_tf1_loop_leaves_the_loop_itself_alone():
    with switch_and_merge():
        model = model_of(lambda: tf.identity(twice(lambda h: h * 3, placeholder("x")), name="y"))
    [product] = model.graph.find("Mul")
    [again] = gr.Builder(product).copy(
        product.outputs, inputs={product.inputs[0]: product.outputs[0]}
    )
    product.outputs[0].redirect(again)
    assert len(nodes_of(model, "LoopCond")) == 1
    assert evaluate([model.graph.value("y")], 1) == [81]


SLIPS = {
    "Did you mean.*Relu": lambda b, x: b.relu(x),
    r"write `node.outputs\[0\]`": lambda b, x: b.Neg(x.node),
    "write `value.node`": lambda b, x: gr.Builder(x),
    r"written Mul\(x, y\)": lambda b, x: b.Mul(x),
    r"written ConcatV2\(\[values...\], axis\)": lambda b, x: b.ConcatV2(x, x, 0),
    "is a list; write it in brackets": lambda b, x: b.AddN(x),
    "no attribute 'keepdims'.*keep_dims": lambda b, x: b.Sum(x, 0, keepdims=True),
    "needs the attribute 'DstT'": lambda b, x: b.Cast(x),
    "int32 cannot hold 0.5": lambda b, x: b.Sum(x, 0.5),
    "int8 cannot hold": lambda b, x: b.constant(np.array([200]), gr.DType.INT8),
    r"float32 cannot hold 1e\+60": lambda b, x: b.Mul(x, 1e60),
    "float32 cannot hold '2'": lambda b, x: b.Mul(x, "2"),
    "is not a number": lambda b, x: b.Mul(x, [None]),
    "map it in `inputs`": lambda b, x: b.copy(b.graph["y"].outputs, inputs={}),
    "write them in brackets": lambda b, x: b.while_loop(None, None, x),
    "returns None": lambda b, x: b.call(lambda b: None),
    "the body's own builder": lambda b, x: b.call(lambda _, a: b.Neg(a), x),
    r"return \(float32\) and \(int32\)": lambda b, x: b.cond(True, lambda b: x, lambda b: 1),
    r"but returns \(int32\)": lambda b, x: b.while_loop(lambda b, h: True, lambda b, h: 1, [x]),
    "gr.Builder": lambda b, x: b.graph.add("Mul", [x, 0.5]),
    "not a list of inputs": lambda b, x: b.graph.add("Neg", x),
    "not a list of nodes": lambda b, x: gr.ancestors(x.node),
    r"write `graph\[name\]`": lambda b, x: b.graph.remove("y"),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_says_what_to_write_and_leaves_no_node(message):
    b, x = start()
    with pytest.raises(gr.EditError, match=message):
        SLIPS[message](b, x)
    assert b.graph.node_count == 2


def test_lists_of_different_lengths_keep_their_operands():
    model = model_of(lambda: tf.identity(placeholder("x"), "y"))
    b, x = gr.Builder(model.graph), model.graph.value("x")
    function = gr.Call.of(b.call(lambda b, *terms: b.AddN(terms), x, x, x, x)[0].node).functions[0]
    options = {"num_batch_threads": 1, "max_batch_size": 2, "batch_timeout_micros": 1}

    (y,) = b.BatchFunction([x], [x, x, x], f=function.name, Tout=[x.dtype], **options)

    assert [len(y.node.attrs[name]) for name in ("Tin", "Tcaptured")] == [1, 3]

import subprocess
import sys

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.ir.types.shapes import Shape
from tests.support.graphs import export, graph_def, model_of, nodes_of, placeholder
from tests.support.verifying import graph

v1 = tf.compat.v1


def shape_of(model, name="y", **options):
    return str(Shapes(model, **options).of(model.graph.value(name)))


def test_shapes_flow_through_arithmetic_on_partly_known_shapes():
    def build():
        x = placeholder("x", shape=[None, 4, 6])
        batch, rows, columns = tf.unstack(tf.shape(x))
        return tf.reshape(x, tf.stack([batch, rows * columns // 2, 2], name="target"))

    model = graph(build)
    assert shape_of(model) == "[?,12,2]"
    assert Shapes(model).elements(model.graph.value("target")) == (None, 12, 2)


def test_recorded_shapes_are_not_believed():
    with tf.Graph().as_default() as built:
        tf.nn.relu(placeholder("x", shape=[128, 2]), name="y")
    message = built.as_graph_def(add_shapes=True)
    message.node[0].attr["shape"].shape.dim[0].size = -1
    assert shape_of(gr.from_proto(message)) == "[?,2]"
    del message.node[0].attr["shape"]
    assert shape_of(gr.from_proto(message)) == "[...]"


def test_a_tensor_that_can_be_fed_has_only_the_shape_of_its_feed():
    def build():
        tf.negative(tf.constant([1.0, 2.0], name="c"), name="y")
        v1.placeholder_with_default([[1, 2]], [None, 2], name="default")

    assert shape_of(model_of(build)) == "[2]"
    assert shape_of(model_of(build, inputs=["c"])) == "[...]"
    assert shape_of(model_of(build), "default") == "[?,2]"


@pytest.mark.parametrize("tf1", [False, True])
def test_a_loop_keeps_only_the_dimensions_that_no_round_changes(tf1):
    def build():
        start = [0, placeholder("x", shape=[1, 3]), tf.zeros([1, 3]), tf.zeros([5])]
        free = tf.TensorShape([None, 3])
        # The third grows a round after the second does.
        _, _, late, same = tf.while_loop(
            lambda i, *_: i < 3,
            lambda i, a, b, c: (i + 1, tf.concat([a, a], 0), tf.negative(a), c + 1),
            start,
            shape_invariants=[tf.TensorShape([]), free, free, tf.TensorShape(None)],
        )
        tf.identity(same, name="same")
        return late

    model = graph(build, tf1_control_flow=tf1)
    assert (shape_of(model), shape_of(model, "same")) == ("[?,3]", "[5]")
    (inner,) = nodes_of(model, "Neg")
    assert str(Shapes(model).of(inner.outputs[0])) == "[?,3]"


@pytest.mark.parametrize("tf1", [False, True])
def test_a_conditional_has_what_its_branches_agree_on(tf1):
    def build():
        return tf.cond(placeholder("p", tf.bool), lambda: tf.ones([2, 3]), lambda: tf.ones([4, 3]))

    assert shape_of(graph(build, tf1_control_flow=tf1)) == "[?,3]"


def test_each_call_has_its_own_shapes_and_the_function_has_what_they_share():
    negate = tf.function(lambda x: -x, autograph=False).get_concrete_function(x=tf.TensorSpec(None))

    def build():
        tf.identity(negate(x=placeholder("a", shape=[2, 3])), name="small")
        tf.identity(negate(x=placeholder("b", shape=[7, 3])), name="large")

    model = model_of(build)
    assert (shape_of(model, "small"), shape_of(model, "large")) == ("[2,3]", "[7,3]")
    assert str(Shapes(model).of(nodes_of(model, "Neg")[0].outputs[0])) == "[?,3]"


def test_variables_have_their_declared_shapes_inside_functions(tmp_path):
    w = tf.Variable(tf.ones([3, 5]))
    model = gr.load(export(tmp_path, lambda x: x @ w, tf.TensorSpec([None, 3]), w=w))
    product = nodes_of(model, "MatMul")[0].outputs[0]
    assert str(Shapes(model).of(product)) == "[?,5]"


@pytest.mark.parametrize(("size", "expected"), [(2, "[2]"), (None, "[...]")])
def test_a_resource_variable_keeps_its_shape_if_all_that_is_assigned_has_it(size, expected):
    def build():
        first, second = (
            tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=name) for name in "ab"
        )
        tf.raw_ops.AssignVariableOp(resource=first, value=placeholder("x", shape=[size]))
        read = tf.raw_ops.ReadVariableOp(resource=first, dtype=tf.float32)
        tf.raw_ops.AssignVariableOp(resource=second, value=read)
        return tf.raw_ops.ReadVariableOp(resource=second, dtype=tf.float32)

    assert shape_of(graph(build)) == expected


def test_a_declared_batch_of_one_is_trusted_only_on_request():
    model = graph(lambda: -placeholder("x", shape=[1, 1, 3]))
    assert shape_of(model) == "[?,1,3]"
    assert shape_of(model, trust_batch_size=True) == "[1,1,3]"


def test_a_variable_that_is_assigned_any_shape_has_none():
    def build(validate):
        variable = tf.raw_ops.VariableV2(shape=[2], dtype=tf.float32)
        tf.raw_ops.Assign(ref=variable, value=placeholder("x", shape=None), validate_shape=validate)
        return variable

    assert (shape_of(graph(build, True)), shape_of(graph(build, False))) == ("[2]", "[...]")


def test_an_op_that_takes_a_reference_is_not_rejected():
    def build():
        variable = tf.raw_ops.VariableV2(shape=[2], dtype=tf.float32)
        return tf.raw_ops.AssignAdd(ref=variable, value=placeholder("x", shape=None), name="add")

    model = graph(build)
    assert shape_of(model) == "[2]" and Shapes(model).rejection(model.graph["add"]) is None


def test_unknown_ops_and_rejected_nodes_lose_only_their_own_shapes():
    def build():
        x = placeholder("x", shape=[2, 3])
        tf.reshape(tf.abs(x, name="custom"), [6], name="after")
        tf.reshape(x, [3, 2], name="y")

    message = graph_def(build)
    message.node[1].op = "SomebodysOp"
    model = gr.from_proto(message)
    assert (shape_of(model, "custom"), shape_of(model, "after")) == ("[...]", "[6]")
    shapes = Shapes(model, given={model.graph.value("x"): Shape([5, 3])})
    assert shapes.of(model.graph.value("y")) == Shape()
    assert "15 elements" in shapes.rejection(model.graph["y"])
    assert shapes.rejection(model.graph["after"]) is None


def chain_of_calls(depth, last_calls):
    message = graph_def(lambda: placeholder("x", shape=[2]))
    message.node.add(name="y", op="f0", input=["x"])
    for level in range(depth):
        function = message.library.function.add(ret={"out": "inner:out:0"})
        function.signature.name = f"f{level}"
        function.signature.input_arg.add(name="x", type=1)
        function.signature.output_arg.add(name="out", type=1)
        if callee := f"f{level + 1}" if level + 1 < depth else last_calls:
            function.node_def.add(name="inner", op=callee, input=["x"])
        else:
            function.ret["out"] = "x"
    return gr.from_proto(message)


def test_calls_may_nest_deeply_or_without_end():
    model = chain_of_calls(1500, None)
    assert shape_of(model) == "[2]"
    assert Shapes(model).of(model.functions["f1499"].arguments[0]) == Shape([2])
    model = chain_of_calls(3, "f0")
    assert shape_of(model) == "[...]"
    assert Shapes(model).of(model.functions["f1"].arguments[0]) == Shape()


def test_tensorflow_is_not_imported_before_a_question():
    code = (
        "import sys, graphrewrite.analysis.shapes.inference; sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

import numpy as np
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results, run_graph


def merged(build, outputs="y"):
    model = model_of(build, outputs=outputs)
    report = gr.run(model, "merge_duplicates")
    assert not gr.run(model, "merge_duplicates").passes[0].changed
    return model, report.passes[0]


def test_whole_chains_merge_and_outputs_keep_their_names():
    def build():
        x = placeholder("x")
        for name in ("y", "z"):
            tf.exp(x * 2 + 1, name=name)

    model, _ = merged(build, "y,z")
    assert sorted(node.op for node in model.graph if node.op != "Const") == [
        *("AddV2", "Exp", "Identity", "Mul", "Placeholder")
    ]
    assert run_graph(model.to_proto(), ["y:0", "z:0"], {"x:0": -0.5}) == [1, 1]


def test_what_only_looks_alike_stays_apart():
    def build():
        a, b = placeholder("a"), placeholder("b")
        shape = tf.constant([], tf.int32)
        noise = [tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32) for _ in range(2)]
        almost = np.ones(5000, np.float32)
        other = almost.copy()
        other[2500] = 2
        with tf.device("/cpu:1"):
            elsewhere = tf.exp(a)
        slopes = [tf.nn.leaky_relu(a, alpha) for alpha in (0.0, -0.0)]
        values = [a - b, b - a, tf.exp(a), elsewhere, *noise, *slopes, almost, other, 0.0, -0.0]
        values += [tf.constant(text) for text in (["a", "bc"], ["ab", "c"])]
        tf.identity_n([tf.convert_to_tensor(value) for value in values], name="y")

    assert not merged(build)[1].changed


def test_a_buffer_that_is_overwritten_is_not_shared():
    def build():
        x = placeholder("x", shape=[1, 1])
        scratch = tf.identity(tf.negative(x))
        updated = tf.raw_ops.InplaceAdd(x=scratch, i=[0], v=[[10.0]])
        tf.add(updated, tf.negative(x), name="y")

    model, _ = merged(build)
    assert len(nodes_of(model, "Neg")) == 2
    assert run_graph(model.to_proto(), "y:0", {"x:0": [[1]]}, grappler=False) == 8


def test_weights_are_read_only_when_type_and_shape_collide():
    model = model_of(lambda: placeholder("x"))
    loads = []

    def weight(name, shape, fill):
        def load():
            loads.append(name)
            return np.full(shape, fill, np.float32)

        tensor = gr.Tensor.lazy(gr.DType.FLOAT32, shape, load)
        return model.graph.add_constant(tensor, name=name).outputs[0]

    weights = [weight("a", [3], 1), weight("b", [3], 1), weight("c", [3], 2), weight("d", [4], 1)]
    reader = model.graph.add("IdentityN", weights)
    gr.run(model, "merge_duplicates")
    assert loads == ["a", "b", "c"]
    assert [value.node.name for value in reader.inputs] == ["a", "a", "c", "d"]


def test_calls_merge_only_if_their_bodies_have_no_effect(tmp_path):
    counter = tf.Variable(0.0)
    square = tf.function(lambda x: x * x, autograph=False)
    count = tf.function(lambda x: counter.assign_add(x), autograph=False)

    def function(x):
        return square(x) + square(x) + count(x) * count(x)

    source = export(tmp_path / "in", function, tf.TensorSpec([]), counter=counter)
    result, _ = rewritten(source, "merge_duplicates")
    assert len(nodes_of(gr.load(result), "PartitionedCall")) == 1
    assert_same_results(
        source, result, [("serving_default", {"x": 3.0})] * 2, loaders=PYTHON_LOADERS
    )

import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder, v1

KERNELS = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)


def network(path, *, shift=0.0):
    """Three layers in a function. `serve` folds each scale into its kernel."""
    kernels = [tf.Variable(kernel) for kernel in KERNELS]
    kernels[1][0, 0].assign(KERNELS[1, 0, 0] + shift)

    def layers(x):
        for number, kernel in enumerate(kernels):
            with tf.name_scope(f"layer{number}"):
                x = tf.tanh(tf.matmul(x, kernel) * np.float32([0.5, 0.6, 0.7, 0.8]))
        return {"y": x}

    signature = (layers, tf.TensorSpec([None, 4], name="x"))
    return export(path, {"serving_default": signature}, kernels=kernels)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return network(folder / "a"), network(folder / "b", shift=0.1)


def test_a_changed_weight_is_found_inside_functions(exports, cli):
    status, out, _ = cli("verify", *exports, "--locate", "--json")
    found = json.loads(out)["first_difference"]
    assert status == 1
    assert found["tensor"].endswith("Call/layer1/MatMul:0")
    assert (found["op"], found["step"], found["tensor_in_b"]) == ("MatMul", None, found["tensor"])
    assert found["function"].startswith("__inference_layers")
    assert 0.001 < found["max_absolute_error"] <= 0.1
    assert [name.split("Call/")[-1] for name in found["last_equal"]] == ["layer0/Tanh:0"]
    [weights] = found["different_weights"]
    assert weights.endswith("layer1/MatMul/ReadVariableOp:0")


def test_layers_that_were_folded_rightly_are_passed_over(exports):
    served = gr.load(exports[0])
    gr.run(served, "serve")
    assert not list(served.graph.find("Mul"))
    next(n for n in served.graph.find("Tanh") if "layer2" in n.name).op = "Softsign"
    result = gr.verify(exports[0], served, locate=True)
    assert result.first_difference.tensor.endswith("layer2/Tanh:0")
    assert result.first_difference.op_in_b == "Softsign"
    assert "First difference:" in str(result)


def test_a_changed_weight_is_found_in_the_served_form(exports, tmp_path):
    served = gr.load(exports[1])
    gr.run(served, "serve")
    gr.save(served, path := tmp_path / "served")
    assert "/layer1/" in gr.verify(exports[0], path, locate=True).first_difference.tensor


def located(build, first, second, **options):
    a, b = (graph(build, each, **options) for each in (first, second))
    return gr.verify(a, b, locate=True).first_difference


def test_tensors_are_paired_without_their_names():
    def build(scale):
        x = placeholder()
        with tf.name_scope(f"scaled_by_{scale}"):
            return tf.sin(tf.tanh(x) * scale)

    found = located(build, 2, 3)
    assert (found.tensor, found.tensor_in_b) == ("scaled_by_2/mul:0", "scaled_by_3/mul:0")


def test_a_bias_that_is_no_longer_zero():
    def build(bias):
        return tf.tanh(tf.nn.bias_add(tf.sin(placeholder()), [0.0, bias, 0.0], name="biased"))

    found = located(build, 0.0, 0.5)
    assert (found.tensor, found.different_weights) == ("biased:0", ("biased/bias:0",))


def test_another_spelling_is_paired_by_its_values():
    def build(layer):
        return tf.sin(10 * layer(placeholder()))

    found = located(build, lambda x: x * tf.sigmoid(x), lambda x: x / (1.01 + tf.exp(-x)))
    assert (found.op, found.op_in_b) == ("Mul", "RealDiv")


@pytest.mark.parametrize("is_tf1", [False, True])
def test_in_a_loop_the_earliest_step_counts(is_tf1):
    def build(late):
        def body(i, y):
            return i + 1, tf.add(tf.sin(y), tf.gather([1.0, 1.0, late, 1.0], i), name="shifted")

        return v1.while_loop(lambda i, y: i < 4, body, (0, placeholder()))[1]

    found = located(build, 1.0, 1.5, tf1_control_flow=is_tf1)
    assert "/shifted" in found.tensor and found.step == 2
    assert found.max_absolute_error == pytest.approx(0.5)


@pytest.mark.parametrize("is_tf1", [False, True])
def test_the_steps_of_a_loop_are_collected_in_a_list(is_tf1):
    def build(op):
        return v1.map_fn(lambda row: op(row) + 1, placeholder())

    found = located(build, tf.sin, tf.cos, tf1_control_flow=is_tf1)
    assert (found.op, found.op_in_b) == ("Sin", "Cos")


def test_a_branch_that_only_some_inputs_take():
    def build(op):
        x = placeholder()
        return v1.cond(placeholder(tf.bool, [], "p"), lambda: x, lambda: op(x, name="f") + 1)

    found = located(build, tf.sin, tf.cos)
    assert (found.tensor, found.op, found.op_in_b) == ("cond/else/f:0", "Sin", "Cos")


def test_another_shape_is_a_difference():
    def build(shape):
        return tf.reduce_sum(tf.reshape(placeholder(shape=[4]), shape), 1)

    found = located(build, [2, 2], [1, 4])
    assert (found.op, found.max_absolute_error) == ("Reshape", None)
    assert found.reason == "A gives float32[2, 2], B gives float32[1, 4]"


def test_requests_that_are_mixed_in_a_declared_batch_of_one(tmp_path):
    def mixing(name, rows):
        def f(x):
            return tf.math.cumsum(tf.reshape(tf.tanh(x), [rows(x), -1]), 1)

        return export(tmp_path / name, {"f": (f, tf.TensorSpec([1, None, 2], name="x"))})

    a, b = mixing("a", lambda x: tf.raw_ops.Shape(input=x)[0]), mixing("b", lambda x: 1)
    assert gr.verify(a, b, shared=True, locate=True).first_difference.op == "Reshape"


def test_a_small_error_behind_a_large_offset():
    found = located(lambda scale: tf.sin(placeholder()) * scale + 1000, 1.0, 1.05)
    assert found.op == "Mul"


def test_an_op_that_only_b_has_at_its_end():
    found = located(lambda op: op(tf.tanh(placeholder())), tf.identity, tf.negative)
    assert (found.op, found.op_in_b) == ("Tanh", "Neg")


def test_without_differing_answers_nothing_is_located():
    assert located(lambda _: tf.tanh(placeholder()), 1, 2) is None
    a, b = (graph(lambda i=i: tf.gather(placeholder(shape=[3]), [i])) for i in (0, 7))
    result = gr.verify(a, b, locate=True)
    assert result.differences and result.first_difference is None
    assert any("could not be located" in note for note in result.notes)
    with pytest.raises(gr.UsageError, match="needs a second model"):
        gr.verify(a, feeds={}, expected={}, locate=True)

import contextlib

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, nodes_of, placeholder, rewritten
from tests.support.loaders import assert_same_results


def implementation(body, device):
    marks = {"api_implements": "double", "api_preferred_device": device}
    return tf.function(body, autograph=False, experimental_attributes=marks)


def model_with_alternatives(tmp_path):
    """The signature calls the GPU's implementation; the CPU's is only in the library."""
    x = tf.TensorSpec([2], name="x")
    on_cpu = implementation(lambda x: x + x, "CPU").get_concrete_function(x)
    on_gpu = implementation(lambda x: x * 2, "GPU")

    def f(x):
        on_cpu.add_to_graph()
        return on_gpu(x)

    return export(tmp_path / "m", f, x)


@pytest.mark.parametrize(("device", "op"), [("CPU", "AddV2"), ("GPU", "Mul"), ("TPU", "Mul")])
def test_the_implementation_for_the_device_is_all_that_stays(tmp_path, device, op):
    source = model_with_alternatives(tmp_path)

    target, _ = rewritten(source, f"select_implementations(device='{device}'),inline_functions")

    model = gr.load(target)
    assert {node.op for node in nodes_of(model, "AddV2", "Mul")} == {op}
    assert not any("api_implements" in function.attrs for function in model.functions.values())
    assert_same_results(source, target, [("serving_default", {"x": [1.0, 2.0]})])


def test_serve_keeps_the_alternatives_unless_it_is_given_a_device(tmp_path):
    model = gr.load(model_with_alternatives(tmp_path))

    gr.run(model, "serve")
    assert sum("api_implements" in function.attrs for function in model.functions.values()) == 2

    gr.run(model, "serve(device='CPU')")
    assert not model.functions


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_gradient_functions_of_an_alternative_stay_only_for_training(is_trained):
    def build():
        x = placeholder("x")
        with tf.GradientTape() if is_trained else contextlib.nullcontext() as tape:
            if is_trained:
                tape.watch(x)
            y = tf.identity(implementation(tf.tanh, "CPU")(x), name="y")
        tf.identity(tape.gradient(y, x) if is_trained else y, name="z")
        on_gpu = implementation(lambda x: 2 * tf.sigmoid(2 * x) - 1, "GPU").get_concrete_function(x)
        on_gpu.add_to_graph()
        on_gpu.add_gradient_functions_to_graph()

    model = assert_pass_contract(graph_def(build), "prune", outputs=["y", "z"])

    assert nodes_of(model, "Sigmoid")
    assert bool(nodes_of(model, "SigmoidGrad")) is is_trained

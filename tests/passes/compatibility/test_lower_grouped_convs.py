import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.runtime import shape_functions
from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import export, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results, run_graph

PASS = "lower_grouped_convs"
PADS = [0, 0, 1, 2, 0, 1, 0, 0]


def conv(x, weights, strides=(1, 1, 1, 1), padding="SAME", **attrs):
    return tf.raw_ops.Conv2D(input=x, filter=weights, strides=strides, padding=padding, **attrs)


@pytest.mark.parametrize(
    ("image", "weights", "attrs", "convolutions"),
    [
        ((2, 6, 5, 4), (3, 3, 1, 4), {}, 0),
        ((2, 6, 5, 4), (3, 2, 1, 8), {"strides": [1, 2, 2, 1]}, 0),
        ((2, 6, 5, 4), (3, 3, 1, 4), {"padding": "EXPLICIT", "explicit_paddings": PADS}, 0),
        ((2, 1, 9, 4), (1, 3, 1, 4), {"strides": [1, 1, 2, 1]}, 0),
        ((2, 6, 5, 4), (3, 3, 1, 4), {"strides": [1, 1, 2, 1]}, 4),
        ((2, 6, 5, 4), (3, 3, 1, 4), {"dilations": [1, 2, 2, 1]}, 4),
        ((2, 6, 5, 6), (3, 3, 2, 9), {}, 3),
        ((2, 6, 5, 1), (3, 3, 1, 4), {}, 1),
    ],
)
def test_each_form_runs_with_a_bias_that_tensorflow_fuses(image, weights, attrs, convolutions):
    def build():
        y = conv(placeholder("x", shape=[None, *image[1:]]), random(*weights), **attrs)
        return tf.nn.bias_add(y, random(weights[-1]))

    ops = computing_ops(rewrite(build, PASS, random(*image), tolerance=1e-5, grappler=True)[0])
    assert ops.get("Conv2D", 0) == convolutions
    assert ("DepthwiseConv2dNative" in ops) == (not convolutions)


@pytest.mark.parametrize("per_group", [1, 2])
def test_channels_first_comes_to_run_on_cpu(per_group):
    x, weights = random(2, 4, 6, 5), random(3, 3, per_group, 4)
    attrs = {"data_format": "NCHW", "explicit_paddings": [0, 0, 0, 0, 1, 2, 0, 1]}
    model, _ = rewrite(
        lambda: conv(placeholder("x", shape=x.shape), weights, [1, 1, 2, 2], "EXPLICIT", **attrs),
        PASS,
    )
    expected = conv(
        x.transpose(0, 2, 3, 1), weights, [1, 2, 2, 1], "EXPLICIT", explicit_paddings=PADS
    )
    actual = run_graph(model.to_proto(), "y:0", {"x:0": x})
    np.testing.assert_allclose(actual.transpose(0, 2, 3, 1), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("per_group", [1, 2])
def test_a_convolution_stays_in_its_tf1_loop(per_group):
    def build():
        def body(i, x):
            return i + 1, conv(x, random(1, 1, per_group, 4))

        return tf.while_loop(lambda i, _: i < 2, body, [0, placeholder("x", shape=[1, 2, 2, 4])])[1]

    model, _ = rewrite(build, PASS, random(1, 2, 2, 4), tf1=True, tolerance=1e-5)
    assert nodes_of(model, "DepthwiseConv2dNative", "ConcatV2")


def compiled_model(folder, weights, channels=4, after=tf.identity):
    w = tf.Variable(random(*weights))
    inner = tf.function(lambda x: after(tf.nn.convolution(x, w, padding="SAME")), jit_compile=True)
    spec = tf.TensorSpec([None] + [3] * (len(weights) - 2) + [channels])
    return export(folder, lambda x: tf.nn.bias_add(inner(x), random(4)), spec, w=w)


def is_compiled(model):
    calls = nodes_of(model, "PartitionedCall", "StatefulPartitionedCall")
    marked = (*calls, *model.functions.values())
    return any(item.attrs.get("_XlaMustCompile") or item.attrs.get("_noinline") for item in marked)


@pytest.mark.parametrize(
    ("weights", "passes"),
    [((3, 1, 4), PASS), ((3, 3, 2, 4), f"form_xla_clusters,{PASS}"), ((2, 2, 2, 2, 4), PASS)],
)
def test_the_xla_wrapper_goes(tmp_path, weights, passes):
    before = compiled_model(tmp_path / "before", weights)
    after, _ = rewritten(before, passes)
    assert not is_compiled(gr.load(after))
    calls = [("serving_default", {"x": random(2, *[3] * (len(weights) - 2), 4)})]
    assert_same_results(before, after, calls, loaders=PYTHON_LOADERS, rtol=1e-4, atol=1e-4)


def test_recorded_shapes_spare_a_model_without_groups_the_inference(tmp_path, monkeypatch):
    model = gr.load(compiled_model(tmp_path, (3, 3, 4, 4)))
    monkeypatch.setattr(shape_functions.ShapeFunctions, "infer", None)
    assert not gr.run(model, PASS).changed


def test_a_function_that_does_more_stays_compiled(tmp_path):
    model = gr.load(compiled_model(tmp_path, (3, 3, 1, 4), after=tf.tanh))
    gr.run(model, PASS)
    assert is_compiled(model) and not nodes_of(model, "Conv2D")


def test_the_wrapper_stays_if_the_channels_are_not_known(tmp_path):
    model = gr.load(compiled_model(tmp_path, (3, 3, 1, 4), channels=None))
    assert "not known" in "".join(reasons(gr.run(model, PASS)).values())
    assert is_compiled(model)

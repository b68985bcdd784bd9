"""A CPU cannot run the original, so the same network with its channels last gives the answers."""

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.folding import computing_ops, random
from tests.support.graphs import placeholder
from tests.support.loaders import assert_same_values, run_graph
from tests.support.verifying import graph_def

nn, raw = tf.nn, tf.raw_ops


class Layout:
    def __init__(self, name):
        self.name = name
        self.channels, self.height, self.width = map(name.index, "CHW")

    def by_axis(self, **entries):
        return [entries.get(axis, entries["N"]) for axis in self.name]

    def convolve(self, x, padding="SAME"):
        strides = self.by_axis(N=1, W=2)
        return nn.conv2d(x, random(3, 2, 4, 4), strides, padding, self.name)


def residual(x, at):
    x = nn.relu(nn.bias_add(at.convolve(x), random(4), at.name))
    y = nn.depthwise_conv2d(x, random(3, 3, 4, 1), [1] * 4, "SAME", at.name)
    statistics = (random(4), random(4, seed=1), random(4, seed=2), abs(random(4)))
    y = tf.compat.v1.nn.fused_batch_norm(y, *statistics, data_format=at.name, is_training=False)[0]
    gate = tf.sigmoid(tf.reduce_mean(y, [at.height, at.width - 4], keepdims=True))
    return nn.max_pool2d(tf.add_n([x, y * gate]), [2, 3], [1, 2], "SAME", at.name)


def rearranged(x, at):
    x = at.convolve(x, at.by_axis(N=[0, 0], H=[2, 0], W=[0, 1]))
    x = tf.pad(x * random(4).reshape(at.by_axis(N=1, C=4)), at.by_axis(N=[0, 0], W=[1, 2]))
    x = tf.concat(tf.split(x, [1, 3], at.channels)[::-1], at.channels - 4)
    x = tf.concat(tf.split(x, 2, at.height)[::-1], at.width)
    return nn.depth_to_space(nn.avg_pool2d(x, [1, 2], 1, "VALID", at.name), 2, at.name)


def upsampled(x, at):
    x = at.convolve(x)
    sizes = tf.stack(at.by_axis(N=tf.shape(x)[0], C=2, H=6, W=2 * tf.shape(x)[at.width]))
    x = nn.conv2d_transpose(x, random(3, 3, 2, 4), sizes, [1, 2], "SAME", at.name)
    window = at.by_axis(N=1, H=2)
    return raw.MaxPoolV2(
        input=x, ksize=window, strides=window, padding="VALID", data_format=at.name
    )


def dilated(x, at):
    return nn.convolution(at.convolve(x), random(2, 2, 4, 3), 1, "SAME", at.name, [2, 2])


def in_an_xla_wrapper(x, at):
    return nn.relu(tf.function(at.convolve, jit_compile=at.name == "NCHW", autograph=False)(x))


def with_its_own_transposes(x, at):
    x = tf.transpose(at.convolve(x), [0, at.height, at.width, at.channels])
    x = tf.transpose(tf.image.resize(x, [3, 5]), ["NHWC".index(axis) for axis in at.name])
    return at.convolve(nn.bias_add(x, random(4), at.name))


def one_dimensional(x, at):
    x, name = tf.reduce_max(at.convolve(x), at.height), at.name.replace("H", "")
    x = nn.bias_add(nn.conv1d(x, random(2, 4, 3), 1, "VALID", name), random(3), name)
    return tf.expand_dims(x, at.height)


def three_dimensional(x, at):
    x, name = tf.expand_dims(at.convolve(x), at.height), at.name.replace("H", "DH")
    x = nn.conv3d(x, random(1, 2, 2, 4, 3), [1] * 5, "VALID", name)
    return tf.squeeze(nn.max_pool3d(x, [1, 2, 1], 1, "VALID", name), at.height)


@pytest.mark.parametrize(
    "network",
    [
        residual,
        rearranged,
        upsampled,
        one_dimensional,
        three_dimensional,
        dilated,
        in_an_xla_wrapper,
        with_its_own_transposes,
    ],
)
def test_one_transpose_stays_at_each_end(network):
    def first():
        return network(placeholder("x", shape=[None, 4, 6, 8]), Layout("NCHW"))

    def last():
        x = tf.transpose(placeholder("x", shape=[None, 4, 6, 8]), [0, 2, 3, 1])
        return tf.transpose(network(x, Layout("NHWC")), [0, 3, 1, 2])

    model = gr.from_proto(graph_def(first), outputs=["y:0"])
    gr.run(model, "move_channels_last,fold_constants,prune")
    assert computing_ops(model)["Transpose"] == 2
    feed = {"x:0": random(2, 4, 6, 8)}
    expected = run_graph(graph_def(last), "y:0", feed)
    assert_same_values(expected, run_graph(model.to_proto(), "y:0", feed), rtol=1e-4, atol=1e-4)
    assert not gr.run(model, "move_channels_last").passes[0].changed


def test_the_transposes_of_the_model_cancel():
    def build():
        x = tf.transpose(placeholder("x", shape=[None, 6, 8, 4]), [0, 3, 1, 2])
        return tf.transpose(nn.relu(Layout("NCHW").convolve(x)), [0, 2, 3, 1])

    model = gr.from_proto(graph_def(build), outputs=["y:0"])
    gr.run(model, "move_channels_last")
    assert computing_ops(model) == {"Conv2D": 1, "Relu": 1}

"""Run as a program, this prints the cases that the kernels refuse."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.targets.hosts import obstacles_on_host
from graphrewrite.transforms.cpu_limits import GROUPS, LIMITS, exceeded_limit
from tests.support.folding import random
from tests.support.graphs import placeholder
from tests.support.loaders import run_graph
from tests.support.verifying import graph_def

nn, raw = tf.nn, tf.raw_ops
IMAGE, VOLUME, ONES = (2, 4, 4, 4), (1, 4, 4, 4, 4), [1] * 4


def depthwise(x, strides=ONES, **attrs):
    weights = random(2, 2, 4, 1)
    return raw.DepthwiseConv2dNative(
        input=x, filter=weights, strides=strides, padding="SAME", **attrs
    )


def conv(x, weights, **attrs):
    strides = [1] * len(weights)
    return raw.Conv(input=x, filter=random(*weights), strides=strides, padding="SAME", **attrs)


def transposed(x, channels, **options):
    weights = random(*[2] * (x.shape.rank - 2), channels, 4)
    return nn.conv_transpose(x, weights, x.shape, 1, "SAME", **options)


def max_pool(x, window, strides):
    return raw.MaxPoolV2(input=x, ksize=window, strides=strides, padding="VALID")


REFUSED = {
    "dilated_conv3d": (
        VOLUME,
        lambda x: nn.conv3d(x, random(2, 2, 2, 4, 1), [1] * 5, "SAME", dilations=[1, 2, 2, 2, 1]),
    ),
    "dilated_transpose": (IMAGE, lambda x: transposed(x, 4, dilations=2)),
    "dilated_transpose_3d": (VOLUME, lambda x: transposed(x, 4, dilations=2)),
    "dilated_depthwise": (IMAGE, lambda x: depthwise(x, dilations=[1, 2, 2, 1])),
    "grouped_bias": (
        IMAGE,
        lambda x: nn.bias_add(nn.conv2d(x, random(2, 2, 2, 4), 1, "SAME"), random(4)),
    ),
    "grouped_transpose": (IMAGE, lambda x: transposed(x, 2)),
    "grouped_transpose_3d": (VOLUME, lambda x: transposed(x, 2)),
    "unequal_strides": (IMAGE, lambda x: depthwise(x, [1, 1, 2, 1])),
    "mean_of_channels": (IMAGE, lambda x: nn.avg_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID")),
    "max_of_examples": (IMAGE, lambda x: max_pool(x, [2, 1, 1, 1], [2, 1, 1, 1])),
    "max_of_overlapping_channels": (IMAGE, lambda x: max_pool(x, [1, 1, 1, 2], ONES)),
    "max_of_uneven_channels": (IMAGE, lambda x: max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3])),
    "pool_channels_first": (VOLUME, lambda x: nn.max_pool3d(x, 2, 2, "VALID", "NCDHW")),
    "depth_to_space": (IMAGE, lambda x: nn.depth_to_space(x, 2, data_format="NCHW")),
    "space_to_depth": (IMAGE, lambda x: nn.space_to_depth(x, 2, data_format="NCHW")),
    "conv_op_with_groups": (IMAGE, lambda x: conv(x, (2, 2, 2, 4), groups=2)),
    "conv_op_dilated_3d": (VOLUME, lambda x: conv(x, (2, 2, 2, 4, 1), dilations=[1, 2, 2, 2, 1])),
    "broadcast": ((2, 1) * 3, lambda x: x + random(*(1, 2) * 3)),
    "broadcast_to": ((2, 1) * 3, lambda x: tf.broadcast_to(x, [2] * 6)),
    "mirror_pad": ((2,) * 6, lambda x: tf.pad(x, [[1, 0]] * 6, "REFLECT")),
    "arg_max": ((2,) * 8, lambda x: tf.argmax(x, 3)),
    "pad": ((1,) * 9, lambda x: tf.pad(x, [[1, 0]] * 9)),
}
ACCEPTED = {
    "dilated_conv2d": (IMAGE, lambda x: nn.conv2d(x, random(2, 2, 4, 1), 1, "SAME", dilations=2)),
    "plain_transpose": (IMAGE, lambda x: transposed(x, 4)),
    "equal_strides": (IMAGE, lambda x: depthwise(x, [1, 2, 2, 1])),
    "max_of_channels": (IMAGE, lambda x: max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2])),
    "conv_op_dilated": (IMAGE, lambda x: conv(x, (2, 2, 4, 1), dilations=[1, 2, 2, 1])),
    "merged_broadcast": ((2, 2, 1, 1, 2, 2), lambda x: x + random(1, 1, 2, 2, 1, 1)),
    "bias_channels_first": (IMAGE, lambda x: nn.bias_add(x, random(4), "NCHW")),
}
CASES = REFUSED | ACCEPTED


def message_of(name, *, is_compiled=False):
    shape, build = CASES[name]
    build = tf.function(build, jit_compile=True, autograph=False) if is_compiled else build
    return graph_def(lambda: build(placeholder("x", shape=shape)))


def limits_of(name):
    model = gr.from_proto(message_of(name))
    shapes = Shapes(model)
    return [limit for node in model.graph if (limit := exceeded_limit(node, shapes.of))]


def test_the_table_agrees_with_the_kernels():
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [sys.executable, "-m", __name__]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == [name for name in CASES if limits_of(name)] == list(REFUSED)


def test_every_limit_has_a_case():
    met = [limit for name in REFUSED for limit in limits_of(name)]
    assert [limit for limit in LIMITS if limit not in met] == []


@pytest.mark.parametrize("name", CASES)
def test_check_and_strip_xla_follow_the_table(name):
    assert bool(obstacles_on_host(gr.from_proto(message_of(name)), "CPU")) == (name in REFUSED)
    model = gr.from_proto(message_of(name, is_compiled=True))
    (entry,) = gr.run(model, "strip_xla").passes
    assert bool(entry.skips) == (name in REFUSED and limits_of(name) != [GROUPS])
    assert not obstacles_on_host(model, "CPU")


def main():
    for name, (shape, _) in CASES.items():
        try:
            run_graph(message_of(name), "y:0", {"x:0": np.ones(shape)})
        except tf.errors.OpError:
            print(name)


if __name__ == "__main__":
    main()

"""`assign_const_devices` beside TensorFlow's own MLIR pass, on generated graphs."""

import random
import re

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, placeholder

DEVICES = ["", "/device:CPU:0", "/device:CPU:1", "/job:worker/replica:0/task:1/device:GPU:0"]
REFERENCE = (
    "func.func(tf-executor-island-coarsening,tf-executor-to-functional-conversion),"
    "constant-op-device-assignment"
)


def build(rng):
    """Readers named r<n>, of constants that their values tell apart."""
    constants = []
    for index in range(rng.randint(1, 5)):
        with tf.device(rng.choice(DEVICES[:1] * 4 + DEVICES)):
            constants.append(tf.constant(index + 1.0))
    last = placeholder("x")
    for index in range(rng.randint(1, 10)):
        with tf.device(rng.choice(DEVICES)):
            last = tf.raw_ops.Atan2(y=last, x=rng.choice(constants), name=f"r{index}")


def by_tensorflow(message):
    from tensorflow.python import pywrap_mlir

    interface = {"input_names": ["x"], "input_data_types": ["DT_FLOAT"], "input_data_shapes": [""]}
    text = pywrap_mlir.import_graphdef(
        message, "", False, **interface, output_names=[message.node[-1].name]
    )
    text = re.sub(r'device = "",? ?', "", text).replace(", }", "}")
    result = tf.mlir.experimental.run_pass_pipeline(text, REFERENCE)
    constants, read = {}, []
    for line in result.splitlines():
        if found := re.search(r'(%\w+) = "tf.Const".*dense<(.*?)>', line):
            device = re.search(r'device = "(.*?)"', line)
            constants[found[1]] = float(found[2]), device[1] if device else ""
        elif found := re.search(r'"tf.Atan2"\(%\w+, (%\w+)\)', line):
            read.append(constants[found[1]])
    return read


@pytest.mark.parametrize("seed", range(100))
def test_every_reader_gets_a_constant_on_the_same_device(seed):
    message = graph_def(lambda: build(random.Random(seed)))
    model = gr.from_proto(message)
    gr.run(model, "assign_const_devices")
    read = [node.inputs[1] for node in model.graph.find("Atan2")]
    assert [(value.constant.numpy(), value.node.device) for value in read] == by_tensorflow(message)

"""Layers that depend on the device: hints, several implementations, and a DeviceIndex."""

import tensorflow as tf

from tests.generated.spellings import linear, lookups
from tests.generated.spellings.network import GPU, ID_LIMIT


def gpu_hint(net, h):
    """It runs without a GPU. A lookup, which follows its variable, needs no soft placement."""
    is_lookup, device = net.chance(0.7), net.choose(GPU, "/gpu:0", "/device:GPU:1")

    @tf.function(autograph=False)
    def layer(h, ids):
        with tf.device(device):
            if is_lookup:
                return tf.identity(lookups.gather(net, net.array(ID_LIMIT, net.width), ids))
            return tf.tanh(linear.affine(net, h, net.width))

    return h + layer(h, net.inputs["ids"][:, :1])


def implementations(net, h):
    """A call of one of two functions that stand for each other."""
    operands, api = [h, net.weight(net.width, net.width)], f"dense_{net.rng.getrandbits(32)}"
    spellings = [lambda x, w: tf.tanh(x @ w), lambda x, w: tf.tanh(tf.einsum("bti,io->bto", x, w))]
    functions = []
    for spelling, device in zip(spellings, net.rng.sample(["CPU", "GPU"], 2), strict=True):
        marks = {"api_implements": api, "api_preferred_device": device}
        function = tf.function(spelling, autograph=False, experimental_attributes=marks)
        functions.append(function.get_concrete_function(*operands))
    functions[1].add_to_graph(net.graph)
    return functions[0](*operands)


def device_case(net, h):
    names = net.rng.sample(["CPU", "GPU", "TPU"], net.rng.randint(1, 2))
    branches = [lambda f=f: f(h) for f in net.rng.sample([tf.sin, tf.tanh, tf.abs], len(names) + 1)]
    return tf.switch_case(tf.raw_ops.DeviceIndex(device_names=names), branches)

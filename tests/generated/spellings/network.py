"""What the layers of one traced model share: dice, weights, and spellings of arithmetic.

A layer takes a `Network` and a sequence of shape [batch, time, width], and returns another such
sequence. Any function will do, since TensorFlow gives the right answers. So a near miss is simply a
layer with one detail changed. No decision depends on a computed float, except where a layer rounds.
"""

import functools
import random

import numpy as np
import tensorflow as tf

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
IDS_PER_EXAMPLE, ID_LIMIT = 4, 5


class Network:
    def __init__(self, recipe, width, *, has_gpu):
        self.rng, self.traits, self.width = random.Random(recipe.seed), recipe.traits, width
        self.has_gpu = has_gpu
        self.graph = tf.Graph()
        self.inputs = {}  # "x", a sequence, and "ids".
        self.variables = {}  # The weights by the name of their handle.
        self.outputs = []  # Inner values that the model returns too.
        self.body = None  # The graph of the layers, which may be a function's.
        self.has_checkpoint = recipe.layout != "layers_graph_def"

    def chance(self, probability):
        return self.rng.random() < probability

    def choose(self, *options):
        return self.rng.choice(options)

    def usually(self, usual, *others):
        """One of several spellings. A model that always had any of them would seldom be fused."""
        return self.choose(usual, *others) if "rare_spellings" in self.traits else usual

    def near(self, right, *wrong):
        """At times, a detail that makes the layer another one than it seems to be."""
        return self.choose(*wrong) if self.chance(0.1) and "near_misses" in self.traits else right

    def array(self, *shape):
        return np.random.default_rng(self.rng.getrandbits(32)).uniform(-1, 1, shape).astype("f")

    def weight(self, *shape):
        return self.stored(self.array(*shape))

    def stored(self, array):
        """A constant, or the read of a variable."""
        is_variable = self.chance(0.3) and self.has_checkpoint
        return self.variable(array) if is_variable else tf.constant(array)

    def variable(self, array):
        return tf.raw_ops.ReadVariableOp(resource=self.handle(array), dtype=tf.float32)

    def handle(self, array):
        name = f"weight_{len(self.variables)}"
        self.variables[name] = array
        with self.graph.as_default(), tf.name_scope(""), tf.device(None):
            return tf.raw_ops.VarHandleOp(
                dtype=tf.float32, shape=array.shape, shared_name=name, name=name
            )

    def shared(self, value):
        """The value, which at times is also an output, has another reader, or is handed on."""
        if not (self.chance(0.08) and "shared_values" in self.traits):
            return value
        if self.chance(0.3) or tf.compat.v1.get_default_graph() is not self.body:
            return self.choose(tf.identity, tf.stop_gradient)(value)
        self.outputs.append(value if self.chance(0.5) else tf.negative(value))
        return value

    def size(self, value, axis):
        """A number if it is known, though some code always asks at run time."""
        known = value.shape[axis]
        is_batch_of_one = "batch_of_one" in self.traits and axis == 0
        if known is not None and self.chance(0.1 if is_batch_of_one else 0.8):
            return known
        return tf.shape(value)[axis]

    def leading(self, sequence):
        """The batch and the length for a Reshape, one of which may be left open."""
        open_axis = self.choose(None, 0, 1)
        return [-1 if axis == open_axis else self.size(sequence, axis) for axis in (0, 1)]

    def add(self, a, b):
        a, b = self.rng.sample([a, b], 2)
        return self.shared(self.usually(tf.raw_ops.AddV2, tf.raw_ops.Add)(x=a, y=b))

    def mul(self, a, b):
        a, b = self.rng.sample([a, b], 2)
        return self.shared(tf.raw_ops.Mul(x=a, y=b))

    def scale(self, x, factor):
        shape = [1] * self.usually(0, 0, 1, x.shape.rank)
        if self.chance(0.6):
            return self.mul(x, np.full(shape, factor, "f"))
        divide = self.usually(tf.raw_ops.RealDiv, tf.raw_ops.Div)
        return self.shared(divide(x=x, y=np.full(shape, 1 / factor, "f")))

    def square(self, x):
        return self.shared(self.usually(tf.square, lambda x: x * x, lambda x: x**2.0)(x))

    def bias(self, x):
        width = x.shape[-1]
        if x.shape.rank > 1 and self.chance(0.55):
            return self.shared(tf.nn.bias_add(x, self.weight(width)))
        return self.add(x, self.per_channel(x))

    def per_channel(self, x):
        """Weights that broadcast along the last axis of `x`, unless they miss."""
        *leading, width = x.shape
        right = self.usually([width], [1] * len(leading) + [width])
        per_row = [leading[-1] or 1, 1] if leading else [1]
        return self.weight(*self.near(right, [], per_row, [*per_row[:-1], width]))

    def rounded(self, x):
        """At times, with float arithmetic that exact arithmetic would cancel."""
        if not (self.chance(0.3) and "rounding" in self.traits):
            return x
        large = self.choose(1.5 * 2**23, 1.5 * 2**23, 1.5 * 2**20)
        return (x + large) - large if self.chance(0.7) else (x - large) + large


def at_any_rank(layer):
    """Makes a layer of one that works along the last axis, and gives that other ranks too."""

    @functools.wraps(layer)
    def on_sequence(net, h):
        match net.choose(1, 2, 2, 2, 3, 3, 3, 3, 4, 5):
            case 1:
                return h + layer(net, tf.reduce_sum(h, [0, 1]) / 4)
            case 2 if net.chance(0.5):
                return h + layer(net, h[:, -1])[:, None]
            case 2:
                rows = layer(net, tf.reshape(h, [-1, net.width]))
                return tf.reshape(rows, [*net.leading(h), net.width])
            case 4:
                axis = net.choose(1, 2)
                return tf.squeeze(layer(net, tf.expand_dims(h, axis)), axis)
            case 5:
                return tf.reduce_mean(layer(net, tf.stack([h, -h], 1)[:, None]), [1, 2]) + h
        return layer(net, h)

    return on_sequence

"""The statements of exported models, written as users write them.

Each takes a `Network`, makes its weights, and returns a function from a sequence of shape
[batch, time, WIDTH] and the model's inputs to another such sequence. No decision depends on a
computed float.
"""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

WIDTH = 4


class Network:
    """Makes the weights and Keras layers of one model from seeded dice, and keeps them."""

    def __init__(self, rng):
        self.rng = rng
        self.variables = []

    def array(self, *shape):
        return np.random.default_rng(self.rng.getrandbits(32)).uniform(-1, 1, shape).astype("f")

    def weight(self, *shape):
        self.variables.append(tf.Variable(self.array(*shape)))
        return self.variables[-1]

    def keras_layers(self):
        return self.rng.choice([keras, tf_keras]).layers

    def built(self, layer, *shapes):
        """A Keras layer with random weights, all positive where they are variances."""
        layer(*(tf.zeros([1, *shape]) for shape in shapes))
        for weight in layer.weights:
            values = self.array(*weight.shape)
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
            self.variables.append(weight if isinstance(weight, tf.Variable) else weight.value)
        return layer


def dense(net):
    activation = net.rng.choice(["relu", "tanh", "swish", None])
    layer = net.built(net.keras_layers().Dense(WIDTH, activation), (1, WIDTH))
    return lambda h, inputs: layer(h)


def gelu(net):
    library, approximate = net.rng.choice([keras, tf_keras]), net.rng.random() < 0.5
    layer = net.built(library.layers.Dense(WIDTH), (1, WIDTH))
    return lambda h, inputs: library.activations.gelu(layer(h), approximate=approximate)


def layer_norm(net):
    layer = net.built(net.keras_layers().LayerNormalization(epsilon=0.1), (1, WIDTH))
    return lambda h, inputs: layer(h)


def normalized_convolution(net):
    layers = net.keras_layers()
    convolve = net.built(layers.Conv1D(WIDTH, 2, padding="same"), (2, WIDTH))
    normalize = net.built(layers.BatchNormalization(), (1, WIDTH))
    return lambda h, inputs: tf.tanh(normalize(convolve(h), training=False))


def dilated_convolution(net):
    kernel, padding = net.weight(2, 2, 1, WIDTH), net.rng.choice(["SAME", "VALID"])

    def convolve(image, _, padding):
        return tf.nn.conv2d(image, kernel, 1, padding)

    def apply(h, inputs):
        image = tf.tile(inputs["pixels"] / 255, [1, 2, 3, 1])
        y = tf.nn.with_space_to_batch(image, [2, 2], padding, convolve, kernel.shape)
        return h + tf.reduce_mean(y, [1, 2])[:, None]

    return apply


def attention(net):
    heads, is_causal = net.rng.choice([1, 2]), net.rng.random() < 0.5
    layer = net.keras_layers().MultiHeadAttention(heads, net.rng.choice([2, 3]))
    net.built(layer, (1, WIDTH), (1, WIDTH))
    return lambda h, inputs: tf.tanh(layer(h, h, use_causal_mask=is_causal))


def recurrent(net):
    kind = getattr(net.keras_layers(), net.rng.choice(["LSTM", "GRU", "SimpleRNN"]))
    layer = kind(WIDTH, return_sequences=True, go_backwards=net.rng.random() < 0.3)
    net.built(layer, (1, WIDTH))
    is_masked = net.rng.random() < 0.4

    def apply(h, inputs):
        mask = _ids(inputs, 3)[:, : tf.shape(h)[1]] > 0
        # The Identity drops the mask that Keras attaches for the next layer.
        return tf.identity(layer(h, mask=mask if is_masked else None))

    return apply


def cudnn_rnn(net):
    """Only a GPU runs the op, so the model that gives the right answers has a loop instead."""
    kernels, biases = net.weight(2, WIDTH, WIDTH), net.weight(2, WIDTH)

    def apply(h, inputs):
        h = tf.ensure_shape(h, [None, None, WIDTH])  # The lowering needs the width.
        steps, state = tf.transpose(h, [1, 0, 2]), tf.zeros_like(h[:, 0])
        if inputs["for_gpu"]:
            operands = (1, WIDTH, WIDTH, tf.unstack(kernels), tf.unstack(biases))
            names = ("num_layers", "num_units", "input_size", "weights", "biases")
            params = tf.raw_ops.CudnnRNNCanonicalToParams(
                **dict(zip(names, operands, strict=True)), rnn_mode="rnn_tanh"
            )
            states = tf.raw_ops.CudnnRNN(
                input=steps, input_h=state[None], input_c=0.0, params=params, rnn_mode="rnn_tanh"
            ).output
        else:
            both, bias = tf.transpose(kernels, [0, 2, 1]), tf.reduce_sum(biases, 0)
            states = tf.scan(lambda s, x: tf.tanh(x @ both[0] + s @ both[1] + bias), steps, state)
        return tf.ensure_shape(tf.transpose(states, [1, 0, 2]), h.shape)

    return apply


def tensor_array(net):
    def apply(h, inputs):
        array = tf.TensorArray(tf.float32, 2).write(0, h).write(1, tf.sin(h))
        return array.read(1) - tf.reduce_mean(array.stack(), 0)

    return apply


def embeddings(net):
    """Sibling lookups by hashed strings or by ids."""
    tables = [net.weight(net.rng.choice([5, 7]), WIDTH) for _ in range(net.rng.randint(3, 6))]
    is_hashed = net.rng.random() < 0.5

    def look_up(table, column):
        rows = table.shape[0]
        hashed = tf.strings.to_hash_bucket_fast(tf.as_string(column), rows)
        return tf.nn.embedding_lookup(table, hashed if is_hashed else column % rows)

    def apply(h, inputs):
        columns = tf.unstack(_ids(inputs, 256), axis=1) * 2
        found = tf.concat(list(map(look_up, tables, columns)), 1)
        return h + tf.reduce_mean(tf.reshape(found, [-1, 1, len(tables), WIDTH]), 2)

    return apply


def sparse_embeddings(net):
    """What feature columns run. Some rows have no ids, and a negative id counts as none."""
    tables = [net.weight(5, WIDTH) for _ in range(net.rng.randint(1, 3))]
    combiners = [net.rng.choice(["sum", "mean", "sqrtn"]) for _ in tables]
    max_norm = net.rng.choice([None, None, 1.0])

    def apply(h, inputs):
        for offset, (table, combiner) in enumerate(zip(tables, combiners, strict=True), 1):
            ids = tf.sparse.from_dense(_ids(inputs, 6) - offset)
            found = tf.nn.safe_embedding_lookup_sparse(
                table, ids, None, combiner, max_norm=max_norm
            )
            h += found[:, None]
        return h

    return apply


def _ids(inputs, limit):
    """Four integers below `limit` for each example."""
    return tf.reshape(tf.cast(inputs["pixels"], tf.int64), [-1, 4]) % limit


STATEMENTS = {  # With relative frequencies.
    dense: 1,
    gelu: 2,
    layer_norm: 2,
    normalized_convolution: 1,
    dilated_convolution: 2,
    attention: 2,
    recurrent: 3,
    cudnn_rnn: 1,
    tensor_array: 1,
    embeddings: 2,
    sparse_embeddings: 2,
}

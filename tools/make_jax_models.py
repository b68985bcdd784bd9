"""Exports models from JAX, and the same Keras models from TensorFlow.

    python tools/make_jax_models.py OUT --kind=keras_jax

The kinds `keras_jax`, `flax` and `functions` need JAX, and `flax` needs Flax too. A process has one
Keras backend, so each kind takes a run of its own. Every model has one input, `x`, with a free
batch. `keras_jax` and `keras_tensorflow` give equal weights.
"""

import argparse
import os
from pathlib import Path

import numpy as np

INPUTS = {
    "mlp": ((64,), "float32"),
    "cnn": ((32, 32, 3), "float32"),
    "transformer": ((32,), "int32"),
    "lstm": ((24, 16), "float32"),
}
VOCABULARY = 1000


def keras_models():
    import keras
    from keras import layers

    def mlp(x):
        x = layers.Dense(256, activation="relu")(x)
        x = layers.Dense(256, activation="gelu")(x)
        return layers.Dense(10, activation="softmax")(x)

    def cnn(x):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x)))
        x = layers.MaxPooling2D()(x)
        x = layers.DepthwiseConv2D(3, padding="same")(x)
        x = layers.ReLU(6.0)(layers.BatchNormalization()(x))
        x = layers.Conv2D(32, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Conv2D(64, 3, activation="relu")(layers.AveragePooling2D(2)(x))
        return layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x))

    def transformer(x):
        x = layers.Embedding(VOCABULARY, 128)(x)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
            hidden = layers.Dense(256, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(128)(hidden))
        return layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling1D()(x))

    def lstm(x):
        return layers.Dense(10)(layers.LSTM(64)(layers.LSTM(64, return_sequences=True)(x)))

    for build in (mlp, cnn, transformer, lstm):
        shape, dtype = INPUTS[build.__name__]
        x = keras.Input(shape, dtype=dtype, name="x")
        model, random = keras.Model(x, build(x)), np.random.default_rng(0)
        for weight in model.weights:
            weight.assign(_trained(weight.name, weight.shape, random))
        yield build.__name__, model


def flax_models():
    import jax
    from flax import linen as nn

    def mlp(x):
        return nn.softmax(nn.Dense(10)(nn.gelu(nn.Dense(256)(nn.relu(nn.Dense(256)(x))))))

    def cnn(x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(16, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu6(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        x = nn.silu(nn.GroupNorm(4)(nn.Conv(32, (3, 3), 2, feature_group_count=2)(x)))
        x = nn.relu(nn.ConvTranspose(16, (3, 3), (2, 2))(nn.avg_pool(x, (2, 2), (2, 2))))
        x = nn.Conv(32, (3, 3), kernel_dilation=2)(x)
        return nn.log_softmax(nn.Dense(10)(x.mean((1, 2))))

    def transformer(x):
        mask = nn.make_causal_mask(x)
        x = nn.Embed(VOCABULARY, 128)(x)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(128)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.RMSNorm()(x)[:, -1])

    def lstm(x):
        x = nn.RNN(nn.OptimizedLSTMCell(64))(x)
        return nn.Dense(10)(nn.RNN(nn.LSTMCell(64))(x)[:, -1])

    class Network(nn.Module):
        layers: object

        @nn.compact
        def __call__(self, x):
            return self.layers(x)

    for build in (mlp, cnn, transformer, lstm):
        (shape, dtype), network = INPUTS[build.__name__], Network(build)
        tree = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *shape), dtype))
        leaves, structure = jax.tree.flatten_with_path(tree)
        random = np.random.default_rng(0)
        weights = [_trained(path[-1].key, leaf.shape, random) for path, leaf in leaves]
        yield build.__name__, network.apply, structure.unflatten(weights), shape, dtype


def functions():
    import jax.numpy as jnp
    from jax import lax

    def scan(weights, x):
        def step(state, element):
            state = jnp.tanh(state @ weights + element)
            return state, state.sum(-1)

        last, sums = lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))
        return jnp.concatenate([last, jnp.cumsum(sums.T, 1)], 1)

    def cond(weights, x):
        x = lax.cond(x.sum() > 0, lambda: x @ weights, lambda: jnp.sin(x))
        return lax.switch(jnp.argmax(x[0]) % 3, [jnp.abs, jnp.exp, jnp.negative], x)

    def top_k(weights, x):
        scores, indices = lax.top_k(x @ weights, 5)
        return jnp.take_along_axis(x, indices, 1) + scores + jnp.sort(x)[:, :5]

    weights = _trained("kernel", (16, 16), np.random.default_rng(0))
    for function, shape in ((scan, (12, 16)), (cond, (16,)), (top_k, (16,))):
        yield function.__name__, function, weights, shape, "float32"


def _trained(name, shape, random):
    """Weights under which no layer is the identity."""
    if name in ("gamma", "scale", "var", "moving_variance"):
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    fan_in = np.prod(shape[:-1]) if "kernel" in name else 16
    return random.normal(0, fan_in**-0.5, shape).astype(np.float32)


def export_function(folder, function, weights, shape, dtype):
    import tensorflow as tf
    from jax.experimental import jax2tf

    module = tf.Module()
    variables = tf.nest.map_structure(tf.Variable, weights)
    module.weights = tf.nest.flatten(variables)
    converted = jax2tf.convert(function, polymorphic_shapes=[None, "b, ..."], with_gradient=False)
    spec = tf.TensorSpec((None, *shape), dtype, "x")
    serve = tf.function(lambda x: converted(variables, x), input_signature=[spec], autograph=False)
    tf.saved_model.save(module, folder, signatures=serve)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    kinds = ["keras_jax", "keras_tensorflow", "flax", "functions"]
    parser.add_argument("--kind", choices=kinds, required=True)
    args = parser.parse_args()
    if args.kind.startswith("keras_"):
        os.environ["KERAS_BACKEND"] = args.kind.removeprefix("keras_")
        for name, model in keras_models():
            model.export(args.out / f"{args.kind}_{name}", verbose=False)
    else:
        for name, *rest in flax_models() if args.kind == "flax" else functions():
            export_function(args.out / f"{args.kind}_{name}", *rest)


if __name__ == "__main__":
    main()

"""Builds and exports the Keras models that the benchmarks measure.

    python tools/keras_models.py FOLDER [NAME ...]

A name that ends in `_keras2` is built with Keras 2 (`tf_keras`), any other with Keras 3.

The weights are random, but arranged so that a wrong rewrite shows: no bias is zero, no scale is
one, batch norms hold statistics near those of their inputs, and the outputs are logits of about
unit size that follow the input. All of this holds for float inputs of about unit size.
"""

import argparse
import contextlib
import importlib
import io
import tempfile
from pathlib import Path

import numpy as np

IMAGE_SHAPE = (224, 224, 3)
CLASSES = 1000
VOCABULARY = 8000
MAX_TOKENS = 512
# Of the recurrent models.
STEPS = 100
FEATURES = 32
UNITS = 64
RNN_CLASSES = 10


def mobilenet_v2(keras):
    return _image_classifier(keras.applications.MobileNetV2)


def resnet50(keras):
    return _image_classifier(keras.applications.ResNet50)


def efficientnet_b0(keras):
    model = _image_classifier(keras.applications.EfficientNetB0)
    kernel = model.get_layer("stem_conv").kernel
    kernel.assign(kernel * 255)  # The model divides its input by this.
    return model


def convnext_tiny(keras):
    return _image_classifier(keras.applications.ConvNeXtTiny, include_preprocessing=False)


def transformer(keras, depth=6, width=384, heads=6):
    """An encoder as in BERT, for any number of tokens."""
    layers = keras.layers
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width, embeddings_initializer=_unit_normal(keras))(tokens)
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x += layers.Embedding(MAX_TOKENS, width, embeddings_initializer=_unit_normal(keras))(positions)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    return keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def lstm(keras):
    return _two_recurrent_layers(keras, keras.layers.LSTM)


def gru(keras):
    return _two_recurrent_layers(keras, keras.layers.GRU)


def masked_bilstm(keras):
    """A text classifier that skips the token 0, wherever it stands."""
    layers = keras.layers
    tokens = keras.Input((STEPS,), dtype="int32")
    embed = layers.Embedding(
        VOCABULARY, UNITS, embeddings_initializer=_unit_normal(keras), mask_zero=True
    )
    x = layers.Bidirectional(layers.LSTM(UNITS))(embed(tokens))
    return keras.Model(tokens, layers.Dense(RNN_CLASSES)(x))


_IMAGE_MODELS = (mobilenet_v2, resnet50, efficientnet_b0, convnext_tiny)
_RECURRENT_MODELS = (lstm, gru, masked_bilstm)
_KERAS_2 = "_keras2"
MODELS = {build.__name__: build for build in (*_IMAGE_MODELS, transformer, *_RECURRENT_MODELS)}
MODELS |= {build.__name__ + _KERAS_2: build for build in _RECURRENT_MODELS}


def export(name: str, folder: Path) -> Path:
    """The SavedModel `folder/name`, which is built unless it is there already."""
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft, model = Path(scratch, name), build(name)
            with contextlib.redirect_stdout(io.StringIO()):  # Keras describes the export.
                model.export(str(draft))
            draft.rename(path)
    return path


def build(name: str):
    keras = importlib.import_module("tf_keras" if name.endswith(_KERAS_2) else "keras")
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    model = MODELS[name](keras)
    shape = (8, *(size or 16 for size in model.input.shape[1:]))
    batch = random_input(getattr(model.input.dtype, "name", model.input.dtype), shape, random)
    _vary_scales_and_shifts(model, random)
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    if norms:
        _fit_statistics(model, norms, batch, random)
    _standardize_logits(model, batch)
    return model


def random_input(dtype: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        is_padding = random.random(shape) < 0.1
        return np.where(is_padding, 0, random.integers(VOCABULARY, size=shape)).astype(dtype)
    # Averaged over an image, plain noise always looks the same; so vary its level and contrast.
    per_channel = (shape[0], *[1] * (len(shape) - 2), shape[-1])
    level, contrast = random.normal(0, 0.5, per_channel), random.uniform(0.3, 1.2, per_channel)
    return random.normal(level, contrast, shape).astype(dtype)


def _image_classifier(application, **options):
    return application(
        weights=None,
        input_shape=IMAGE_SHAPE,
        classes=CLASSES,
        classifier_activation=None,
        **options,
    )


def _two_recurrent_layers(keras, layer):
    steps = keras.Input((STEPS, FEATURES))
    x = layer(UNITS)(layer(UNITS, return_sequences=True)(steps))
    return keras.Model(steps, keras.layers.Dense(RNN_CLASSES)(x))


def _unit_normal(keras):
    return keras.initializers.RandomNormal(stddev=1.0)


def _vary_scales_and_shifts(model, random):
    for weight in model.trainable_weights:
        path = getattr(weight, "path", weight.name.removesuffix(":0"))  # Keras 2 has no `path`.
        name = path.rpartition("/")[2]
        if name == "gamma" or "layer_scale" in path:
            weight.assign(random.uniform(0.5, 1.2, weight.shape))
        elif name == "beta":
            # Mostly above zero: with half of all units off, a deep random network is chaotic,
            # and magnifies rounding until it looks like a fault.
            weight.assign(random.normal(0.6, 0.3, weight.shape))
        elif name == "bias":
            weight.assign_add(random.normal(0, 0.05, weight.shape).astype("float32"))


def _fit_statistics(model, norms, batch, random):
    for norm in norms:
        norm.momentum = 0.0
    model(batch, training=True)
    for norm in norms:
        variance = norm.moving_variance
        variance.assign(variance * random.uniform(0.9, 1.3, variance.shape))


def _standardize_logits(model, batch):
    """Scales the last layer so that what varies with the input has unit size."""
    logits = np.asarray(model(batch, training=False))
    head, spread = model.layers[-1], logits.std(axis=0).mean()
    head.kernel.assign(head.kernel / spread)
    head.bias.assign((head.bias - logits.mean(axis=0)) / spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown models: {', '.join(unknown)}")
    for name in args.names or MODELS:
        print(export(name, args.folder), flush=True)


if __name__ == "__main__":
    main()

"""Builds and exports the Keras 3 models that the benchmarks measure.

    python tools/keras_models.py FOLDER [NAME ...]

The weights are random, but arranged so that a wrong rewrite shows: no bias is zero, no scale is
one, batch norms hold statistics near those of their inputs, and the outputs are logits of about
unit size that follow the input. All of this holds for float inputs of about unit size.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

IMAGE_SHAPE = (64, 64, 3)
SEQUENCE_LENGTH = 64
VOCABULARY = 8000
CLASSES = 1000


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


def transformer(keras, depth=4, width=256, heads=4):
    layers = keras.layers
    tokens = keras.Input((SEQUENCE_LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width, embeddings_initializer=_unit_normal(keras))(tokens)
    x += np.sin(np.outer(np.arange(SEQUENCE_LENGTH), np.geomspace(1, 1e-4, width)), dtype="float32")
    for _ in range(depth):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    return keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def lstm(keras, features=64, width=256):
    steps = keras.Input((SEQUENCE_LENGTH, features))
    x = keras.layers.LSTM(width, return_sequences=True)(steps)
    x = keras.layers.LSTM(width)(x)
    return keras.Model(steps, keras.layers.Dense(CLASSES)(x))


MODELS = {
    build.__name__: build
    for build in (mobilenet_v2, resnet50, efficientnet_b0, convnext_tiny, transformer, lstm)
}


def export(name: str, folder: Path) -> Path:
    """The SavedModel `folder/name`, which is built unless it is there already."""
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft = Path(scratch, name)
            build(name).export(str(draft), verbose=False)
            draft.rename(path)
    return path


def build(name: str):
    import keras

    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    model = MODELS[name](keras)
    batch = random_input(model.input.dtype, (16, *model.input.shape[1:]), random)
    _vary_scales_and_shifts(model, random)
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    if norms:
        _fit_statistics(model, norms, batch, random)
    _standardize_logits(model, batch)
    return model


def random_input(dtype: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        return random.integers(VOCABULARY, size=shape, dtype=dtype)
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


def _unit_normal(keras):
    return keras.initializers.RandomNormal(stddev=1.0)


def _vary_scales_and_shifts(model, random):
    for weight in model.trainable_weights:
        if weight.name == "gamma" or "layer_scale" in weight.path:
            weight.assign(random.uniform(0.5, 1.2, weight.shape))
        elif weight.name == "beta":
            # Mostly above zero: with half of all units off, a deep random network is chaotic,
            # and magnifies rounding until it looks like a fault.
            weight.assign(random.normal(0.6, 0.3, weight.shape))
        elif weight.name == "bias":
            weight.assign_add(random.normal(0, 0.05, weight.shape))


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

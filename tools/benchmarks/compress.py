"""Measures the size, accuracy and speed of compressed models.

The models are built with random weights. In their place, --model takes any SavedModel with one
input and one output, and --inputs an .npy file for it.

Size and accuracy are compared with the export, and speed at batch size 1 with `serve` alone.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import keras_models
import numpy as np
import stopwatch

from benchmarks.common import folder_bytes, format_ratio, print_header, print_row, rewrite
from benchmarks.serving_process import ServingProcess

NAMES = ("resnet50", "densenet121", "recommender")
EXAMPLES = 16
ITEMS, FIELDS = 500_000, 26


def densenet121(keras):
    return keras.applications.DenseNet121(weights=None, classifier_activation=None)


def recommender(keras):
    """Scores 100 candidates from ids that share one large table."""
    layers, ids = keras.layers, keras.Input((FIELDS,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(ITEMS, 32, embeddings_initializer="normal")(ids))
    for units in (512, 256):
        x = layers.Dense(units, activation="relu")(x)
    return keras.Model(ids, layers.Dense(100)(x))


def examples(name: str) -> np.ndarray:
    random = np.random.default_rng(1)
    if name == "recommender":
        return random.integers(ITEMS, size=(64 * EXAMPLES, FIELDS), dtype=np.int32)
    return keras_models.random_input("float32", (EXAMPLES, *keras_models.IMAGE_SHAPE), random)


def answers(model: Path, inputs: np.ndarray) -> np.ndarray:
    with ServingProcess() as process:
        return process.start(model, inputs)[1].reshape(len(inputs), -1).astype(np.float64)


def speed(reference: Path, model: Path, value: np.ndarray, turns: int) -> str:
    with ServingProcess() as a, ServingProcess() as b:
        a.start(reference, value)
        b.start(model, value)
        latencies = [functools.partial(each.latency, 0.2) for each in (a, b)]
        return format_ratio(stopwatch.ratio(*stopwatch.in_turns(latencies, turns)))


def measure(source: Path, inputs: np.ndarray, args: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        served = rewrite(source, "serve", Path(scratch, "served"))
        small = rewrite(served, args.passes, Path(scratch, "small"))
        a, b = answers(source, inputs), answers(small, inputs)
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return [
            source.name,
            f"{folder_bytes(source) / 1e6:.1f} MB",
            f"{folder_bytes(small) / folder_bytes(source):.3f}",
            f"{cosines.mean():.5f} ({cosines.min():.5f})",
            f"{np.sum(a.argmax(1) == b.argmax(1)):,} of {len(a):,}",
            speed(served, small, inputs[:1], args.turns) if args.turns else "",
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--passes", default="compress_weights(to='int8')", help="run after serve")
    parser.add_argument("--turns", type=int, default=21, help="0 leaves the speed out")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--inputs", type=Path)


def run(args: argparse.Namespace) -> None:
    if bool(args.model) != bool(args.inputs):
        raise stopwatch.Failure("--model and --inputs go together")
    keras_models.MODELS |= {"densenet121": densenet121, "recommender": recommender}

    print_header("Model", "Export", "Size", "Mean cosine (lowest)", "Same top-1", "Speed")
    cases = ((keras_models.export(name, args.cache), examples(name)) for name in args.names)
    for source, inputs in [(args.model, np.load(args.inputs))] if args.model else cases:
        print_row(*measure(source, inputs, args))

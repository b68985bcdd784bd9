"""Measures the size, accuracy and speed of compressed models.

    python tools/benchmark_compress.py FOLDER [NAME ...] [--passes=TEXT]
    python tools/benchmark_compress.py FOLDER --model=SAVED_MODEL --inputs=FILE.npy

The first form builds models with random weights in FOLDER, and keeps them for the next run. The
second takes any SavedModel with one input and one output. Size and accuracy are compared with the
export, and speed at batch size 1 with `serve` alone, in alternating turns.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import keras_models
import numpy as np
from serving_process import ServingProcess

import graphrewrite as gr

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


def rewrite(source: Path, passes: str, target: Path) -> Path:
    model = gr.load(source)
    gr.run(model, passes)
    gr.save(model, target)
    return target


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def answers(model: Path, inputs: np.ndarray) -> np.ndarray:
    with ServingProcess() as process:
        return process.start(model, inputs)[1].reshape(len(inputs), -1).astype(np.float64)


def speed(reference: Path, model: Path, value: np.ndarray, turns: int) -> float:
    with ServingProcess() as a, ServingProcess() as b:
        a.start(reference, value)
        b.start(model, value)
        return statistics.median(a.latency(0.2) / b.latency(0.2) for _ in range(turns))


def measure(source: Path, inputs: np.ndarray, args: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        served = rewrite(source, "serve", Path(scratch, "served"))
        small = rewrite(served, args.passes, Path(scratch, "small"))
        a, b = answers(source, inputs), answers(small, inputs)
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return [
            source.name,
            f"{size(source) / 1e6:.1f} MB",
            f"{size(small) / size(source):.3f}",
            f"{cosines.mean():.5f} ({cosines.min():.5f})",
            f"{np.sum(a.argmax(1) == b.argmax(1)):,} of {len(a):,}",
            f"{speed(served, small, inputs[:1], args.turns):.2f}" if args.turns else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--passes", default="compress_weights(to='int8')", help="run after serve")
    parser.add_argument("--turns", type=int, default=21, help="0 leaves the speed out")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--inputs", type=Path)
    args = parser.parse_args()
    if bool(args.model) != bool(args.inputs):
        parser.error("--model and --inputs go together")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    keras_models.MODELS |= {"densenet121": densenet121, "recommender": recommender}

    print("| Model | Export | Size | Mean cosine (lowest) | Same top-1 | Speed |")
    print("|---|---:|---:|---:|---:|---:|")
    cases = ((keras_models.export(name, args.folder), examples(name)) for name in args.names)
    for source, inputs in [(args.model, np.load(args.inputs))] if args.model else cases:
        print(f"| {' | '.join(measure(source, inputs, args))} |", flush=True)


if __name__ == "__main__":
    main()

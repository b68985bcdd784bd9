"""Times whole `rewrite` and `inspect` processes on a Keras ResNet50, beside TensorFlow's own."""

import argparse
import functools

import keras_models
import stopwatch

from benchmarks.common import format_ratio, format_time, positive, print_header, print_row
from benchmarks.serving_process import ServingProcess


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--turns", type=positive, default=5)


def run(args: argparse.Namespace) -> None:
    with ServingProcess() as process:
        export = process.call(keras_models.export, "resnet50", args.cache)
    show = ["-m", "tensorflow.python.tools.saved_model_cli", "show", "--all", f"--dir={export}"]
    print_header("Command", "Time", "Beside", "Its time", "Times as fast")
    for ours, title, theirs in (
        (
            ["rewrite", export, args.scratch / "out", "--overwrite"],
            "import tensorflow",
            ["-c", "import tensorflow"],
        ),
        (["inspect", export], "saved_model_cli show --all", show),
    ):
        commands = (["-m", "graphrewrite", *ours], theirs)
        works = [functools.partial(stopwatch.run_python, *words) for words in commands]
        a, b = stopwatch.race(works, args.turns)
        own, other = (format_time(stopwatch.median(times)) for times in (a, b))
        print_row(f"`{ours[0]}`", own, f"`{title}`", other, format_ratio(stopwatch.ratio(b, a)))

"""Takes Keras exports through `portable` and both converters, and compares what they compute.

    python tools/check_converters.py convnext_tiny --folder=models/

It needs the extra `converters`, and fails unless `check` finds no blocker after `portable` and the
outputs of onnxruntime and TFLite are those of the export.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np

import graphrewrite as gr
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.targets.report import find_obstacles
from tests.support.converters import run_in_onnx, run_in_tflite
from tests.support.loaders import run_saved_model
from tools import keras_models

RUNNERS = {"onnx": run_in_onnx, "tflite": run_in_tflite}
TOLERANCE = 1e-4  # Of the largest output.


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", help="names from tools/keras_models.py")
    parser.add_argument("--folder", type=Path, help="where exports are kept between runs")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, shared_worker():
        folder = flags.folder or Path(scratch)
        exports = [keras_models.export(name, folder) for name in flags.models]
        passed = [converts(export, Path(scratch, f"{export.name}_portable")) for export in exports]
    return 0 if all(passed) else 1


def converts(export: Path, result: Path) -> bool:
    model, random = gr.load(export), np.random.default_rng(0)
    inputs = {
        key: keras_models.random_input(
            str(tensor.dtype), tuple(size or 1 for size in tensor.shape.dims), random
        )
        for key, tensor in model.signatures["serving_default"].inputs.items()
    }
    (expected,) = run_saved_model(export, [("serving_default", inputs)])
    print(f"{export.name}: onnx blockers in the export: {blockers(model, 'onnx')}", flush=True)
    gr.run(model, "portable")
    gr.save(model, result)

    passed = True
    for target, run in RUNNERS.items():
        left, actual = blockers(gr.load(result), target), run(result, inputs)
        error = max(np.abs(actual[k] - v).max() / np.abs(v).max() for k, v in expected.items())
        print(f"  {target} after portable: blockers {left}, relative error {error:.1e}", flush=True)
        passed &= not left and error <= TOLERANCE
    return passed


def blockers(model: gr.Model, target: str) -> dict[str, int]:
    return dict(Counter(o.op or o.message for o in find_obstacles(model, target, [])))


if __name__ == "__main__":
    sys.exit(main())

"""Converts models with each converter alone and with `convert`, and counts what agrees.

    python tools/check_converters.py corpus                       # reads GRAPHREWRITE_CORPUS
    python tools/check_converters.py resnet50 gru --folder=models/ --targets=onnx,pb

Other names are those of tools/keras_models.py, or paths of models. A model counts as converted only
if its runtime gives TensorFlow's answers. It fails if `convert` misses a model that is named, or a
model of the corpus that converts alone.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import graphrewrite as gr
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.targets.converters import CONVERTERS
from tests.support import corpus
from tools import keras_models

BY_SUFFIX = {converter.suffix[1:]: converter for converter in CONVERTERS.values()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--targets", default=",".join(BY_SUFFIX), help="default: %(default)s")
    parser.add_argument("--folder", type=Path, help="where exports are kept between runs")
    flags = parser.parse_args()
    targets = flags.targets.split(",")
    with tempfile.TemporaryDirectory() as scratch, shared_worker():
        if flags.models == ["corpus"]:
            return 0 if compare_on_corpus(targets, Path(scratch)) else 1
        folder, passed = flags.folder or Path(scratch), []
        for name in flags.models:
            path = Path(name) if os.sep in name else keras_models.export(name, folder)
            for suffix in targets:
                is_written, summary = converts(path, Path(scratch, f"model.{suffix}"))
                print(f"{path.name} to {suffix}: {summary}", flush=True)
                passed.append(is_written)
    return 0 if all(passed) else 1


def compare_on_corpus(targets: list[str], scratch: Path) -> bool:
    entries = [entry for entry in corpus.ENTRIES.values() if entry["run"] == "plain"]
    counts = Counter()
    for entry in entries:
        model = corpus.load(entry)
        keys = sorted(model.signatures, key=lambda key: key != "serving_default")
        calls = corpus.calls(entry)
        _, feeds = calls[keys[0]] if keys else next(iter(calls.values()))
        options = {"signature": keys[0] if keys else None, "feeds": feeds or None}
        for suffix in targets:
            output = scratch / f"model.{suffix}"
            with mock.patch.object(BY_SUFFIX[suffix], "pipelines", lambda *_: []):
                alone, _ = converts(model, output, **options)
            ours, summary = converts(model, output, **options)
            counts.update({(suffix, "alone"): alone, (suffix, "ours"): ours})
            counts["lost"] += alone and not ours
            print(f"{entry['name']} to {suffix}: alone {alone}, ours {ours}; {summary}", flush=True)
    print(f"\n| Target | The converter alone | `convert` | (of {len(entries)} models)")
    for suffix in targets:
        print(f"| {suffix} | {counts[suffix, 'alone']} | {counts[suffix, 'ours']} |")
    return not counts["lost"]


def converts(model, output: Path, **options) -> tuple[bool, str]:
    try:
        result = gr.convert(model, output, overwrite=True, **options)
    except gr.Error as error:
        return False, " ".join(str(error).split("\n")[:3])[:500]
    found = result.verification
    if not result:
        return False, (found.differences or found.obstacles)[0][:500]
    error = max(each.max_absolute_error or 0 for each in found.comparisons)
    return True, f"error {error:.1e}, {', '.join(result.inputs.values())}, {result.pipeline}"


if __name__ == "__main__":
    sys.exit(main())

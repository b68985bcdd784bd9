"""Rewrites generated models with random pipelines, and lets TensorFlow judge the results.

    python tools/fuzz_passes.py --models=5000 --seed=1
    python tools/fuzz_passes.py --passes="fold_branches,serve(device='CPU')"
    python tools/fuzz_passes.py --replay=/tmp/fuzz_passes_xyz/case.json

A failure is shrunk and saved: its recipe and pipeline, and the model before and after.
"""

import argparse
import dataclasses
import faulthandler
import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import tensorflow as tf

from graphrewrite.api import resolve_pipeline
from tests.generated import models, properties

SECONDS_UNTIL_A_HANG = 120


def main() -> int:
    flags = parse_flags()
    tf.get_logger().setLevel("ERROR")
    cpus = [tf.config.LogicalDeviceConfiguration()] * 4
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
    if flags.replay:
        properties.check(*read_case(flags.replay))
        print("The case passes.")
        return 0

    folder = Path(tempfile.mkdtemp(prefix="fuzz_passes_"))
    print(f"Should TensorFlow crash or hang, the case is in {folder}", flush=True)
    tally, start = properties.Tally(), time.process_time()
    failure = fuzz(flags, tally, folder)
    print_tally(tally, time.process_time() - start)
    if failure is None:
        shutil.rmtree(folder)
        return 0
    save_failure(*failure, folder)
    return 1


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", type=int, default=1000, help="how many to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--passes", help="pipeline text with the passes to draw from (default: all)"
    )
    parser.add_argument("--layout", choices=models.LAYOUTS, help="only this kind of model")
    parser.add_argument("--replay", type=Path, help="runs a saved case again")
    return parser.parse_args()


def fuzz(flags: argparse.Namespace, tally: properties.Tally, folder: Path) -> tuple | None:
    """The smallest failing recipe and pipeline with their traceback, if any fails."""
    if flags.passes:
        pipelines = properties.pipelines([str(step) for step in resolve_pipeline(flags.passes)])
    else:
        pipelines = hypothesis.strategies.one_of(*properties.pipelines_by_guarantee().values())
    failures = []

    @hypothesis.seed(flags.seed)
    @hypothesis.settings(properties.SETTINGS, max_examples=flags.models)
    @hypothesis.given(
        models.recipes({flags.layout: 1} if flags.layout else models.LAYOUTS), pipelines
    )
    def holds(recipe: models.Recipe, pipeline: list[str]) -> None:
        write_case(recipe, pipeline, folder)
        faulthandler.dump_traceback_later(SECONDS_UNTIL_A_HANG, exit=True)
        try:
            properties.check(recipe, pipeline, None if failures else tally)
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except Exception:
            failures.append((recipe, pipeline, traceback.format_exc()))
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()

    try:
        holds()
    except Exception:
        if not failures:
            raise
    return failures[-1] if failures else None


def save_failure(recipe: models.Recipe, pipeline: list[str], trace: str, folder: Path) -> None:
    write_case(recipe, pipeline, folder)
    try:
        properties.check(recipe, pipeline, folder=folder)
        print("It passed when run again, which suggests a race.")
    except Exception:
        print("It failed again when run again.")
    print(f"{trace}\n{recipe}\nPipeline: {','.join(pipeline)}\nSaved in {folder}")


def write_case(recipe: models.Recipe, pipeline: list[str], folder: Path) -> None:
    case = {"recipe": dataclasses.asdict(recipe), "pipeline": pipeline}
    (folder / "case.json").write_text(json.dumps(case))


def read_case(path: Path) -> tuple[models.Recipe, list[str]]:
    case = json.loads(path.read_text())
    return models.Recipe(**case["recipe"]), case["pipeline"]


def print_tally(tally: properties.Tally, seconds: float) -> None:
    print(f"{'pass':28}{'runs':>7}{'changed':>9}")
    for name, runs in sorted(tally.runs.items()):
        print(f"{name:28}{runs:7}{tally.changes[name]:9}{tally.changes[name] / runs:6.0%}")
    for outcome, count in sorted(tally.outcomes.items()):
        print(f"{count:7} {outcome}")
    print(f"{seconds:7.0f} CPU seconds")


if __name__ == "__main__":
    sys.exit(main())

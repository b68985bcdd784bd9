"""Rewrites generated models with random pipelines, and lets TensorFlow judge the results.

    python tools/fuzz_passes.py --models=5000 --seed=1 --keep_going
    python tools/fuzz_passes.py --passes="fold_branches,serve(device='CPU')"
    python tools/fuzz_passes.py --replay=/tmp/fuzz_passes_xyz/case.json

The first failure is shrunk and saved: its recipe and pipeline, and the model before and after.
With --keep_going the models run in child processes, so not even a crash ends the run. It goes on
until that many distinct models have passed, and lists the failures by kind, as they were drawn.
A model counts as neither passed nor failed only if a pass refuses it, or if TensorFlow fails,
crashes, hangs or contradicts itself on the model as it was generated.
The run ends with how many models each pass ran on, and how many it changed.
TensorFlow reads its switches for oneDNN once, so --keep_going has a child for each setting in turn.
Otherwise oneDNN is off, since its kernels move the last bit; TF_ENABLE_ONEDNN_OPTS=1 turns it on.
"""

import argparse
import collections
import contextlib
import dataclasses
import faulthandler
import gc
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import hypothesis
import tensorflow as tf

from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from tests.generated import layered, models, properties
from tests.generated.properties import Stage

SECONDS_UNTIL_A_HANG = 60
GUARANTEE_DRAWS = ("exact", "inference", "edit") * 2 + ("approximate",)
MODELS_PER_CHILD = 1000  # TensorFlow never frees all that a model took.
_PROCESS_LIFETIME = contextlib.ExitStack()
# For each setting of oneDNN: its share of the models, and its switches.
ONEDNN_SETTINGS = {
    "off": (0.85, ("0", "0")),
    "on": (0.12, ("1", "0")),
    "on, assuming frozen weights": (0.03, ("1", "1")),
}
ONEDNN_SWITCHES = ("TF_ENABLE_ONEDNN_OPTS", "TF_ONEDNN_ASSUME_FROZEN_WEIGHTS")

Case = tuple[models.Recipe, list[str]]


def main() -> int:
    flags = parse_flags()
    if flags.replay:
        restart_with(json.loads(flags.replay.read_text()).get("environment", {}))
    set_up_tensorflow()
    if flags.replay:
        is_judged = properties.check(*read_case(flags.replay))
        print("The case passes." if is_judged else "There is nothing to judge.")
        return 0

    folder = Path(tempfile.mkdtemp(prefix="fuzz_passes_"))
    print(f"Cases that fail, crash or hang go to {folder}", flush=True)
    tally = properties.Tally()
    all_passed = (keep_going if flags.keep_going else stop_and_shrink)(flags, tally, folder)
    print_tally(tally, sum(os.times()[:4]))
    if all_passed:
        shutil.rmtree(folder)
    return 0 if all_passed else 1


def restart_with(environment: dict[str, str]) -> None:
    if not environment.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | environment)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", type=int, default=1000, help="how many should pass")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--passes", help="pipeline text with the passes to draw from (default: all)"
    )
    parser.add_argument(
        "--layout", choices=models.LAYOUTS, action="append", help="only these kinds of model"
    )
    parser.add_argument(
        "--trait",
        choices=models.TRAITS | models.EXPORT_TRAITS | layered.TRAITS,
        action="append",
        default=[],
        help="every model has it",
    )
    parser.add_argument("--with_pass", help="pipeline text; every pipeline has one of its passes")
    parser.add_argument("--replay", type=Path, help="runs a saved case again")
    parser.add_argument("--keep_going", action="store_true", help="lists failures, unshrunk")
    parser.add_argument("--jobs", type=int, default=1, help="child processes of --keep_going")
    parser.add_argument("--minutes", type=float, default=math.inf, help="ends --keep_going early")
    return parser.parse_args()


def set_up_tensorflow() -> None:
    tf.get_logger().setLevel("ERROR")
    tf.debugging.disable_traceback_filtering()
    cpus = [tf.config.LogicalDeviceConfiguration()] * 4
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
    _PROCESS_LIFETIME.enter_context(shared_worker())  # For the passes that run a model.
    gc.freeze()  # Or every full collection walks through all of TensorFlow.


def draw_case(rng: random.Random, flags: argparse.Namespace) -> Case:
    layouts, traits = dict.fromkeys(flags.layout or (), 1) or models.LAYOUTS, flags.trait
    if os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1":  # Grappler makes its fusions, and of layers.
        layouts = {k: share * (3 if k in layered.LAYOUTS else 1) for k, share in layouts.items()}
        traits = [*traits, "grappler"]
    if not (flags.passes or flags.with_pass):
        guarantee = rng.choice(GUARANTEE_DRAWS)
        return properties.draw_case(rng, guarantee, layouts, traits)
    recipe = models.draw_recipe(rng, layouts, always=traits)
    others = steps_in(flags.passes) or properties.steps_with(*properties.GUARANTEES)
    return recipe, properties.draw_pipeline(rng, steps_in(flags.with_pass) or others, others)


def steps_in(text: str | None) -> list[str]:
    return [str(step) for step in resolve_pipeline(text or "")]


@contextlib.contextmanager
def watched(stage_file: Path) -> Iterator[Callable[[Stage], None]]:
    """Gives a function that notes each stage in a file, and ends the process if one hangs."""

    def announce(stage: Stage) -> None:
        stage_file.write_text(stage.name)
        faulthandler.dump_traceback_later(SECONDS_UNTIL_A_HANG, exit=True)

    try:
        yield announce
    finally:
        faulthandler.cancel_dump_traceback_later()


@dataclasses.dataclass
class Verdict:
    tally: properties.Tally = dataclasses.field(default_factory=properties.Tally)
    failure: str = ""  # Its kind.
    trace: str = ""


class Child:
    """A process that judges one case at a time, and is started anew when it has died."""

    def __init__(self, stage_file: Path) -> None:
        self._stage_file = stage_file
        self._pool: futures.Executor | None = None
        self._tasks = 0

    def submit(self, task: Callable[[Case, Path], object], case: Case) -> futures.Future:
        if self._tasks == MODELS_PER_CHILD:
            self.stop()
        self._pool = self._pool or futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), set_up_tensorflow
        )
        self._tasks += 1
        self._stage_file.write_text(Stage.REWRITING.name)
        return self._pool.submit(task, case, self._stage_file)

    def verdict(self, future: futures.Future, case: Case) -> Verdict:
        stage = self._stage_of_death(future)
        if stage is None:
            return future.result()
        if stage is Stage.REWRITTEN:  # It may be a race that the original has too.
            stage = self._stage_of_death(self.submit(repeat_original, case)) or stage
        if stage is not Stage.ORIGINAL:
            return Verdict(failure=f"the process crashed or hung while {stage.value}")
        verdict = Verdict()
        verdict.tally.outcomes["TensorFlow crashes or hangs on the original"] += 1
        return verdict

    def stop(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool, self._tasks = None, 0

    def _stage_of_death(self, future: futures.Future) -> Stage | None:
        if not isinstance(future.exception(), futures.BrokenExecutor):
            return None
        self.stop()
        return Stage[self._stage_file.read_text()]


def judge(case: Case, stage_file: Path) -> Verdict:
    verdict = Verdict()
    try:
        with watched(stage_file) as announce:
            properties.check(*case, verdict.tally, announce=announce)
    except Exception as error:
        verdict.failure, verdict.trace = kind_of(error), traceback.format_exc()
    return verdict


def repeat_original(case: Case, stage_file: Path) -> None:
    with watched(stage_file) as announce:
        properties.repeat_original(*case, announce)


def kind_of(error: Exception) -> str:
    """The start of the message, without the names and numbers that differ from model to model."""
    message = re.sub(r"'.*?'|\{\{.*?\}\}|\S*[\d/]\S*", "_", " ".join(str(error).split()))
    return f"{type(error).__name__}: {message[:90]}"


def keep_going(flags: argparse.Namespace, tally: properties.Tally, folder: Path) -> bool:
    rng, deadline = random.Random(flags.seed), time.monotonic() + 60 * flags.minutes
    failures, numbers, share_so_far = collections.defaultdict(list), itertools.count(1), 0.0

    def cases() -> Iterator[tuple[Case, Path]]:
        for drawn in numbers:
            # The limit on draws ends a run in which hardly any model passes.
            if time.monotonic() > deadline or drawn > 10 * flags.models:
                return
            if drawn % 250 == 0:
                print(f"{len(tally.passed)} of {drawn} have passed", flush=True)
            yield draw_case(rng, flags), folder / f"{drawn}.json"

    for setting, (share, switches) in ONEDNN_SETTINGS.items():
        os.environ.update(zip(ONEDNN_SWITCHES, switches, strict=True))
        before, share_so_far = len(tally.passed), share_so_far + share
        children = [Child(folder / f"stage_{job}") for job in range(flags.jobs)]
        goal = round(share_so_far * flags.models)
        for case, path, verdict in failures_until(goal, cases(), children, tally):
            write_case(*case, path)
            path.with_suffix(".txt").write_text(verdict.trace)
            failures[verdict.failure].append(f"--replay={path}  {','.join(case[1])}")
            print(f"{path.name}: {verdict.failure}", flush=True)
        print(f"{len(tally.passed) - before} have passed with oneDNN {setting}", flush=True)

    for kind, replays in sorted(failures.items()):
        print(f"\n{len(replays)} of {kind}", *replays, sep="\n    ")
    failed = sum(map(len, failures.values()))
    print(f"\n{len(tally.passed)} distinct models passed and {failed} failed.")
    return not failures and len(tally.passed) == flags.models


def failures_until(
    goal: int, cases: Iterator[tuple[Case, Path]], idle: list[Child], tally: properties.Tally
) -> Iterator[tuple[Case, Path, Verdict]]:
    """Has the children judge cases until `goal` models have passed in all, and then stops them."""
    busy = {}
    while True:
        while idle and len(tally.passed) + len(busy) < goal and (drawn := next(cases, None)):
            child = idle.pop()
            busy[child.submit(judge, drawn[0])] = child, *drawn
        if not busy:
            break
        for future in futures.wait(busy, return_when=futures.FIRST_COMPLETED).done:
            child, case, path = busy.pop(future)
            verdict = child.verdict(future, case)
            idle.append(child)
            tally.add(verdict.tally)
            if verdict.failure:
                yield case, path, verdict
    for child in idle:
        child.stop()


def stop_and_shrink(flags: argparse.Namespace, tally: properties.Tally, folder: Path) -> bool:
    failures = []

    @hypothesis.seed(flags.seed)
    @hypothesis.settings(properties.SETTINGS, max_examples=flags.models)
    @hypothesis.given(hypothesis.strategies.randoms(use_true_random=False))
    def holds(rng: random.Random) -> None:
        recipe, pipeline = draw_case(rng, flags)
        write_case(recipe, pipeline, folder / "case.json")
        try:
            with watched(folder / "stage") as announce:
                counted = None if failures else tally
                is_judged = properties.check(recipe, pipeline, counted, announce=announce)
        except Exception:
            failures.append((recipe, pipeline, traceback.format_exc()))
            raise
        hypothesis.assume(is_judged)

    try:
        holds()
    except Exception:
        if not failures:
            raise
        save_failure(*failures[-1], folder)
    return not failures


def save_failure(recipe: models.Recipe, pipeline: list[str], trace: str, folder: Path) -> None:
    write_case(recipe, pipeline, folder / "case.json")
    try:
        properties.check(recipe, pipeline, folder=folder)
        print("It passed when run again, which suggests a race.")
    except Exception:
        print("It failed again when run again.")
    print(f"{trace}\n{recipe}\nPipeline: {','.join(pipeline)}\nSaved in {folder}")


def write_case(recipe: models.Recipe, pipeline: list[str], path: Path) -> None:
    environment = {name: os.environ.get(name, "0") for name in ONEDNN_SWITCHES}
    case = {"recipe": dataclasses.asdict(recipe), "pipeline": pipeline, "environment": environment}
    path.write_text(json.dumps(case))


def read_case(path: Path) -> Case:
    case = json.loads(path.read_text())
    return models.Recipe(**case["recipe"]), case["pipeline"]


def print_tally(tally: properties.Tally, seconds: float) -> None:
    print(f"{'pass':28}{'runs':>7}{'changed':>9}")
    for name, runs in sorted(tally.runs.items()):
        print(f"{name:28}{runs:7}{tally.changes[name]:9}{tally.changes[name] / runs:6.0%}")
    counts = sorted((tally.changes_in_serve[name], name) for name in properties.passes_of_serve())
    print("Changed within serve:", ", ".join(f"{name} {count}" for count, name in counts))
    if idle := properties.idle_passes(tally):
        print(f"No model was changed by {', '.join(idle)}.")
    for outcome, count in sorted(tally.outcomes.items()):
        print(f"{count:7} {outcome}")
    print(f"{seconds:7.0f} CPU seconds")


if __name__ == "__main__":
    sys.exit(main())

"""Times the same work from the command line and from Python, in this checkout and in another."""

import argparse
import contextlib
import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras_models
import stopwatch
from stopwatch import CHECKOUT, Failure, Time

from benchmarks.common import (
    format_ratio,
    format_time,
    names_among,
    positive,
    print_header,
    print_row,
)
from benchmarks.serving_process import ServingProcess

_INTERFACES = {"cli": "Command line", "python": "Python"}
_DEMO = CHECKOUT / "testdata" / "demo"
# It imports nothing of the benchmarks but the stopwatch, since they need this checkout's package.
_PYTHON_LOOP = f"""
import gc, json, runpy, sys
import graphrewrite as gr
timed = runpy.run_path({stopwatch.__file__!r})["timed"]
replies, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    (setup, statement), names = json.loads(line), {{"gr": gr}}
    try:
        exec(setup, names)
        gc.collect()
        reply = timed(lambda: exec(statement, names))
    except Exception as error:
        reply = f"{{type(error).__name__}}: {{error}}"
    print(json.dumps(reply), file=replies, flush=True)
"""


class Case(NamedTuple):
    """One piece of work, as the words of a command and as a statement after an untimed setup."""

    words: Sequence[str]
    statement: str | None = None
    setup: str = ""


def add_arguments(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    add = parser.add_argument
    add("--only", type=names_among(names), default=names, help="some of the rows")
    add("--interfaces", type=names_among(_INTERFACES), default=list(_INTERFACES))
    add(
        "--models",
        type=lambda text: text.split(","),
        default=["demo", "resnet50"],
        help="demo, names of keras_models.py, or paths of SavedModels (default: demo,resnet50)",
    )
    add("--against", type=Path, help="another checkout, to time in turns with this one")
    add("--turns", type=positive, default=3)
    add("--no_warm_up", action="store_true", help="count the first turn too")


def compare(
    args: argparse.Namespace, cases_for: Callable[[Path, Path], Mapping[str, Case]]
) -> None:
    """`cases_for` takes a model, and an empty folder for the output."""
    checkouts = [CHECKOUT, *([args.against.resolve()] if args.against else [])]
    columns = [
        title
        for interface in args.interfaces
        for title in (_INTERFACES[interface], "Other checkout's time / ours")[: len(checkouts)]
    ]
    output = args.scratch / "output"
    for name in args.models:
        cases = cases_for(_model(name, args.cache), output)
        print_header(name, *columns)
        failures = []
        with contextlib.ExitStack() as stack:
            timers = {
                "cli": [functools.partial(_on_command_line, each) for each in checkouts],
                "python": [stack.enter_context(_python(each)) for each in checkouts],
            }
            for row in args.only:
                cells = []
                for interface in args.interfaces:
                    if interface == "python" and cases[row].statement is None:
                        cells += ["-"] * len(checkouts)
                        continue
                    turns = [_Turn(timer, cases[row], output) for timer in timers[interface]]
                    cells += _cells(turns, args)
                    failures += [f"{row}: {turn.failure}" for turn in turns if turn.failure]
                print_row(f"`{row}`", *cells)
        print("".join(f"\n- {failure}" for failure in dict.fromkeys(failures)))


class _Turn:
    """Work that has failed is not tried again."""

    def __init__(self, timer: Callable[[Case], Time], case: Case, output: Path) -> None:
        self._timer, self._case, self._output = timer, case, output
        self.failure = ""

    def __call__(self) -> Time | None:
        shutil.rmtree(self._output, ignore_errors=True)
        self._output.mkdir()
        try:
            return None if self.failure else self._timer(self._case)
        except Failure as failure:
            self.failure = " ".join(str(failure).split())[:200]
            return None


def _cells(turns: Sequence[_Turn], args: argparse.Namespace) -> list[str]:
    ours, *others = stopwatch.in_turns(turns, args.turns, warm_up=not args.no_warm_up)
    if turns[0].failure:
        return ["fails", *["-"] * len(others)]
    ratios = (
        "fails" if turn.failure else format_ratio(stopwatch.ratio(theirs, ours))
        for turn, theirs in zip(turns[1:], others, strict=True)
    )
    return [format_time(stopwatch.median(ours)), *ratios]


def _on_command_line(checkout: Path, case: Case) -> Time:
    words = ["-m", "graphrewrite", *case.words]
    return stopwatch.timed(lambda: stopwatch.run_python(*words, checkout=checkout))


@contextlib.contextmanager
def _python(checkout: Path) -> Iterator[Callable[[Case], Time]]:
    """A process that lives on from case to case, so that imports are paid in the warm-up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", _PYTHON_LOOP]
    with subprocess.Popen(command, **pipes, **stopwatch.python_in(checkout)) as process:

        def time(case: Case) -> Time:
            print(json.dumps([case.setup, case.statement]), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline() or '"the process crashed"')
            if isinstance(reply, str):
                raise Failure(reply)
            return Time(*reply)

        yield time


def _model(name: str, cache: Path) -> Path:
    if name in keras_models.MODELS and not (cache / name).exists():
        with ServingProcess() as process:
            process.call(keras_models.export, name, cache)
    if name in keras_models.MODELS:
        return cache / name
    return _DEMO if name == "demo" else Path(name).resolve()

"""What can fail on a model, and when two failures count as the same."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import shlex
import signal
import subprocess
import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from graphrewrite.errors import Error, UsageError, suggestion
from graphrewrite.execution.observing.observe import choose_entry
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.copies import on_disk, reopened
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.targets.attempts import attempt
from graphrewrite.targets.conversion import convert_model
from graphrewrite.targets.obstacles import Obstacle
from graphrewrite.targets.registry import CONVERTERS
from graphrewrite.verification.results import Outcome, Verification
from graphrewrite.verification.verifier import compare_models
from graphrewrite.writers.saving import save

JUDGING_OPTIONS = ("rtol", "atol", "min_cosine", "min_top1", "seed", "allow_unsafe")
_SHELL_CANNOT_RUN = (126, 127)


@dataclass(frozen=True)
class Failure:
    """`causes` is what stays the same as the model shrinks, the main one first."""

    kind: Literal["error", "answers", "broken_result", "refusal", "exit_code"]
    causes: Sequence[Hashable]
    message: str

    def repeats(self, original: Failure) -> bool:
        """Whether this still shows the original's main cause."""
        return self.kind == original.kind and original.causes[0] in self.causes

    @property
    def depends_on_inputs(self) -> bool:
        """Whether it takes a call of the model to show it."""
        return self.kind in ("answers", "broken_result")


class NoFailure(Exception):
    """The message says what happened instead."""


class Trial(abc.ABC):
    """Something to do with a model, which may fail."""

    @abc.abstractmethod
    def failure(
        self, model: Model, options: Options, folder: Path, original: Failure | None
    ) -> Failure:
        """Tries a model that is on disk, or raises `NoFailure`.

        Work that cannot show the `original` failure may be left out.
        """

    @abc.abstractmethod
    def command(self, path: str, flags: Sequence[str]) -> str:
        """The command line that does the same. `flags` say how to read and judge the model."""


@dataclass(frozen=True)
class PipelineTrial(Trial):
    """A pipeline raises an error, or its result does not agree with its input."""

    steps: Sequence[Step]
    plugins: Sequence[str]

    def failure(
        self, model: Model, options: Options, folder: Path, original: Failure | None
    ) -> Failure:
        result = reopened(model)
        try:
            report = run_pipeline(result, self.steps)
            written = on_disk(result, folder / "rewritten")
        except UsageError:
            raise
        except Error as error:
            return Failure("error", [(error.pass_name, *_origin(error))], str(error))
        if not report.changed or (original and original.kind == "error"):
            raise NoFailure("the pipeline does not change it")
        is_edit = any(each.changed and each.guarantee == "edit" for each in report.passes)
        return _disagreement(compare_models(model, written, options, may_change_interface=is_edit))

    def command(self, path: str, flags: Sequence[str]) -> str:
        words = ["rewrite", path, f"rewritten{Path(path).suffix}", "--dry_run", "--verify"]
        words += [f"--passes={format_pipeline(self.steps)}", *flags]
        return shlex.join(["graphrewrite", *words, *(f"--plugin={p}" for p in self.plugins)])


class ConversionTrial(Trial):
    """`convert` refuses the model, or its result does not agree with the model."""

    def __init__(self, target: str) -> None:
        if target not in CONVERTERS:
            hint = suggestion(target, CONVERTERS) or f" There are {', '.join(CONVERTERS)}."
            raise UsageError(f"There is no converter for '{target}'.{hint}")
        self._converter = CONVERTERS[target]
        self._converter.check_installed(to_run=True)

    def failure(
        self, model: Model, options: Options, folder: Path, original: Failure | None
    ) -> Failure:
        if original is None or original.kind == "refusal":
            if obstacles := self._obstacles(model, options, folder):
                first = obstacles[0]
                message = first.message + f", at {first.path}" * bool(first.path)
                return Failure("refusal", list(map(_cause, obstacles)), message)
            if original:
                raise NoFailure("it converts")
        output = folder / f"converted{self._converter.suffix}"
        result = convert_model(self._converter, model.copy(), output, options)
        return _disagreement(result.verification)

    def _obstacles(self, model: Model, options: Options, folder: Path) -> list[Obstacle]:
        """Those that `convert` reports, if it meets some in each of its attempts."""
        converter, entry = self._converter, choose_entry(model, None)
        found: list[Obstacle] = []
        with shared_worker() as worker:
            for steps in [*converter.pipelines(model, entry), []]:
                tried = attempt(
                    converter, model, entry, steps, options.op_libraries, folder, worker
                )
                if not tried.converted.obstacles:
                    return []
                found = tried.converted.obstacles if steps else found
        return found

    def command(self, path: str, flags: Sequence[str]) -> str:
        output = f"converted{self._converter.suffix}"
        return shlex.join(["graphrewrite", "convert", path, output, *flags])


class CommandTrial(Trial):
    """A shell command exits with a code other than 0. It gets a copy of the model, named `name`."""

    def __init__(self, template: str, name: str) -> None:
        if "{}" not in template:
            raise UsageError("The command needs {} where the path of the model goes.")
        self._template, self._name = template, name

    def failure(
        self, model: Model, options: Options, folder: Path, original: Failure | None
    ) -> Failure:
        path, log = folder / "given" / self._name, folder / "log"
        path.parent.mkdir()
        save(model, path)
        with log.open("wb") as stream:
            status = _run_in_shell(self.command(str(path), ()), stream.fileno(), options.timeout)
        if not status:
            raise NoFailure("the command exits with 0")
        lines = log.read_text(errors="replace").replace(str(path), self._name).strip().splitlines()
        last_line = f": {lines[-1][:300]}" if lines else ""
        if status in _SHELL_CANNOT_RUN:
            raise UsageError(f"The command cannot be run{last_line}")
        return Failure("exit_code", [status], f"The command exits with {status}{last_line}")

    def command(self, path: str, flags: Sequence[str]) -> str:
        return self._template.replace("{}", shlex.quote(path))


def _run_in_shell(command: str, log: int, seconds: float) -> int:
    process = subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise UsageError(f"The command did not end within {seconds:g} s; see --timeout.") from None
    finally:
        with contextlib.suppress(ProcessLookupError):  # The shell's children end with it.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _disagreement(verification: Verification) -> Failure:
    if verification.outcome is Outcome.EQUAL:
        raise NoFailure("the result gives the same answers")
    if verification.outcome is Outcome.UNVERIFIED:
        raise NoFailure(f"the result cannot be verified. {'. '.join(verification.obstacles[:1])}")
    for each in verification.comparisons:
        if each.outcome is Outcome.DIFFERENT:
            return Failure("answers", [None], f"Other answers for {each.name}: {each.reason}")
    return Failure("broken_result", [None], verification.differences[0])


def _origin(error: BaseException) -> tuple[type, str, int | None]:
    """The type of the first exception in a chain, and the line that raised it."""
    while error.__cause__ and error.__cause__.__traceback__:
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno


def _cause(obstacle: Obstacle) -> str:
    """Its op. Without one, all that tells two refusals apart is their words."""
    return obstacle.op or re.sub(r"\S*[\d/_'\"]\S*|\s", "", obstacle.message)

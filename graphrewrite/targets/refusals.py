"""Words a refusal, with a command that has been seen to work where there is one."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphrewrite import urls
from graphrewrite.display import listed
from graphrewrite.errors import ModelError, PassBug, PassError, UsageError
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import PathLike, command_for
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import format_pipeline
from graphrewrite.runtime.worker.converters import LOWEST_DEFAULT_OPSET
from graphrewrite.targets.attempts import Attempt, describe_writes
from graphrewrite.targets.converters import TfLite
from graphrewrite.targets.obstacles import obstacle_lines
from graphrewrite.targets.onnx.converter import Onnx
from graphrewrite.targets.search import Search


@dataclass(frozen=True)
class Command:
    """The command line that stands for a conversion."""

    start: str
    output: str
    flags: Sequence[str]
    steps: Sequence[Step]

    @classmethod
    def of(
        cls,
        model: Model,
        output: PathLike,
        signature: str | None,
        steps: Sequence[Step],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> Command:
        given = {"signature": signature, "inputs": ",".join(inputs), "outputs": ",".join(outputs)}
        flags = [f"--{flag}={shlex.quote(value)}" for flag, value in given.items() if value]
        return cls(command_for("convert", model), urls.redacted(output), flags, steps)

    def line(self, *more: str) -> str:
        passes = [f"--passes={shlex.quote(format_pipeline(self.steps))}"] if self.steps else []
        return " ".join([f"  {self.start}", shlex.quote(self.output), *self.flags, *passes, *more])


def refusal(search: Search, tried: Attempt, command: Command, *, has_split: bool) -> str:
    """The obstacles, and what to do about them."""
    subject = "The model without its preprocessing" if tried.front else "The model"
    title, pipeline = search.converter.title, format_pipeline(tried.steps)
    lines = [
        f"{subject} does not convert to {title}, after {pipeline}.",
        *obstacle_lines(tried.converted.obstacles),
    ]
    if tried.written_variables and search.converter.keeps_state:
        lines.append(f"{describe_writes(tried.written_variables)}.")
    lines += next(_remedies(search, tried, command, has_split=has_split), [])
    lines.append(
        "To leave an op out, name the tensors around it with --inputs and --outputs, and do that "
        "step in the application."
    )
    return "\n".join(lines)


def _remedies(
    search: Search, tried: Attempt, command: Command, *, has_split: bool
) -> Iterator[list[str]]:
    """Each has been converted and compared. Those that change least come first."""
    converter = search.converter
    kept = ["--preprocessing=DIR"] if has_split else []

    def works(other: Search) -> bool:
        return bool(other.best(may_split=has_split).verification)

    if isinstance(converter, Onnx) and converter.opset:
        is_old = converter.opset <= LOWEST_DEFAULT_OPSET
        if is_old and works(replace(search, converter=replace(converter, opset=None))):
            yield [f"It needs a later opset than {converter.opset}:", command.line(*kept)]
        kept.append(f"--opset={converter.opset}")
    is_stopped_by_state = tried.written_variables and not converter.keeps_state
    found = None if has_split or is_stopped_by_state else search.split()
    if found and found.verification and (front := found.attempt.front):
        yield [
            f"It converts from {listed(front.tensors)} on, behind a SavedModel:",
            command.line(*kept, "--preprocessing=DIR"),
        ]
    step = None if is_stopped_by_state or tried.converted.missing_ops else _pinning(search)
    if step and (pinned := _after(step, search)) and works(pinned):
        with_step = replace(command, steps=[*command.steps, step])
        yield ["It converts with fixed shapes, such as these:", with_step.line(*kept)]
    for other in (Onnx(), TfLite()):
        is_usable = other.name != converter.name and _is_installed(other)
        if is_usable and works(replace(search, converter=other)):
            renamed = replace(command, output=os.path.splitext(command.output)[0] + other.suffix)
            yield [f"It converts to {other.title}:", renamed.line(*kept[:has_split])]


def _pinning(search: Search) -> Step | None:
    free = [
        k for k, port in search.entry.inputs.items() if port.shape is None or None in port.shape
    ]
    sample = search.reference.sample_shapes() if free else {}
    shapes = {key: list(sample[key]) for key in free if key in sample}
    return SetInputShapes(shapes=shapes) if shapes else None


def _after(step: Step, search: Search) -> Search | None:
    model = search.model.copy()
    try:
        run_pipeline(model, [step])
        return replace(
            search, model=model, entry=interface_of(model).entries[search.entry.signature]
        )
    except PassBug:
        raise
    except (ModelError, PassError, UsageError):
        return None


def _is_installed(converter: Onnx | TfLite) -> bool:
    try:
        converter.check_installed(to_run=True)
    except UsageError:
        return False
    return True

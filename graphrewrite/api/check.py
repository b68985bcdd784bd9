"""`check`: what is broken in a model, and what would stop it on a target."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphrewrite.display import Block, Preformatted, Result, counted
from graphrewrite.errors import UsageError
from graphrewrite.escaping import printable
from graphrewrite.ir.query.check import Problem
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models
from graphrewrite.targets.obstacles import Obstacle, obstacle_lines
from graphrewrite.targets.outside_files import file_problems
from graphrewrite.views.problems import format_problems, problems_to_dict
from graphrewrite.views.xla_programs import XlaProgram, format_programs, xla_programs

_HOSTS = ("cpu", "gpu")
TARGETS = (*_HOSTS, "serving", "onnx", "tflite", "opencv")


@dataclass(frozen=True, kw_only=True, repr=False)
class Check(Result):
    """The result of `check`. It is true when nothing worse than a warning was found."""

    problems: tuple[Problem, ...]
    target: str | None = None
    obstacles: tuple[Obstacle, ...] = ()
    """Each has `severity`, `message`, `op`, `function`, `node`, `path` and `fix`."""
    xla_programs: tuple[XlaProgram, ...] = ()
    """Each has `function`, `node`, `platforms`, `version`, `stablehlo_version` and `ops`."""

    def __bool__(self) -> bool:
        findings: list[Problem | Obstacle] = [*self.problems, *self.obstacles]
        return all(finding.severity != "error" for finding in findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid as JSON."""
        summary = problems_to_dict(self.problems)
        if self.xla_programs:
            summary["xla_programs"] = list(map(dataclasses.asdict, self.xla_programs))
        if self.target:
            obstacles = list(map(dataclasses.asdict, self.obstacles))
            summary |= {"target": self.target, "obstacles": obstacles}
        return summary

    def _blocks(self) -> Iterator[Block]:
        if self.xla_programs:
            yield Preformatted(format_programs(self.xla_programs))
        if self.problems or not self.target:
            yield Preformatted(format_problems(self.problems))
        if self.target:
            totals = Counter(obstacle.severity for obstacle in self.obstacles)
            found = (
                f"{counted(totals['error'], 'blocker')}, {counted(totals['warning'], 'warning')}"
            )
            verdict = f"Target {self.target}: {found if totals else 'no blockers'}."
            yield Preformatted(
                "\n".join([*map(printable, obstacle_lines(self.obstacles)), verdict])
            )


def check(
    model: ModelOrPath,
    *,
    target: str | None = None,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Check:
    """Finds what is broken in a model, and with `target` also what would stop it there.

    A target is a host, `cpu` or `gpu`; `serving`, for a stock TensorFlow Serving on a CPU; or one
    of `onnx`, `tflite` and `opencv`, whose converter is then run. `tags`, `inputs` and `outputs`
    are for opening a path, as in `load`.
    """
    if target not in (None, *TARGETS):
        raise UsageError(f"There is no target {target!r}. There are: {', '.join(TARGETS)}.")
    (model,) = open_models([model], tags, inputs, outputs, op_libraries)
    problems = (*model.check(), *file_problems(model))
    obstacles: list[Obstacle] = []
    # These import every pass, which a plain check should not pay for.
    if target in _HOSTS:
        from graphrewrite.targets.hosts import obstacles_on_host

        obstacles = obstacles_on_host(model, target.upper())
    elif target == "serving":
        from graphrewrite.targets.serving.verdict import check_serving

        problems, obstacles = check_serving(model, problems)
    elif target:
        from graphrewrite.targets.attempts import obstacles_to

        obstacles = obstacles_to(target, model, op_libraries)
    return Check(
        problems=problems,
        target=target,
        obstacles=tuple(obstacles),
        xla_programs=tuple(xla_programs(model)),
    )

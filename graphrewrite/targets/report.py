"""Asks a target by name, and words its answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from graphrewrite.escaping import printable
from graphrewrite.ir.model import Model
from graphrewrite.targets.converters import obstacles_to_onnx, obstacles_to_tflite
from graphrewrite.targets.hosts import obstacles_on_host
from graphrewrite.targets.obstacles import Obstacle
from graphrewrite.views.words import counted

_PATHS_SHOWN = 3


def find_obstacles(model: Model, target: str, op_libraries: list[str]) -> list[Obstacle]:
    if target == "onnx":
        return obstacles_to_onnx(model, op_libraries)
    if target == "tflite":
        return obstacles_to_tflite(model, op_libraries)
    return obstacles_on_host(model, target.upper())


def format_obstacles(target: str, obstacles: Sequence[Obstacle]) -> str:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for obstacle in obstacles:
        paths = groups.setdefault((obstacle.severity, obstacle.message, obstacle.fix), [])
        paths += [obstacle.path] if obstacle.path else []
    lines = []
    for (severity, message, fix), paths in sorted(groups.items()):
        lines += [f"{severity}: {message}", *(f"  at {path}" for path in paths[:_PATHS_SHOWN])]
        if len(paths) > _PATHS_SHOWN:
            lines.append(f"  and {len(paths) - _PATHS_SHOWN:,} more; --json lists all")
        if fix:
            lines.append(f'  fix: --passes="{fix}"')
    totals = Counter(obstacle.severity for obstacle in obstacles)
    found = f"{counted(totals['error'], 'blocker')}, {counted(totals['warning'], 'warning')}"
    return "\n".join(
        [*map(printable, lines), f"Target {target}: {found if lines else 'no blockers'}."]
    )

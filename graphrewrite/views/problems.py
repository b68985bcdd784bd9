"""What `check` found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from graphrewrite.display import counted
from graphrewrite.escaping import printable
from graphrewrite.ir.query.check import Problem

_SHOWN_OF_A_KIND = 10


def format_problems(problems: Sequence[Problem]) -> str:
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.severity, problem.kind), []).append(problem)
    lines = []
    for _, group in sorted(groups.items()):
        lines += [printable(str(problem)) for problem in group[:_SHOWN_OF_A_KIND]]
        if len(group) > _SHOWN_OF_A_KIND:
            lines.append(f"  and {len(group) - _SHOWN_OF_A_KIND:,} more such; --json lists all")
    totals = Counter(problem.severity for problem in problems)
    summary = f"{counted(totals['error'], 'error')}, {counted(totals['warning'], 'warning')}."
    return "\n".join([*lines, summary if problems else "No problems."])


def problems_to_dict(problems: Sequence[Problem]) -> dict[str, Any]:
    fields = ("severity", "kind", "function", "node", "message")
    return {"problems": [{name: getattr(problem, name) for name in fields} for problem in problems]}

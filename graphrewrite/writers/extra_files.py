"""Files that a command writes besides a model, such as a report or a trace."""

from __future__ import annotations

import os
from pathlib import Path

from graphrewrite import urls
from graphrewrite.errors import UsageError
from graphrewrite.ir.model import Model
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_outside_input


def check_extra_file(
    model: Model,
    path: str | os.PathLike[str],
    flag: str,
    *,
    output: str | os.PathLike[str] | None = None,
) -> None:
    """Refuses, before any long work, a path that is unwritable or part of the input or output."""
    atomic.check_writable(path)
    check_outside_input(model, path)
    if output is not None:
        ours, theirs = _comparable(path), _comparable(output)
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise UsageError(f"{flag} must lie apart from the output, {output}.")


def _comparable(path: str | os.PathLike[str]) -> Path:
    path = urls.localized(path)
    return Path(path) if urls.is_url(path) else Path(path).resolve()

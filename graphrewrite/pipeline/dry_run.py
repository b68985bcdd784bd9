"""Which passes would change a model, found out by starting each of them on a copy."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import io
from collections.abc import Iterable, Iterator
from typing import Any

from graphrewrite.errors import Error
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import GraphPass, ModelPass, Pass, Step, default_of, options_of
from graphrewrite.pipeline.runner import run_pass
from graphrewrite.runtime import tf_import


class Forecast(enum.IntEnum):
    """What a pass would do, if it alone ran on a model."""

    NO_CHANGE = enum.auto()
    CHANGE = enum.auto()
    NEEDS_TENSORFLOW = enum.auto()
    FAILS = enum.auto()


def passes_without_options(steps: Iterable[type[Step]]) -> list[Pass]:
    """Those that can be run by their name alone."""
    passes: list[Pass] = []
    for step in steps:
        has_defaults = all(default_of(o) is not dataclasses.MISSING for o in options_of(step))
        if issubclass(step, GraphPass | ModelPass) and has_defaults:
            with contextlib.suppress(Error):  # It wants at least one of its options.
                passes.append(step())
    return passes


def forecast(
    model: Model, passes: Iterable[Pass], copy: Model | None = None
) -> dict[str, Forecast]:
    """What each pass would do, if it alone ran on the model as it is. `model` is left intact.

    `copy` is an unedited copy of it to use up first. Indexing a new one costs more than most tries.
    """
    results = {}
    for step in passes:
        copy = copy or model.copy()
        with recording(copy) as changes:
            result = results[step.name] = _try(copy, step)
        if changes or result in (Forecast.CHANGE, Forecast.FAILS):
            copy = None  # Only an untouched copy is used again.
    return results


def _try(model: Model, step: Pass) -> Forecast:
    # An edit pass runs to its end, since it may make preliminary edits and then fail.
    watch = contextlib.nullcontext() if step.guarantee == "edit" else _stopping_at_first_edit(model)
    try:
        with tf_import.withheld(), watch, contextlib.redirect_stdout(io.StringIO()):
            return Forecast.CHANGE if run_pass(model, step).changed else Forecast.NO_CHANGE
    except _Edited:
        return Forecast.CHANGE
    except tf_import.Withheld:
        return Forecast.NEEDS_TENSORFLOW
    except Error:
        return Forecast.FAILS


class _Edited(BaseException):
    """Raised in the middle of an edit, which leaves the model unusable."""


@contextlib.contextmanager
def _stopping_at_first_edit(model: Model) -> Iterator[None]:
    """Raises `_Edited` when anything that was there is changed. Adding is not yet a change.

    Running each pass to its end would take three times as long.
    """
    model._journal.records.append(_RaisingRecord())
    try:
        yield
    finally:
        model._journal.records.pop()


class _RaisingRecord(Changes[Node]):
    def __init__(self) -> None:
        super().__init__()
        self.changed = _RaisingDict()

    def __setattr__(self, name: str, value: Any) -> None:
        if value:  # A count has become nonzero.
            raise _Edited
        super().__setattr__(name, value)


class _RaisingDict(dict[Node, None]):
    def __setitem__(self, node: Node, value: None) -> None:
        raise _Edited

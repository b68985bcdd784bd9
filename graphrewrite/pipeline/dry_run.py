"""Which passes would change a model, found out by starting each of them on a copy."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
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


def forecast(model: Model, passes: Sequence[Pass]) -> dict[str, Forecast]:
    """What each pass would do, if it alone ran on the model as it is. `model` is left intact."""
    results: list[Forecast] = []
    while rest := passes[len(results) :]:
        results += _try_in_fork(model, rest) or _try_until_edited(model.copy(), rest)
    return {step.name: result for step, result in zip(passes, results, strict=True)}


def _try_in_fork(model: Model, passes: Sequence[Pass]) -> list[Forecast]:
    """A fork is a copy that is already indexed. It is not safe beside TensorFlow's threads."""
    if sys.platform != "linux" or tf_import.is_imported():
        return []
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # It is about the progress thread.
        child = os.fork()
    if not child:
        try:
            os.write(writing, bytes(_try_until_edited(model, passes)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        results = pipe.read()
    with contextlib.suppress(ChildProcessError):  # Where SIGCHLD is ignored, it is gone already.
        os.waitpid(child, 0)
    return list(map(Forecast, results))


def _try_until_edited(model: Model, passes: Sequence[Pass]) -> list[Forecast]:
    results = []
    for step in passes:
        with recording(model) as changes:
            results.append(_try(model, step))
        if changes or results[-1] in (Forecast.CHANGE, Forecast.FAILS):
            break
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

"""Which passes would change a model, found out by starting each of them on a copy."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import io
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from graphrewrite.errors import Error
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
    model: Model, passes: Iterable[Pass], reload: Callable[[], Model]
) -> dict[str, Forecast]:
    """What each pass would do, if it alone ran on the model as it is. `model` is left intact."""
    passes = list(passes)
    results: list[Forecast] = []
    while pending := passes[len(results) :]:
        results += _try_in_fork(model, pending) or _try_until_edited(reload(), pending)
    return {step.name: result for step, result in zip(passes, results, strict=True)}


def _try_until_edited(model: Model, passes: Sequence[Pass]) -> Iterator[Forecast]:
    for step in passes:
        yield (result := _try(model, step))
        if result is not Forecast.NO_CHANGE:
            return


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


def _try_in_fork(model: Model, passes: Sequence[Pass]) -> list[Forecast] | None:
    """A fork is a free copy, but is safe neither on other systems nor with TensorFlow's threads."""
    if sys.platform != "linux" or tf_import.is_imported():
        return None
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as scratch:
        answers = Path(scratch, "answers")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The child uses no threads.
            child = os.fork()
        if not child:
            try:
                tempfile.tempdir = scratch  # The child ends without cleaning up.
                answers.write_bytes(bytes(_try_until_edited(model, passes)))
            finally:
                os._exit(0)
        try:
            os.waitpid(child, 0)
        except KeyboardInterrupt:
            os.kill(child, signal.SIGKILL)
            raise
        return list(map(Forecast, answers.read_bytes()))
    return None


class _Edited(BaseException):
    """Raised in the middle of an edit, which leaves the model unusable."""


@contextlib.contextmanager
def _stopping_at_first_edit(model: Model) -> Iterator[None]:
    """Raises `_Edited` when anything that was there is changed. Adding is not yet a change."""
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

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
from collections.abc import Callable, Iterable

from graphrewrite.errors import Error
from graphrewrite.ir.model import Model
from graphrewrite.ir.tripwire import Tripped, tripwire
from graphrewrite.pipeline.passes import GraphPass, ModelPass, Pass, Step, default_of, options_of
from graphrewrite.pipeline.runner import run_pass
from graphrewrite.runtime import importing


class Forecast(enum.IntEnum):
    """The values are the exit codes of a trial's process."""

    NO_CHANGE = 10
    CHANGE = 11
    NEEDS_TENSORFLOW = 12
    FAILS = 13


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
    # A fork is a free copy, but is safe neither on other systems nor with TensorFlow's threads.
    if sys.platform == "linux" and not importing.is_imported():
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as scratch:
            passes = list(passes)
            return {step.name: _try_in_fork(model, step, scratch) for step in passes}
    forecasts, copy = {}, None
    for step in passes:
        copy = copy or reload()
        forecasts[step.name] = _try(copy, step)
        if forecasts[step.name] is not Forecast.NO_CHANGE:
            copy = None
    return forecasts


def _try(model: Model, step: Pass) -> Forecast:
    try:
        with importing.withheld(), tripwire(model), contextlib.redirect_stdout(io.StringIO()):
            return Forecast.CHANGE if run_pass(model, step).changed else Forecast.NO_CHANGE
    except Tripped:
        return Forecast.CHANGE
    except importing.Withheld:
        return Forecast.NEEDS_TENSORFLOW
    except Error:
        return Forecast.FAILS


def _try_in_fork(model: Model, step: Pass, scratch: str) -> Forecast:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads that it never needs.
        child = os.fork()
    if not child:
        result = Forecast.FAILS
        try:
            tempfile.tempdir = scratch  # The child ends without cleaning up.
            result = _try(model, step)
        finally:
            os._exit(result)
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        os.kill(child, signal.SIGKILL)
        raise
    return Forecast(code) if code in tuple(Forecast) else Forecast.FAILS

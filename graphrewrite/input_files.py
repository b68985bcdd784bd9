"""The files that the running command reads besides its model. No writer may touch them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

ArgumentsT = ParamSpec("ArgumentsT")
ResultT = TypeVar("ResultT")

# The keywords and flags that name inputs, in whichever command has them.
_OPTIONS = ("feeds", "expected", "config", "flag_files", "op_libraries")

_PATHS: ContextVar[list[str]] = ContextVar("input_files")


@contextlib.contextmanager
def command_scope(options: dict[str, object]) -> Iterator[None]:
    """Protects the files that a command's options name, and those added until it ends."""
    token = _PATHS.set(current())
    try:
        for value in map(options.get, _OPTIONS):
            add(*value if isinstance(value, list | tuple) else [value])
        yield
    finally:
        _PATHS.reset(token)


def protected(command: Callable[ArgumentsT, ResultT]) -> Callable[ArgumentsT, ResultT]:
    """Runs a library function that writes files in a `command_scope` of its keywords."""

    @functools.wraps(command)
    def run(*args: ArgumentsT.args, **kwargs: ArgumentsT.kwargs) -> ResultT:
        with command_scope(kwargs):
            return command(*args, **kwargs)

    return run


def add(*values: object) -> None:
    """Protects those values that are paths or URLs. Outside a command it does nothing."""
    _PATHS.get([]).extend(os.fspath(v) for v in values if v and isinstance(v, str | os.PathLike))


def current() -> list[str]:
    return list(_PATHS.get([]))

"""Whether the values of a pass's options fit their annotations."""

from __future__ import annotations

import collections.abc
import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

from graphrewrite.errors import UsageError
from graphrewrite.pipeline.base import Step, options_of

_LITERAL_TYPES = (bool, int, float, complex, str, bytes, type(None), list, tuple, set, dict)


def check_types(step: type[Step], given: Mapping[str, Any]) -> None:
    """Refuses literals of the wrong type. Other objects, such as arrays, are left to the pass."""
    try:
        hints = typing.get_type_hints(step)
    except NameError:  # A plugin's annotations may name what only its type checker imports.
        return
    for option in options_of(step):
        name = option.name
        if name in given and not _fits(given[name], hints.get(name, Any)):
            wanted = describe_type(option)
            raise UsageError(
                f"The option {name} of {step.name} takes {wanted}, not {given[name]!r}."
            )


def describe_type(option: dataclasses.Field[Any]) -> str:
    hint = option.type
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")


def _fits(value: Any, hint: Any) -> bool:
    if type(value) not in _LITERAL_TYPES and value is not Ellipsis:
        return True
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, choice) for choice in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (dict, collections.abc.Mapping):
        keys, items = arguments
        pairs = value.items() if isinstance(value, dict) else None
        return pairs is not None and all(_fits(k, keys) and _fits(v, items) for k, v in pairs)
    if origin in (list, tuple, collections.abc.Sequence):
        is_uniform = origin is not tuple or arguments[-1] is Ellipsis
        item = arguments[0] if is_uniform else Any
        return isinstance(value, list | tuple) and all(_fits(v, item) for v in value)
    if hint in (bool, int, str, bytes, type(None)):
        return type(value) is hint
    return type(value) in (int, float) if hint is float else True

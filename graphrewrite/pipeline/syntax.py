"""Pipeline text: a list of calls with literal arguments, which is parsed and never evaluated."""

from __future__ import annotations

import ast
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from graphrewrite.errors import UsageError, suggestion
from graphrewrite.pipeline.base import Step, default_of, options_of
from graphrewrite.pipeline.option_types import check_types, describe_type

_EXAMPLE = "fold_device_index(device='CPU'),fold_branches"


def format_pipeline(steps: Iterable[Step]) -> str:
    return ",".join(map(str, steps))


def parse_pipeline(text: str, table: Mapping[str, type[Step]]) -> list[Step]:
    """The steps that `text` names, looked up in `table`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(f"[{text}\n]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = (
            error.msg.split(".")[0] if isinstance(error, SyntaxError) else "it is not plain text"
        )
        raise UsageError(f"Cannot parse the pipeline: {cause}. Write it like {_EXAMPLE}") from None
    if not isinstance(tree, ast.List):
        raise UsageError(f"A pipeline is a list of passes, like {_EXAMPLE}")
    return [_parse_step(item, table) for item in tree.elts]


def find_step(name: str, table: Mapping[str, type[Step]]) -> type[Step]:
    if name not in table:
        hint = suggestion(name, table) or " `graphrewrite passes` lists them."
        raise UsageError(f"There is no pass named '{name}'.{hint}")
    return table[name]


def _parse_step(tree: ast.expr, table: Mapping[str, type[Step]]) -> Step:
    match tree:
        case ast.Name(name):
            return _build(find_step(name, table), {})
        case ast.Call(ast.Name(name), positional, keywords):
            step = find_step(name, table)
            if positional or any(keyword.arg is None for keyword in keywords):
                listed = ", ".join(f"{option.name}=..." for option in options_of(step))
                raise UsageError(f"Give the options of {name} by name: {name}({listed})")
            given = {str(keyword.arg): _literal(name, keyword) for keyword in keywords}
            if len(given) < len(keywords):
                raise UsageError(f"An option of {name} is given twice.")
            return _build(step, given)
    raise UsageError(f"A pipeline holds only passes and their options, like {_EXAMPLE}")


def _literal(name: str, keyword: ast.keyword) -> Any:
    try:
        return ast.literal_eval(keyword.value)
    except (ValueError, TypeError, RecursionError):
        raise UsageError(
            f"The option {keyword.arg} of {name} must be a Python literal: a 'quoted' string, a "
            "number, True, False, None, a list or a dict."
        ) from None


def _build(step: type[Step], given: dict[str, Any]) -> Step:
    options = {option.name: option for option in options_of(step)}
    for name in given:
        if name not in options:
            hint = suggestion(name, options) or f" It has: {', '.join(options) or 'none'}."
            raise UsageError(f"{step.name} has no option '{name}'.{hint}")
    check_types(step, given)
    for name, option in options.items():
        if name not in given and default_of(option) is dataclasses.MISSING:
            raise UsageError(f"{step.name} needs the option {name} ({describe_type(option)}).")
    return step(**given)

"""Passes from elsewhere: a module, a file, or the entry points of installed packages."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, get_args

from graphrewrite import input_files
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.pipeline.base import GraphPass, Guarantee, ModelPass, Preset, Step
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.rules import AnyRule, Rules

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "graphrewrite.passes"


def load_plugin(plugin: str) -> list[type[Step]]:
    """The passes and rules of a module or `.py` file: its `__all__`, or else those it defines."""
    with _naming_the_origin(f"the plugin {plugin}"):
        module = _import_file(Path(plugin)) if plugin.endswith(".py") else _import_module(plugin)
        input_files.add(getattr(module, "__file__", None))
        if hasattr(module, "__all__"):
            offered = [getattr(module, name) for name in module.__all__]
        else:
            public = (item for name, item in vars(module).items() if not name.startswith("_"))
            offered = [item for item in public if _is_defined_in(module, item)]
        steps = [_as_step(item) for item in offered if _is_runnable(item)]
        if not steps:
            raise UsageError("it defines no GraphPass or ModelPass with a `run`, and no rule")
    return steps


def installed_entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points  # Slow, as is the search.

    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: (e.name, e.value))


def load_entry_point(entry: EntryPoint) -> type[Step]:
    with _naming_the_origin(describe_entry_point(entry)):
        item = entry.load()
        if not _is_runnable(item):
            raise UsageError(f"{entry.value} is not a pass or a rule; write it as module:Class")
        step = _as_step(item)
        if step.name != entry.name:
            raise UsageError(f"its pass is named '{step.name}', so the entry point must be too")
    return step


def describe_entry_point(entry: EntryPoint) -> str:
    return f"the entry point '{entry.name}' of {entry.dist.name if entry.dist else entry.module}"


@contextlib.contextmanager
def _naming_the_origin(origin: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Cannot load {origin}: {str(error).rstrip('.')}.") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if frame.name == "<module>"]
        place = f" ({ours[-1].filename}, line {ours[-1].lineno})" if ours else ""
        raise UsageError(f"Cannot load {origin}: {type(error).__name__}: {error}{place}") from error


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError("no such module is installed, and a file's name ends in .py") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError("there is no such file")
    # Under a name of its own, so that a file called `json.py` shadows nothing.
    name = f"<plugin {path.resolve()}>".replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_defined_in(module: ModuleType, item: object) -> bool:
    home = getattr(item.function if isinstance(item, AnyRule) else item, "__module__", "")
    return f"{home}.".startswith(f"{module.__name__}.")


def _is_runnable(item: object) -> bool:
    is_pass = isinstance(item, type) and issubclass(item, GraphPass | ModelPass | Preset)
    return isinstance(item, AnyRule) or (is_pass and not inspect.isabstract(item))


def _as_step(item: AnyRule | type[Step]) -> type[Step]:
    step = _pass_of_rule(item) if isinstance(item, AnyRule) else item
    if not step.name.isidentifier():
        raise UsageError(f"'{step.name}' cannot be written in a pipeline; name it in snake_case")
    if step.guarantee not in get_args(Guarantee):
        choices = ", ".join(map(repr, get_args(Guarantee)))
        raise UsageError(f"the guarantee of {step.__name__} must be one of {choices}")
    if not dataclasses.is_dataclass(step) and _has_options(step):
        raise UsageError(f"{step.__name__} takes options, so it must be a dataclass")
    return step


def _has_options(step: type[Step]) -> bool:
    declared = (
        n for n, hint in inspect.get_annotations(step).items() if "ClassVar" not in str(hint)
    )
    return bool(inspect.signature(step).parameters) or any(
        not name.startswith("_") and name not in inspect.get_annotations(Step) for name in declared
    )


def _pass_of_rule(rule: AnyRule) -> type[Step]:
    class RulePass(GraphPass):
        name = rule.name

        def run(self, graph: Graph, ctx: Context) -> None:
            Rules([rule]).run(graph, ctx)

    RulePass.__doc__, RulePass.__module__ = rule.function.__doc__, rule.function.__module__
    return RulePass

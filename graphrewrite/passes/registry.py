"""Passes and presets by name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphrewrite import input_files, passes
from graphrewrite.errors import UsageError
from graphrewrite.pipeline.base import Step, options_of, passes_in, snake_case
from graphrewrite.pipeline.plugins import (
    describe_entry_point,
    installed_entry_points,
    load_entry_point,
    load_plugin,
)
from graphrewrite.pipeline.syntax import parse_pipeline

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Pipeline: TypeAlias = str | Step | Sequence[str | Step]

_BUILT_IN = "graphrewrite itself"


def resolve_pipeline(passes: Pipeline, *, plugins: Sequence[str] = ()) -> list[Step]:
    """The steps of a pipeline. The files that their options name become protected inputs."""
    table = PassTable(plugins)
    steps: list[Step] = []
    items = passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    for item in items:
        steps += parse_pipeline(item, table) if isinstance(item, str) else [item]
    input_files.add(*_path_options(steps))
    return steps


def _path_options(steps: Sequence[Step]) -> Iterator[object]:
    """The values of the options whose annotation allows a `Path` or an `os.PathLike`."""
    for step in passes_in(steps):
        for option in options_of(type(step)):
            if re.search(r"\bPath(Like)?\b", str(option.type)):
                yield getattr(step, option.name)


class PassTable(Mapping[str, type[Step]]):
    """The built-in passes, those of `plugins`, and those that installed packages declare.

    Packages are searched only for a name that is not built in, or to list all names.
    """

    def __init__(self, plugins: Iterable[str] = ()) -> None:
        self.built_in: Mapping[str, type[Step]] = BuiltInPasses()
        self.plugged_in: dict[str, type[Step]] = {}
        self._origins = dict.fromkeys(self.built_in, _BUILT_IN)
        for plugin in dict.fromkeys(plugins):
            for step in load_plugin(plugin):
                if self.plugged_in.get(step.name) is not step:
                    self._claim(step.name, f"the plugin {plugin}")
                    self.plugged_in[step.name] = step

    def __contains__(self, name: object) -> bool:
        return name in self._origins or name in self.installed

    def __getitem__(self, name: str) -> type[Step]:
        if self._origins.get(name) == _BUILT_IN:
            return self.built_in[name]
        return self.load_installed(name) if name in self.installed else self.plugged_in[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._origins, *self.installed]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @functools.cached_property
    def installed(self) -> Mapping[str, list[EntryPoint]]:
        by_name: dict[str, list[EntryPoint]] = {}
        for entry in installed_entry_points():
            by_name.setdefault(entry.name, []).append(entry)
        return by_name

    def load_installed(self, name: str) -> type[Step]:
        """The pass of an entry point, unless it is broken or another pass has its name."""
        entry, *rivals = self.installed[name]
        origin = describe_entry_point(entry)
        if rivals:
            raise _clash(name, origin, describe_entry_point(rivals[0]))
        step = load_entry_point(entry)
        is_same = name in self.plugged_in and self.plugged_in[name].__module__ == step.__module__
        if name in self._origins and not is_same:
            raise _clash(name, self._origins[name], origin)
        return step

    def _claim(self, name: str, origin: str) -> None:
        if name in self._origins:
            raise _clash(name, self._origins[name], origin)
        self._origins[name] = origin


def _clash(name: str, first: str, second: str) -> UsageError:
    return UsageError(f"Two passes are named '{name}', from {first} and from {second}. Rename one.")


class BuiltInPasses(Mapping[str, type[Step]]):
    def __init__(self) -> None:
        self._class_names = {snake_case(name): name for name in passes.__all__}

    def __getitem__(self, name: str) -> type[Step]:
        return getattr(passes, self._class_names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._class_names))

    def __len__(self) -> int:
        return len(self._class_names)

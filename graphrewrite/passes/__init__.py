"""The built-in passes and presets."""

from typing import Any


def __getattr__(name: str) -> Any:
    from graphrewrite.passes.table import BuiltInPasses

    table = BuiltInPasses()
    if name == "__all__":
        return [step.__name__ for step in table.values()]
    for key in table:
        if key.title().replace("_", "") == name:
            return table[key]
    raise AttributeError(name)

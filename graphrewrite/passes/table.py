"""Passes and presets by name."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from graphrewrite.pipeline.passes import Step


class PassTable(Mapping[str, type[Step]]):
    def __init__(self) -> None:
        files = sorted(Path(__file__).parent.glob("*/[a-z]*.py"), key=lambda file: file.name)
        self._modules = {
            file.stem: f"graphrewrite.passes.{file.parent.name}.{file.stem}"
            for file in files
            if f"\nclass {_class_name(file.stem)}(" in file.read_text(encoding="utf-8")
        }

    def __getitem__(self, name: str) -> type[Step]:
        return getattr(importlib.import_module(self._modules[name]), _class_name(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def _class_name(name: str) -> str:
    return name.title().replace("_", "")

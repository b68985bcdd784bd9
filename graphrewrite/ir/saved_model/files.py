"""The files of a SavedModel besides its message and checkpoint, by their relative paths."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from graphrewrite.ir.core.module import Module


def find_side_file(model: Module, name: Path) -> bytes | Path | None:
    """The contents of a file that an edit wrote, or else where the file is."""
    source = model._source
    if name in source.added_files:
        return source.added_files[name]
    return source.folder / name if source.folder and name in source.side_files else None


def read_side_file(model: Module, name: Path) -> bytes | None:
    found = find_side_file(model, name)
    return found.read_bytes() if isinstance(found, Path) else found


def write_side_file(model: Module, name: Path, contents: bytes | Path) -> None:
    """Adds or replaces a file. One that is given as a path is copied when the model is saved."""
    drop_side_file(model, name)
    added = {**model._source.added_files, name: contents}
    model._source = dataclasses.replace(model._source, added_files=added)
    model._journal.other_changed()


def drop_side_file(model: Module, name: Path) -> None:
    source = model._source
    if find_side_file(model, name) is not None:
        model._source = dataclasses.replace(
            source,
            side_files=tuple(other for other in source.side_files if other != name),
            added_files={key: v for key, v in source.added_files.items() if key != name},
        )
        model._journal.other_changed()

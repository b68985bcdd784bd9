"""Copies of a model: on disk for TensorFlow to load, and in memory to edit."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphrewrite.ir.core.module import Kind, is_modified, source_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.storage.side_files import MESSAGE_FILES
from graphrewrite.loaders.loading import load
from graphrewrite.writers.saving import save


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for the copies that are made within the block."""
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as name:
        yield Path(name)


def on_disk(model: Model, path: Path, *, kind: Kind | None = None) -> Model:
    """The model, as read from files that TensorFlow can load. If it has none, they go to `path`."""
    if kind in (None, model.kind) and _is_loadable(model):
        return model
    save(model, path, format=kind)
    return _open_like(model, path)


def reopened(model: Model) -> Model:
    """Another view of a model that is on disk, to edit apart from the first."""
    return _open_like(model, path_of(model))


def counterpart(node: Node, copy: Model) -> Node:
    """The node of the same name in a reopened model."""
    return (copy.functions[node.graph.name] if node.graph.name else copy.graph)[node.name]


def path_of(model: Model) -> str:
    """The file or folder that a model was read from."""
    source = source_of(model)
    return os.fspath(source.folder or source.file or "")


def _is_loadable(model: Model) -> bool:
    source = source_of(model)
    if source.file is None or is_modified(model):
        return False
    if source.folder is None:
        return not source.is_text
    # TensorFlow goes by the file's name, and prefers the binary one.
    has_binary = (source.folder / MESSAGE_FILES[0]).exists()
    return source.file.name == MESSAGE_FILES[source.is_text] and has_binary != source.is_text


def _open_like(model: Model, path: str | Path) -> Model:
    return load(
        path,
        tags=model.tags if model.kind == "saved_model" else None,
        inputs=[value.name for value in model.inputs],
        outputs=[*(v.name for v in model.outputs), *(f"^{node.name}" for node in model.targets)],
    )

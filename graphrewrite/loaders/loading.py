"""Finds a model's files and opens its graph view."""

from __future__ import annotations

import functools
import os
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError, EncodeError

from graphrewrite import urls
from graphrewrite.errors import ModelError, ModelWarning, UsageError
from graphrewrite.ir.core.module import KIND_OF_MESSAGE, is_modified, source_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.storage.remote import StagedSource, TemporaryFolder
from graphrewrite.ir.storage.side_files import MESSAGE_FILES, VARIABLES, Source, checkpoint_beside
from graphrewrite.ir.storage.versions import versions_among
from graphrewrite.loaders import foreign
from graphrewrite.loaders.downloading import SIDE_FOLDERS, Download
from graphrewrite.loaders.parsing import read_message
from graphrewrite.runtime import tf_import
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.runtime.schema import Proto

Names: TypeAlias = str | Sequence[str]
PathLike: TypeAlias = str | os.PathLike[str]
ModelOrPath: TypeAlias = Model | PathLike
OpLibraries: TypeAlias = Sequence[PathLike]


def load(
    path: str | os.PathLike[str],
    *,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
) -> Model:
    """Opens a SavedModel, MetaGraphDef or GraphDef, binary or text, from a path or a URL.

    Of a folder of numbered versions, the highest is read.
    `tags` chooses among a SavedModel's MetaGraphs. `inputs` and `outputs` name tensors that must
    survive, besides those of signatures. Lists of names may be comma-separated strings.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path, not a {type(path).__name__}. See from_proto.")
    path = urls.localized(path)
    message, source = _download(os.fspath(path)) if urls.is_url(path) else _read(Path(path))
    return _open(message, source, tags, inputs, outputs)


def load_staged(staging: TemporaryFolder) -> Model:
    """Opens the SavedModel in a temporary folder, which then lasts as long as the model."""
    message, source = _read(staging.path)
    return _open(message, StagedSource(**vars(source), staging=staging), None, (), ())


def _read(path: Path) -> tuple[Proto, Source]:
    try:
        file = _find_message_file(path)
        message, is_text = read_message(file)
        return message, _find_side_files(file, KIND_OF_MESSAGE[message.DESCRIPTOR.name], is_text)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _download(url: str) -> tuple[Proto, Source]:
    download = Download(url)
    with download.reporting():
        download.outline()
        file = _find_message_file(download.path)
        download.fetch_message(file)
        message, is_text = read_message(file)
        kind = KIND_OF_MESSAGE[message.DESCRIPTOR.name]
        download.fetch_side_files(file, kind)
        return message, download.staged(_find_side_files(file, kind, is_text))


def _open(
    message: Proto, source: Source, tags: Names | None, inputs: Names, outputs: Names
) -> Model:
    def reread() -> Proto:
        assert source.file
        return read_message(source.file)[0]

    return Model(
        message,
        reread=reread,
        source=source,
        meta_graph_index=_choose_meta_graph(message, tags),
        inputs=split_names(inputs),
        outputs=split_names(outputs),
    )


def from_proto(
    message: Proto, *, tags: Names | None = None, inputs: Names = (), outputs: Names = ()
) -> Model:
    """Opens a copy of a GraphDef, MetaGraphDef or SavedModel message. The options are `load`'s."""
    if getattr(getattr(message, "DESCRIPTOR", None), "name", None) not in KIND_OF_MESSAGE:
        given = type(message).__name__
        raise UsageError(f"Expected a GraphDef, MetaGraphDef or SavedModel, not a {given}.")
    try:
        reread = functools.partial(type(message).FromString, message.SerializeToString())
        copy = reread()
    except (DecodeError, EncodeError):
        raise ModelError("The message is past protobuf's limits on size or nesting.") from None
    return Model(
        copy,
        reread=reread,
        source=Source(),
        meta_graph_index=_choose_meta_graph(copy, tags),
        inputs=split_names(inputs),
        outputs=split_names(outputs),
    )


def open_models(
    models: Sequence[ModelOrPath],
    tags: Names | None,
    inputs: Names,
    outputs: Names,
    op_libraries: OpLibraries,
) -> list[Model]:
    """The arguments of a function that takes models or paths. The options are for the paths."""
    for model in models:
        if not isinstance(model, Model | str | os.PathLike):
            given = type(model).__name__
            raise UsageError(
                f"Expected a Model or a path, not a {given}. Use from_proto or from_object first."
            )
    if (tags is not None or inputs or outputs) and all(isinstance(m, Model) for m in models):
        raise UsageError("tags, inputs and outputs are for a path; a Model has its own.")
    for library in op_libraries:
        tf_import.load_op_library(os.fspath(library))
    return [
        model
        if isinstance(model, Model)
        else load(model, tags=tags, inputs=inputs, outputs=outputs)
        for model in models
    ]


def load_options(model: Model) -> dict[str, Any]:
    """The keywords with which `load` opens a saved copy of the model with the same interface."""
    return {
        "tags": model.tags if model.kind == "saved_model" else None,
        "inputs": [value.name for value in model.inputs],
        "outputs": [*(v.name for v in model.outputs), *(f"^{n.name}" for n in model.targets)],
    }


def command_for(command: str, model: Model, *arguments: str) -> str:
    """A command line to copy, which reads the model from where it was loaded."""
    source = source_of(model)
    path = source.url if isinstance(source, StagedSource) else source.folder or source.file
    name = shlex.quote(str(path)) if path and not is_modified(model) else "MODEL"
    return " ".join(["graphrewrite", command, name, *arguments])


def split_names(names: Names) -> list[str]:
    """Names that were given as a list, or as one string with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in listed if name.strip()]


def _find_message_file(path: Path) -> Path:
    if not path.exists():
        raise ModelError(f"{path} is {foreign.describe_missing(path)}")
    if not path.is_dir():
        return path
    if file := _message_file_in(path):
        return file
    versions = versions_among(child.name for child in path.iterdir() if child.is_dir())
    if not any(_message_file_in(path / version) for version in versions):
        raise ModelError(f"{path} is {foreign.describe_folder(path)}")
    *older, highest = versions
    if older and int(older[-1]) == int(highest):
        raise UsageError(f"{path} holds the versions {older[-1]} and {highest}, which are equal.")
    if not (file := _message_file_in(path / highest)):
        raise ModelError(
            f"{path / highest} is the highest version, but holds no model. TF Serving would fail "
            "on it too. Pass the folder of an older one."
        )
    if older:
        note = f"'{path.name}' holds {len(versions)} versions. The highest is read: {highest}."
        warnings.warn(note, ModelWarning, stacklevel=2)
    return file


def _message_file_in(folder: Path) -> Path | None:
    return next((folder / name for name in MESSAGE_FILES if (folder / name).is_file()), None)


def _find_side_files(file: Path, kind: str, is_text: bool) -> Source:
    file = file.absolute()
    if kind == "graph_def":
        return Source(file=file, is_text=is_text)
    prefix = file.parent / VARIABLES if kind == "saved_model" else checkpoint_beside(file)
    checkpoint = prefix if prefix.parent.is_dir() and bundle.files(prefix) else None
    if kind == "meta_graph":
        return Source(file=file, is_text=is_text, checkpoint=checkpoint)
    folder = file.parent
    tops = [child for child in sorted(folder.iterdir()) if child != file]
    if file.name not in MESSAGE_FILES:  # The folder is then not the model's own.
        tops = [child for child in tops if child.name in SIDE_FOLDERS]
    side_files = tuple(path.relative_to(folder) for path in _walk(folder, tops))
    return Source(
        file=file, is_text=is_text, folder=folder, checkpoint=checkpoint, side_files=side_files
    )


def _walk(folder: Path, tops: list[Path]) -> list[Path]:
    """Files and folders, parents first. Links are followed, as TensorFlow follows them."""
    found = list(tops)
    for path in found:
        if path.is_dir():
            above = (parent for parent in path.parents if parent.is_relative_to(folder))
            if any(parent.resolve().is_relative_to(path.resolve()) for parent in above):
                raise ModelError(f"{path} is a link to a folder that holds it.")
            found += sorted(path.iterdir())
        elif not path.is_file():
            raise ModelError(f"{path} is a broken link or a special file.")
    return found


def _choose_meta_graph(message: Proto, tags: Names | None) -> int:
    if message.DESCRIPTOR.name == "GraphDef":
        return 0
    metas = message.meta_graphs if message.DESCRIPTOR.name == "SavedModel" else [message]
    if not metas:
        raise ModelError("The SavedModel has no MetaGraph.")
    tag_sets = [set(meta.meta_info_def.tags) for meta in metas]
    choices = "; ".join(f"'{','.join(sorted(tag_set))}'" for tag_set in tag_sets)
    if tags is None:
        if len(metas) > 1:
            raise UsageError(
                f"The model has several MetaGraphs. Choose one by its tags: {choices}."
            )
        return 0
    wanted = split_names(tags)
    if set(wanted) not in tag_sets:
        raise UsageError(f"No MetaGraph has the tags '{','.join(wanted)}'. There are: {choices}.")
    return tag_sets.index(set(wanted))

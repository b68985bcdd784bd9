"""Writes files to a URL.

A bucket cannot rename, so a model cannot appear there in one step. But nothing loads a model whose
message file is absent. That file is therefore the first to go and the last to come.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from graphrewrite.errors import ModelError, UsageError
from graphrewrite.ir.core.module import Kind
from graphrewrite.ir.storage.remote import Location, reporting
from graphrewrite.ir.storage.side_files import MESSAGE_FILES, checkpoint_beside

# What an upload that was killed may have left of a SavedModel.
_PARTS = ("variables", "assets", "assets.extra", "debug", "fingerprint.pb", "keras_metadata.pb")


def save(url: str, kind: Kind, write: Callable[[Path], None], *, overwrite: bool) -> None:
    """Uploads the model that `write` saves to a local path."""
    target = Location.of(url)
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as scratch:
        draft = Path(scratch, target.name or "model")
        write(draft)
        local, folder = (draft, target) if kind == "saved_model" else (draft.parent, target.parent)
        names = [file.relative_to(local).as_posix() for file in local.rglob("*") if file.is_file()]
        with reporting(url, "write"):
            target.fs.invalidate_cache()  # Another writer may have come first.
            old = _replaced_files(target, kind, overwrite=overwrite)
        _replace(folder, old, local, _in_order(names, target, kind))


def check_destination(url: str, kind: Kind, *, overwrite: bool) -> list[Location]:
    """Refuses what `save` would. Returns the files beside `url` that it would replace."""
    target = Location.of(url)
    with reporting(url, "write"):
        names = _replaced_files(target, kind, overwrite=overwrite)
    return [] if kind == "saved_model" else [target.parent / name for name in names]


def underlying(location: Location) -> Location | Path:
    """Where the bytes are stored: behind any cache, and for a member of an archive, the archive."""
    from fsspec.implementations import cached, dirfs, local

    fs, path = location.fs, location.path
    while True:
        if isinstance(fs, cached.CachingFileSystem):
            fs = fs.fs
        elif isinstance(fs, dirfs.DirFileSystem):
            fs, path = fs.fs, f"{fs.path}/{path}".rstrip("/")
        elif (archive := getattr(fs, "of", None)) is not None and hasattr(archive, "fs"):
            fs, path = archive.fs, archive.path
        elif isinstance(fs, local.LocalFileSystem):
            return Path(path).resolve()
        else:
            return Location(fs, path, location.url)


def check_writable(url: str) -> None:
    target = Location.of(url)
    with reporting(url, "write"):
        if target.is_dir() or url.endswith("/"):
            raise UsageError(f"Cannot write {url}: it is a folder.")


def write_file(url: str, data: bytes) -> None:
    target = Location.of(url)
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as scratch:
        Path(scratch, target.name).write_bytes(data)
        _replace(target.parent, [], Path(scratch), [target.name])


def _replaced_files(target: Location, kind: Kind, *, overwrite: bool) -> list[str]:
    """The files of the model that is in the way. Refuses whatever else is."""
    inside = target.files()
    if kind == "saved_model":
        if target.is_file():
            raise UsageError(f"{target.url} is a file, and a saved_model is a folder.")
        names = inside
    elif inside or target.url.endswith("/"):
        raise UsageError(f"{target.url} is a folder, and a {kind} is a file.")
    else:
        names = [target.name] * target.is_file()
        if kind == "meta_graph":
            names += target.parent.checkpoint_files(checkpoint_beside(Path(target.name)).name)
    if names and not overwrite:
        raise UsageError(
            f"{target.url} exists. Choose another output, or give --overwrite (overwrite=True)."
        )
    is_model = any(name in MESSAGE_FILES for name in inside)
    if not is_model and any(name.partition("/")[0] not in _PARTS for name in inside):
        raise UsageError(f"{target.url} is a folder that is not a model, so it is not overwritten.")
    return _in_order(names, target, kind)


def _in_order(names: Sequence[str], target: Location, kind: Kind) -> list[str]:
    """With the message files last, and the one that TensorFlow prefers at the very end."""
    messages = (*reversed(MESSAGE_FILES),) if kind == "saved_model" else (target.name,)
    return [*sorted(set(names) - set(messages)), *(name for name in messages if name in names)]


def _replace(folder: Location, old: Sequence[str], local: Path, new: Sequence[str]) -> None:
    begun: list[str] = []
    with reporting(folder.url, "write"):
        had_folder = folder.is_dir()
    try:
        with reporting(folder.url, "write"):
            for name in reversed(old):
                (folder / name).remove()
            for name in new:
                begun.append(name)
                (folder / name).upload(local / name)
    except BaseException as error:
        is_clean = _clean_up(folder, begun, with_folder=not had_folder)
        if not isinstance(error, ModelError):
            raise
        lost = " The model that was there has been removed." * bool(old and begun)
        left = " Some of the uploaded files could not be removed." * (not is_clean)
        raise ModelError(f"{error}{lost}{left}") from None


def _clean_up(folder: Location, names: Sequence[str], *, with_folder: bool) -> bool:
    """Stops at the first failure, so that a message never outlasts its other files."""
    try:
        folder.fs.invalidate_cache()
        for name in reversed(names):
            (folder / name).remove()
    except Exception:
        return False
    # Where folders exist on their own, TF Serving would take an empty one for a new version.
    inner = {str(parent) for name in names for parent in PurePosixPath(name).parents} - {"."}
    for empty in [
        *(folder / name for name in sorted(inner, reverse=True)),
        *[folder] * with_folder,
    ]:
        with contextlib.suppress(Exception):
            if empty.is_dir() and not empty.files():
                empty.fs.rmdir(empty.path)
    return True

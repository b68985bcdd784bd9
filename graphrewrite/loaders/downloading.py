"""Copies a model from a URL into a temporary folder, where it is read like any other."""

from __future__ import annotations

import contextlib
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphrewrite import urls
from graphrewrite.errors import Error, ModelError
from graphrewrite.ir.storage.remote import Location, StagedSource, TemporaryFolder, reporting
from graphrewrite.ir.storage.side_files import MESSAGE_FILES, VARIABLES, Source, checkpoint_beside

SIDE_FOLDERS = ("variables", "assets", "assets.extra")

# The drivers' names for what changes when a file is replaced.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "created")


class _ListedLocation(Location):
    """An archive's root has the empty path, and lists its members without a leading slash."""

    @classmethod
    def of(cls, url: str) -> Location:
        location = super().of(url)
        with reporting(url, "open"):
            # `tar -C model .` puts a dot in front of every member.
            is_archive = hasattr(location.fs, "dir_cache")
            if is_archive and "." in location.fs.ls("", detail=False):
                return replace(location, path=f"./{location.path}".rstrip("/"))
        return location

    def __truediv__(self, name: str) -> Location:
        return super().__truediv__(name) if self.path else replace(self, path=name)

    def files(self, *, depth: float = math.inf) -> list[str]:
        if self.path:
            return super().files(depth=depth)
        return sorted(name.lstrip("/") for name in self.fs.find("") if name.count("/") < depth)


class Download:
    """A local mirror of what is at a URL, in which only the model's own files are filled in."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._location = _ListedLocation.of(url)
        self._staging = TemporaryFolder()
        self._mirror = self._staging.path / "mirror"  # It stands for the parent of the URL.
        self._origins: list[Location] = []
        self._version: list[Any] = []
        name = self._location.name
        self.path = self._local(name if name not in ("", ".") else "model")

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Makes errors name the URL in place of the mirror, and leaves nothing behind them."""
        try:
            with reporting(self._url, "read"):
                yield
        except BaseException as error:
            self._staging.remove()
            if not isinstance(error, Error):
                raise
            url = urls.redacted(self._url).rstrip("/")
            message = str(error).replace(str(self.path), url)
            raise type(error)(message.replace(str(self._mirror), url.rpartition("/")[0])) from None

    def outline(self) -> None:
        """Mirrors enough names, as empty files, for the model's message to be found among them."""
        location = self._location
        if location.is_file() and not self._url.endswith("/"):
            _touch(self.path)
            return
        names = location.files(depth=2)
        for name in names:
            _touch(self._local(f"{self.path.name}/{name}"))

    def fetch_message(self, file: Path) -> None:
        """Replaces the outline with the file that holds the message."""
        self._version = _version_of(self._remote(file))
        shutil.rmtree(self._mirror)
        self._remote(file).download(file)
        self._origins.append(self._remote(file))

    def fetch_side_files(self, file: Path, kind: str) -> None:
        folder = self._remote(file).parent
        names: list[str] = []
        if kind == "saved_model" and file.name in MESSAGE_FILES:
            names = [name for name in folder.files() if name != file.name]
            self._origins.append(folder)
        elif kind == "saved_model":
            names = [f"{side}/{name}" for side in SIDE_FOLDERS for name in (folder / side).files()]
        elif kind == "meta_graph":
            names = folder.checkpoint_files(checkpoint_beside(file).name)
        self._check_listed(file, kind, names)
        for name in names:
            (folder / name).download(self._local(name, under=file.parent))
            self._origins.append(folder / name)
        if names and _version_of(self._remote(file)) != self._version:
            raise ModelError(f"{self._url} was replaced while it was read. Try again.")

    def _check_listed(self, file: Path, kind: str, names: list[str]) -> None:
        """A web server may serve the weights and yet not list them."""
        prefix = VARIABLES if kind == "saved_model" else checkpoint_beside(Path(file.name))
        index = f"{prefix.as_posix()}.index"
        is_unlisted = kind != "graph_def" and index not in names
        if is_unlisted and (self._remote(file).parent / index).is_file():
            raise ModelError(
                f"{self._url} has a checkpoint, but its folder cannot be listed, so the model "
                "would lose its weights. Copy it to a local folder first."
            )

    def staged(self, source: Source) -> StagedSource:
        url = urls.redacted(self._url)
        return StagedSource(
            **vars(source), staging=self._staging, url=url, origins=tuple(self._origins)
        )

    def _remote(self, file: Path) -> Location:
        if file == self.path:
            return self._location
        return self._location / file.relative_to(self.path).as_posix()

    def _local(self, name: str, *, under: Path | None = None) -> Path:
        # A bucket allows any name for an object.
        if {"", ".", ".."} & set(name.split("/")):
            raise ModelError(f"{self._url} holds a file with the unusable name {name!r}.")
        return (under or self._mirror) / name


def _version_of(file: Location) -> list[Any]:
    file.fs.invalidate_cache()
    details = file.fs.info(file.path)
    return [details.get(key) for key in _VERSION_KEYS]


def _touch(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()

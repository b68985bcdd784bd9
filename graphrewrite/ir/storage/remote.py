"""Files behind a URL, through fsspec, and the local copy that a model is read from."""

from __future__ import annotations

import contextlib
import math
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphrewrite import progress, urls
from graphrewrite.errors import Error, ModelError, UsageError
from graphrewrite.ir.storage.side_files import Source
from graphrewrite.runtime.checkpoint import sorted_table

_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss", "adl"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp"),
    **dict.fromkeys(("sftp", "ssh"), "paramiko"),
    "hdfs": "pyarrow",
    "hf": "huggingface_hub",
}
_REPORTED_BYTES = 10**7  # A smaller file is not worth a percentage.


@dataclass(frozen=True)
class Location:
    """A file or folder on a remote file system.

    Only fsspec's calls for single files are used, since the others read `*` and `[` as wildcards.
    """

    fs: Any = field(repr=False)
    path: str = field(repr=False)
    url: str = field(repr=False)  # The one that the user gave, which may hold a credential.

    @classmethod
    def of(cls, url: str) -> Location:
        with reporting(url, "open"):
            fs, path = _file_system(url)
            fs.invalidate_cache()
        return cls(fs, path.rstrip("/"), url)

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.partition("?")[0].rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return replace(self, path=self.path.partition("?")[0].rpartition("/")[0])

    def is_file(self) -> bool:
        return self._type() not in (None, "directory")

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def _type(self) -> str | None:
        # fsspec's `isfile`, `isdir` and `find` take a failed request for an absent file.
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def files(self, *, depth: float = math.inf) -> list[str]:
        """The files under this folder, relative to it."""
        try:
            entries = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        prefix, found = f"{self.path}/", []
        for entry in entries:
            name = entry["name"].removeprefix(prefix).rstrip("/")
            if not entry["name"].startswith(prefix) or not name:
                continue  # The file itself, or the empty object that marks a bucket's folder.
            if entry["type"] != "directory":
                found.append(name)
            elif depth > 1:
                found += [f"{name}/{inner}" for inner in (self / name).files(depth=depth - 1)]
        return sorted(found)

    def checkpoint_files(self, prefix: str) -> list[str]:
        """The names in this folder that belong to a checkpoint."""
        shard = r"-\d{5}-of-\d{5}"
        is_v2 = re.compile(rf"{re.escape(prefix)}\.(index|data{shard})").fullmatch
        may_be_v1 = re.compile(rf"{re.escape(prefix)}({shard})?").fullmatch
        return [
            name
            for name in self.files(depth=1)
            if is_v2(name) or (may_be_v1(name) and (self / name)._ends_with(sorted_table.MAGIC))
        ]

    def _ends_with(self, ending: bytes) -> bool:
        return bool(self.fs.tail(self.path, len(ending)) == ending)

    def overlaps(self, other: Location) -> bool:
        """Whether one of the two is the other, or lies in it."""
        ours, theirs = (f"{each.path.lstrip('/')}/" for each in (self, other))
        return (
            type(self.fs) is type(other.fs)
            and self.fs.storage_options == other.fs.storage_options
            and (ours.startswith(theirs) or theirs.startswith(ours))
        )

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.fs.get_file(self.path, str(file), callback=_callback(f"Downloading {self.name}"))

    def upload(self, file: Path) -> None:
        self.fs.put_file(str(file), self.path, callback=_callback(f"Uploading {self.name}"))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)


class TemporaryFolder:
    """A local folder that is removed when nothing refers to it any more, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="graphrewrite-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True, kw_only=True)
class StagedSource(Source):
    """A source in a temporary folder, which lasts as long as a model that was read from it."""

    staging: TemporaryFolder
    url: str | None = None  # Without its credentials. None for a model that came from an object.
    origins: tuple[Location, ...] = ()  # The remote files and folders that it is a copy of.


@contextlib.contextmanager
def reporting(url: str, verb: str) -> Iterator[None]:
    """Reports a driver's failure as ours. Each has its own types, and may quote a credential."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = urls.without_secrets_of(url, f"{type(error).__name__}: {error}").removesuffix(".")
        raise ModelError(f"Cannot {verb} {url}: {cause}.") from None


def _file_system(url: str) -> tuple[Any, str]:
    schemes = urls.schemes(url)
    try:
        import fsspec
    except ImportError:
        packages = " ".join(["fsspec", *filter(None, map(_PACKAGES.get, schemes))])
        raise UsageError(f"{url} is a URL, which needs `pip install {packages}`.") from None
    for scheme in schemes:
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            hint = f"Run `pip install {_PACKAGES[scheme]}`" if scheme in _PACKAGES else str(error)
            raise UsageError(f"The driver for {scheme}:// is not installed. {hint}.") from None
        except ValueError:
            raise UsageError(f"fsspec knows no file system for {scheme}://.") from None
    return fsspec.core.url_to_fs(url)


def _callback(activity: str) -> Any:
    """Reports a transfer as it starts, and each further tenth of a large one."""
    from fsspec.callbacks import Callback

    reported = 0

    def report(size: int | None, done: int, **_: object) -> None:
        nonlocal reported
        if size and size >= _REPORTED_BYTES and (tenths := 10 * done // size) > reported:
            reported = tenths
            progress.report(f"{activity}: {10 * tenths}% of {size / 1e6:,.0f} MB")

    progress.report(activity)
    return Callback(hooks={"report": report})

"""Output that appears whole or not at all: it is built beside its place and then moved there."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphrewrite import urls
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.writers import uploading

_CURRENT_FOLDER = -100  # AT_FDCWD
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A hidden, temporary folder on the file system of `target`. Reports any OSError as ours."""
    created = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".graphrewrite-", dir=target.parent) as folder:
            yield Path(folder)
    except OSError as error:
        culprit = (
            error.filename if error.filename and ".graphrewrite-" not in str(error.filename) else ""
        )
        cause = f"{error.strerror or error}{f' ({culprit})' if culprit else ''}"
        raise ModelError(f"Cannot write {target}: {cause}.") from None
    finally:
        for folder_ in created:
            with contextlib.suppress(OSError):
                folder_.rmdir()  # Only if nothing came of it.


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps other writers out of a folder, where its file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)


def check_local(path: str | os.PathLike[str]) -> None:
    """What `pathlib` leaves of a URL would make a local folder with a name like `gs:`."""
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)):
        raise UsageError(f"{path} is a URL with a slash missing. Pass it as a string, not a Path.")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuses, by trying, a place where `write_file` would fail. Nothing is left behind."""
    if urls.is_url(path := urls.localized(path)):
        uploading.check_writable(os.fspath(path))
        return
    check_local(path)
    try:
        target = Path(path).resolve()
        if target.is_dir():
            raise UsageError(f"Cannot write {path}: it is a folder.")
        if target.is_file() or not Path(path).exists():
            with staging_folder(target) as folder:
                (folder / target.name).touch()
    except ModelError as error:
        raise UsageError(str(error)) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot write {path}: {error}.") from None


def write_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Creates or replaces one file, such as a report."""
    if urls.is_url(path := urls.localized(path)):
        uploading.write_file(os.fspath(path), data)
        return
    target = Path(path).resolve()
    with staging_folder(target) as folder:
        if target.exists() and not target.is_file():  # A device or pipe, such as /dev/stdout.
            Path(path).write_bytes(data)
        else:
            (folder / "draft").write_bytes(data)
            (folder / "draft").replace(target)


def move_into_place(draft: Path, target: Path) -> None:
    """Moves a file or folder onto `target`. What was there ends up beside the draft."""
    if not (target.is_dir() or (draft.is_dir() and target.exists())):
        draft.replace(target)
    elif not _exchange(draft, target):
        old = target.rename(draft.with_name(f"{draft.name}.old"))
        try:
            draft.rename(target)
        except BaseException:
            old.rename(target)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step, if the system can."""
    import ctypes

    one, other = os.fsencode(first), os.fsencode(second)
    with contextlib.suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        if sys.platform == "darwin":
            return libc.renamex_np(one, other, _EXCHANGE) == 0
        return libc.renameat2(_CURRENT_FOLDER, one, _CURRENT_FOLDER, other, _EXCHANGE) == 0
    return False

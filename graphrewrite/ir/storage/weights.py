"""Weights outside the message: in the checkpoint, or in temporary files."""

from __future__ import annotations

import copy
import functools
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from shutil import rmtree
from typing import Any

import numpy as np

from graphrewrite.errors import ModelError
from graphrewrite.ir.journal import Journal
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array, Tensor, with_row_loader
from graphrewrite.runtime.checkpoint import bundle


class Checkpoint:
    """The stored weights, with the changes that a writer is to make. Nothing is read early."""

    def __init__(self, prefix: Path | None, journal: Journal[Any], *, is_shared: bool) -> None:
        self.prefix = prefix
        self.added: dict[str, Tensor] = {}
        self.dropped: set[str] = set()
        self._journal = journal
        self._is_shared = is_shared
        self._stamps = self._current_stamps()

    def copy(self, journal: Journal[Any]) -> Checkpoint:
        other = copy.copy(self)
        other.added, other.dropped, other._journal = dict(self.added), set(self.dropped), journal
        return other

    @functools.cached_property
    def reader(self) -> bundle.Reader | None:
        return bundle.Reader(self.prefix) if self.prefix else None

    @property
    def is_changed(self) -> bool:
        return bool(self.added or self.dropped)

    @property
    def is_empty(self) -> bool:
        return not self.keys() if self.is_changed else self.prefix is None

    def keys(self) -> list[str]:
        stored = self.reader.entries if self.reader else ()
        return [*(key for key in stored if key not in self.dropped), *self.added]

    def __contains__(self, key: str) -> bool:
        return key in self.added or (self._is_stored(key) and key not in self.dropped)

    def __getitem__(self, key: str) -> Tensor:
        if key in self.added:
            return self.added[key]
        if self.reader is None or key in self.dropped:
            raise KeyError(key)
        entry = self.reader.entries[key]
        load = functools.partial(self.reader.read, key)
        tensor = Tensor.lazy(DType(entry.dtype), entry.shape, load)
        return with_row_loader(tensor, functools.partial(self.reader.read_blocks, key))

    def add(self, key: str, tensor: Tensor) -> str:
        """Stores a tensor under `key`, or under a free key like it, which is returned."""
        while key in self.added or self._is_stored(key):
            key = f"_{key}"  # The ending says what kind of entry it is.
        self.replace(key, tensor)
        return key

    def replace(self, key: str, tensor: Tensor) -> None:
        """Stores a tensor under `key`, in place of any that is there."""
        if self._is_stored(key):
            self.dropped.add(key)
        self.added[key] = tensor
        self._journal.other_changed()

    def drop(self, keys: Iterable[str]) -> None:
        """Drops entries. Stored ones stay if there are other MetaGraphs, which may need them."""
        for key in keys:
            if key in self.added:
                del self.added[key]
            elif key in self and not self._is_shared:
                self.dropped.add(key)
            else:
                continue
            self._journal.other_changed()

    def check_unreplaced(self) -> None:
        """Refuses weights that were written after the graph was read, and may not be its own."""
        if self._current_stamps() != self._stamps:
            raise ModelError(
                f"The checkpoint {self.prefix} has changed since the model was loaded. "
                "Load the model again."
            )

    def _current_stamps(self) -> list[tuple[int, int]]:
        files = bundle.files(self.prefix) if self.prefix else []
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]

    def _is_stored(self, key: str) -> bool:
        return self.reader is not None and key in self.reader.entries


class Scratch:
    """A temporary folder for computed weights, so that they need not all be in memory."""

    SMALL_BYTES = 2**16

    def __init__(self) -> None:
        self._count = 0

    @functools.cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="graphrewrite-")
        weakref.finalize(self, rmtree, folder, ignore_errors=True)
        return Path(folder)

    def hold(self, array: Array) -> Tensor:
        """The array as a tensor, which waits on disk unless it is small."""
        if array.nbytes <= self.SMALL_BYTES or array.dtype.hasobject:
            return Tensor(array)
        self._count += 1
        path = self._folder / str(self._count)
        path.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        load = functools.partial(self._load, path, array.dtype, array.shape)
        return Tensor.lazy(DType.from_numpy(array.dtype), array.shape, load)

    def _load(self, path: Path, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
        # A method, so that a tensor keeps the folder alive.
        return np.fromfile(path, np.uint8).view(dtype).reshape(shape)

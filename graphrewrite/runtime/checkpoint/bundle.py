"""Reads and writes checkpoints, one tensor at a time.

A V2 checkpoint is an index, which maps each key to a place in one of the data files (shards).
It is handled here without TensorFlow, which is imported only for V1 and big-endian checkpoints,
and to name a dtype that NumPy lacks.
"""

import contextlib
import dataclasses
import glob
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from graphrewrite.errors import ModelError, suggestion
from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.checkpoint import crc32c, partitions, sorted_table, tensor_bytes
from graphrewrite.runtime.checkpoint.partitions import Part, overlap, sizes, within
from graphrewrite.runtime.checkpoint.tensor_bytes import Array
from graphrewrite.runtime.schema import Proto

_HEADER_KEY = b""
_FORMAT_VERSION = 1
_SHARD_PATTERN = f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}"


@dataclasses.dataclass(frozen=True)
class BundleEntry:
    """What a checkpoint says about one tensor."""

    dtype: int
    shape: tuple[int, ...]
    nbytes: int
    """The stored size. A V1 checkpoint does not tell it for strings, which count as pointers."""
    checksum: int | None
    """The stored, masked CRC-32C. V1 checkpoints and partitioned variables have none."""


def files(prefix: Path) -> list[Path]:
    """The files of the checkpoint at `prefix`, the index first; empty when there is none."""
    if _index_path(prefix).is_file():
        return [_index_path(prefix), *_matching(prefix, f".data{_SHARD_PATTERN}")]
    if _is_table(prefix):
        return [prefix]
    shards = _matching(prefix, _SHARD_PATTERN)  # The shards of a data set are named alike.
    return shards if any(map(_is_table, shards)) else []


def is_v1(prefix: Path) -> bool:
    return not _index_path(prefix).is_file() and bool(files(prefix))


def _is_table(path: Path) -> bool:
    """Whether a file is a V1 checkpoint, and does not merely have the name of a prefix."""
    if not path.is_file() or path.stat().st_size < len(sorted_table.MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(-len(sorted_table.MAGIC), os.SEEK_END)
        return file.read() == sorted_table.MAGIC


class Reader:
    """The tensors of a checkpoint. No file stays open, and every read is checked for damage."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.entries: Mapping[str, BundleEntry]
        self._records: dict[bytes, Proto] = {}
        self._pieces: dict[str, dict[bytes, Part]] = {}  # By the keys of their records.
        self._shards = 0
        self._is_native = False
        if _index_path(prefix).is_file():
            self._read_index()
        elif files(prefix):
            self.entries = self._list_with_tensorflow()
        else:
            raise ModelError(f"There is no checkpoint at {prefix}.")

    def read(self, key: str, part: Part | None = None) -> Array:
        """A tensor, or a part of it. Strings come as an object array of bytes."""
        entry = self._entry(key)
        if entry.dtype in (tensor_bytes.RESOURCE, tensor_bytes.VARIANT):
            raise ModelError(f"{key!r} in the checkpoint {self.prefix} is not an array.")
        if not self._is_native:
            whole = self._read_with_tensorflow(key)
        elif key in self._pieces:
            return self._assemble(key, part or tuple(slice(0, size) for size in entry.shape))
        else:
            whole = self._decode(key, self._records[_encoded(key)])
        return whole[part].copy() if part else whole

    def read_blocks(self, key: str, rows: int) -> Iterator[Array]:
        """A tensor, that many rows at a time. Damage may show only after the last of them."""
        entry = self._entry(key)
        is_array = entry.dtype not in (
            tensor_bytes.STRING,
            tensor_bytes.RESOURCE,
            tensor_bytes.VARIANT,
        )
        if not (self._is_native and is_array) or key in self._pieces:
            whole = self.read(key)
            yield from (whole[start : start + rows] for start in range(0, len(whole), rows))
            return
        record, checksum = self._records[_encoded(key)], 0
        with _reading(repr(key), self._shard_of(record)), self._shard_of(record).open("rb") as file:
            file.seek(record.offset)
            for start in range(0, entry.shape[0], rows):
                shape = (min(rows, entry.shape[0] - start), *entry.shape[1:])
                block = np.fromfile(file, tensor_bytes.numpy_type(entry.dtype), math.prod(shape))
                if block.size < math.prod(shape):
                    raise ValueError("the file is cut short")
                checksum = crc32c.extend(checksum, block.view(np.uint8).data)
                yield block.reshape(shape)
            if crc32c.mask(checksum) != record.crc32c:
                raise ValueError("it does not match its checksum")

    def check_files(self) -> None:
        """Refuses a shard that is missing or cut short, without reading any tensor."""
        ends: dict[Path, int] = {}
        for record in self._records.values():
            path = self._shard_of(record)
            ends[path] = max(ends.get(path, 0), record.offset + record.size)
        for path, end in ends.items():
            with _reading("the checkpoint", path):
                if end and path.stat().st_size < end:
                    raise ValueError("the file is cut short")

    def _entry(self, key: str) -> BundleEntry:
        if key not in self.entries:
            hint = suggestion(key, self.entries)
            raise ModelError(f"The checkpoint {self.prefix} has no tensor {key!r}.{hint}")
        return self.entries[key]

    def _read_index(self) -> None:
        path = _index_path(self.prefix)
        with _reading("the checkpoint index", path):
            table = sorted_table.parse(path.read_bytes())
            if _HEADER_KEY not in table:
                raise ValueError("it has no header")
            header = schema.BundleHeaderProto.FromString(table.pop(_HEADER_KEY))
            if header.version.min_consumer > _FORMAT_VERSION:
                raise ValueError("it is in a newer format")
            self._records = {
                key: schema.BundleEntryProto.FromString(value) for key, value in table.items()
            }
            names = (_decoded(key) for key in self._records if not key.startswith(partitions.MARK))
            self.entries = {name: self._describe(name) for name in names}
        self._shards = header.num_shards
        self._is_native = header.endianness == header.LITTLE

    def _describe(self, key: str) -> BundleEntry:
        record = self._records[_encoded(key)]
        shape = _shape(record)
        if not record.slices:
            return BundleEntry(record.dtype, shape, record.size, record.crc32c)
        pieces = {
            partitions.key_of(_encoded(key), piece): partitions.part_of(piece, shape)
            for piece in record.slices
        }
        if not all(stored in self._records for stored in pieces):
            raise ValueError(f"a piece of {key!r} is missing")
        self._pieces[key] = pieces
        return BundleEntry(record.dtype, shape, sum(self._records[k].size for k in pieces), None)

    def _assemble(self, key: str, part: Part) -> Array:
        """Reads only the pieces that reach into `part`."""
        with _reading(repr(key), _index_path(self.prefix)):
            shared = {k: overlap(part, place) for k, place in self._pieces[key].items()}
            if sum(math.prod(sizes(block)) for block in shared.values()) != math.prod(sizes(part)):
                raise ValueError("its pieces do not add up")
            array = np.zeros(sizes(part), tensor_bytes.numpy_type(self.entries[key].dtype))
            for stored, place in self._pieces[key].items():
                if all(sizes(block := shared[stored])):
                    piece = self._decode(key, self._records[stored]).reshape(sizes(place))
                    array[within(block, part)] = piece[within(block, place)]
            return array

    def _decode(self, key: str, record: Proto) -> Array:
        with _reading(repr(key), self._shard_of(record)):
            data = self._bytes(record)
            return tensor_bytes.decode(data, record.dtype, _shape(record), record.crc32c)

    def _load(self, key: str, record: Proto) -> Array:
        """The stored bytes, checked. Only TensorFlow can check a variant, when it restores it."""
        with _reading(repr(key), self._shard_of(record)):
            data = self._bytes(record)
            if record.dtype != tensor_bytes.VARIANT:
                tensor_bytes.decode(data, record.dtype, _shape(record), record.crc32c)
            return data

    def _bytes(self, record: Proto) -> Array:
        path = self._shard_of(record)
        if not 0 <= record.offset <= record.offset + record.size <= path.stat().st_size:
            raise ValueError("the file is cut short")
        return np.fromfile(path, np.uint8, count=record.size, offset=record.offset)

    def _shard_of(self, record: Proto) -> Path:
        return _shard_path(self.prefix, record.shard_id, self._shards)

    def _list_with_tensorflow(self) -> dict[str, BundleEntry]:
        with self._calling_tensorflow("the checkpoint") as pattern:
            reader = tf_import.tensorflow().compat.v1.train.NewCheckpointReader(pattern)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        return {
            key: BundleEntry(
                dtype.as_datatype_enum,
                tuple(shapes[key]),
                math.prod(shapes[key]) * np.dtype(dtype.as_numpy_dtype).itemsize,
                checksum=None,
            )
            for key, dtype in sorted(dtypes.items())
        }

    def _read_with_tensorflow(self, key: str) -> Array:
        tf = tf_import.tensorflow()
        dtype = tf.as_dtype(self.entries[key].dtype)
        # Unlike TensorFlow's checkpoint reader, the op assembles the pieces of a V1 variable.
        with self._calling_tensorflow(repr(key)) as pattern, tf.Graph().as_default():
            [tensor] = tf.raw_ops.RestoreV2(
                prefix=pattern, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
            )
            with tf.compat.v1.Session() as session:
                return np.asarray(session.run(tensor), dtype.as_numpy_dtype)

    @contextlib.contextmanager
    def _calling_tensorflow(self, what: str) -> Iterator[str]:
        """Gives the name by which TensorFlow finds this checkpoint, and translates its errors."""
        tf = tf_import.tensorflow()
        is_v1_sharded = not (_index_path(self.prefix).is_file() or _is_table(self.prefix))
        pattern = f"{self.prefix}-?????-of-?????" if is_v1_sharded else str(self.prefix)
        try:
            yield pattern
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            cause = error.message if isinstance(error, tf.errors.OpError) else str(error)
            names = ", ".join(map(str, files(self.prefix)))
            raise ModelError(f"Cannot read {what} from {names}: {cause}") from error


def write(
    prefix: Path,
    tensors: Iterable[tuple[str, Array]],
    *,
    keep: Reader | None = None,
    keep_keys: Iterable[str] = (),
) -> None:
    """Writes a V2 checkpoint of one shard, with `tensors` and the entries `keep_keys` of `keep`.

    Each tensor is let go before the next is asked for. The files appear only once they are
    complete, so a failure leaves nothing behind and `keep` may be the checkpoint being replaced.
    """
    kept = sorted(set(keep_keys))
    if kept and keep is None:
        raise ValueError("keep_keys needs a checkpoint to keep them from")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        draft = Path(scratch, prefix.name)
        with _shard_path(draft, 0, 1).open("wb") as file:
            shard = _Shard(file)
            for key, array in tensors:
                shard.add(key, array)
                del array
            if keep is not None:
                for key in kept:
                    shard.copy(key, keep)
        _index_path(draft).write_bytes(shard.index())
        os.replace(_shard_path(draft, 0, 1), _shard_path(prefix, 0, 1))
        os.replace(_index_path(draft), _index_path(prefix))


class _Shard:
    """A data file being written, and the index of what it holds so far."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header = schema.BundleHeaderProto(num_shards=1, version={"producer": _FORMAT_VERSION})
        self._table = {_HEADER_KEY: header.SerializeToString()}

    def add(self, key: str, array: Array) -> None:
        array = np.asarray(array, dtype=object if isinstance(array, bytes) else None)
        dtype, data, checksum = tensor_bytes.encode(array)
        shape = {"dim": [{"size": size} for size in array.shape]}
        record = schema.BundleEntryProto(dtype=dtype, shape=shape, crc32c=checksum)
        self._append(_encoded(key), record, data)

    def copy(self, key: str, source: Reader) -> None:
        source._entry(key)
        if not source._is_native:
            self.add(key, source.read(key))
            return
        if key in source._pieces:
            self._list(_encoded(key), source._records[_encoded(key)])
        for stored in source._pieces.get(key, [_encoded(key)]):
            record = source._records[stored]
            self._append(stored, record, source._load(key, record).data)

    def index(self) -> bytes:
        return sorted_table.serialize(self._table)

    def _append(self, key: bytes, record: Proto, data: memoryview) -> None:
        placed = schema.BundleEntryProto()
        placed.CopyFrom(record)
        placed.shard_id, placed.offset, placed.size = 0, self._file.tell(), len(data)
        self._list(key, placed)
        self._file.write(data)

    def _list(self, key: bytes, record: Proto) -> None:
        if key in self._table:
            raise ModelError(f"The checkpoint key {_decoded(key)!r} is already taken.")
        self._table[key] = record.SerializeToString(deterministic=True)


@contextlib.contextmanager
def _reading(what: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {what} from {path}: {error.strerror or error}.") from error
    except (ValueError, DecodeError) as error:
        raise ModelError(f"Cannot read {what} from {path}, which is damaged: {error}.") from error


def _index_path(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def _shard_path(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05}-of-{shards:05}")


def _matching(prefix: Path, pattern: str) -> list[Path]:
    return sorted(prefix.parent.glob(glob.escape(prefix.name) + pattern))


def _shape(record: Proto) -> tuple[int, ...]:
    return tuple(dim.size for dim in record.shape.dim)


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _decoded(key: bytes) -> str:
    return key.decode(errors="surrogateescape")

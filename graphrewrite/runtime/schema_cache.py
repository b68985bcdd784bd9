"""TensorFlow's message descriptors and op registry, cached so that it need not be imported."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrewrite.runtime import tf_import

MESSAGE_MODULES = (
    "tensorflow.core.protobuf.saved_model_pb2",
    "tensorflow.core.protobuf.trackable_object_graph_pb2",
    "tensorflow.core.protobuf.control_flow_pb2",
    "tensorflow.core.protobuf.queue_runner_pb2",
    "tensorflow.core.protobuf.tensor_bundle_pb2",
    "tensorflow.core.framework.variable_pb2",
    "tensorflow.core.example.example_pb2",
)


@dataclass(frozen=True)
class Snapshot:
    files: list[bytes]  # Serialized FileDescriptorProtos, each after those that it imports.
    ops: bytes  # A serialized OpList.


@functools.cache
def cached() -> Snapshot | None:
    """The snapshot of the installed build, or None once TensorFlow itself is there to ask."""
    if tf_import.is_imported():
        # Its registry may hold this process's custom ops, which must stay out of the cache.
        return None
    path = _cache_path()
    snapshot = _read(path) if path else None
    if snapshot is None:
        tf_import.tensorflow()
        if path:
            _write(path, _take())
    return snapshot


def _cache_path() -> Path | None:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return None
    entry = Path(spec.origin)
    site = entry.parent.parent
    releases = sorted(path.name for path in site.glob("t[ef]*.dist-info"))
    status = entry.stat()
    build = (str(entry), status.st_size, status.st_mtime_ns, releases, MESSAGE_MODULES)
    key = hashlib.sha256(ascii(build).encode()).hexdigest()[:16]
    return _cache_folder() / f"tensorflow-{key}.zip"


def _cache_folder() -> Path:
    if chosen := os.environ.get("GRAPHREWRITE_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("graphrewrite")


def live_ops() -> bytes:
    """The serialized OpList of this process. It imports TensorFlow."""
    from tensorflow.python.client import pywrap_tf_session

    buffer = pywrap_tf_session.TF_GetAllOpList()
    try:
        return bytes(pywrap_tf_session.TF_GetBuffer(buffer))
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)


def _take() -> Snapshot:
    files: dict[str, bytes] = {}

    def add(file: Any) -> None:
        if file.name not in files:
            for dependency in file.dependencies:
                add(dependency)
            files[file.name] = file.serialized_pb

    for module in MESSAGE_MODULES:
        add(importlib.import_module(module).DESCRIPTOR)
    # The well-known types belong to the installed protobuf, which can change on its own.
    ours = [data for name, data in files.items() if not name.startswith("google/")]
    return Snapshot(ours, live_ops())


def _read(path: Path) -> Snapshot | None:
    # A zip file, because its checksums reveal any damage.
    try:
        with zipfile.ZipFile(path) as archive:
            count = int(archive.read("count"))
            return Snapshot([archive.read(str(i)) for i in range(count)], archive.read("ops"))
    except Exception:  # Damage can surface as nearly any error, and only costs an import.
        return None


def _write(path: Path, snapshot: Snapshot) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            with zipfile.ZipFile(draft, "w") as archive:
                archive.writestr("count", str(len(snapshot.files)))
                archive.writestr("ops", snapshot.ops)
                for index, file in enumerate(snapshot.files):
                    archive.writestr(str(index), file)
            draft.replace(path)

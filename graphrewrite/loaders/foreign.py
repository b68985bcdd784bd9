"""Names the files that get mistaken for a TensorFlow graph, and says what to do with them."""

from __future__ import annotations

import re
from pathlib import Path

from graphrewrite.runtime.checkpoint import bundle, sorted_table

_EXPORT = "Load it in Keras, and rewrite the SavedModel that `model.export(folder)` writes."
_SOURCE = "Rewrite the TensorFlow model that it was converted from, and convert again."
_ARCHIVE = "an archive. Unpack it, and pass the model inside."
_CHECKPOINT = (
    "a checkpoint, which holds weights but no graph. "
    "Pass the SavedModel or the .meta file that it belongs to."
)
_CHUNKED = (
    "a chunked SavedModel (saved_model.cpb), which open-source TensorFlow cannot load. "
    "Export it again without `experimental_image_format`."
)

_BY_START = {
    rb"\x89HDF\r\n": f"a Keras HDF5 file. {_EXPORT}",
    rb"PK\x03\x04.{26}(metadata|config)\.json": f"a .keras file. {_EXPORT}",
    rb"....TFL3": f"a TFLite model. {_SOURCE}",
    rb"PK\x03\x04|\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar": _ARCHIVE,
    rb"version https://git-lfs": "a Git LFS pointer, not the file. Run `git lfs pull`.",
    rb"model_checkpoint_path:": _CHECKPOINT,
    # An IR version, which is above any SavedModel schema version, and then a field of ModelProto.
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model. {_SOURCE}",
}


def describe_file(path: Path, data: bytes) -> str | None:
    """What a file is and the next step, to follow "<path> is"; None if it is not recognised."""
    if not data[:4096].strip() and not data.strip():
        return "empty. Export or download it again."
    for pattern, description in _BY_START.items():
        if re.match(pattern, data[:512], re.DOTALL):
            return description
    if path.suffix == ".cpb":
        return _CHUNKED
    if data.endswith(sorted_table.MAGIC) or re.search(r"\.data-\d{5}-of-\d{5}$", path.name):
        return _CHECKPOINT
    return None


def describe_folder(folder: Path) -> str:
    """As `describe_file`, for a folder without a saved_model.pb."""
    names = sorted(path.name for path in folder.iterdir())
    if "saved_model.cpb" in names:
        return _CHUNKED
    if graphs := [name for name in names if name.endswith((".meta", ".pb", ".pbtxt"))]:
        return f"a folder without a saved_model.pb. Pass a file in it, such as {graphs[-1]}."
    if "config.json" in names and any(name.endswith(".weights.h5") for name in names):
        return f"an unpacked Keras model. {_EXPORT}"
    if any(name.endswith(".index") for name in names):
        return _CHECKPOINT
    return "a folder without a saved_model.pb, or a numbered version that has one."


def describe_missing(path: Path) -> str:
    """As `describe_file`, for a path that does not exist."""
    if re.match(r"[a-z][a-z0-9]+:/", str(path)):
        return "a URL with a slash missing. Pass it as a string, not as a Path."
    if path.name and path.parent.is_dir() and bundle.files(path):
        return f"the prefix of {_CHECKPOINT}"
    return "not there: no such file or folder."

"""Reads the files that hold a model's inputs or its expected answers."""

import base64
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphrewrite.errors import EditError
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.storage.tfrecord import is_tfrecord, read_records
from graphrewrite.runtime import schema

UNNAMED = ""
"""The name of a value that is for the only input, or output, that there is."""

_REQUEST_KEYS = ("instances", "inputs")
_RESPONSE_KEYS = ("predictions", "outputs")
_ROW_FORMATS = ("instances", "predictions")


@dataclass(frozen=True)
class Request:
    """The values for one call, by whatever names the user gave them."""

    values: Mapping[str, Any] = field(default_factory=dict)
    signature: str | None = None
    prefers_default: bool = False
    examples: Sequence[bytes] = ()  # Serialized tf.Examples, in place of `values`.


def read_file(path: Path) -> list[Request]:
    """Tells the format by the content. Raises OSError, or ValueError with the reason."""
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b\x08") and not is_tfrecord(data):
            data = gzip.decompress(data)
        if is_tfrecord(data):
            return _read_records(data)
        if data.startswith((b"\x93NUMPY", b"PK")):
            return [_read_arrays(data)]
        return _read_json(data)
    except (EOFError, OSError, RecursionError, EditError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(error) from error


def _read_arrays(data: bytes) -> Request:
    try:
        loaded = np.load(io.BytesIO(data))
        arrays = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except ValueError as error:
        if "allow_pickle" not in str(error):  # NumPy's advice is of no use to our users.
            raise
        raise ValueError(
            "it holds pickled objects; save strings with dtype 'S' or 'U', or use JSON"
        ) from error
    if not arrays:
        raise ValueError("it holds no arrays")
    return Request(arrays)


def _read_records(data: bytes) -> list[Request]:
    records = list(read_records(data))
    if requests := _warmup_requests(data):
        return requests
    try:
        if all(schema.Example.FromString(record).HasField("features") for record in records):
            return [Request(examples=records)]
    except DecodeError:
        pass
    raise ValueError("its records are neither tf.Examples nor Predict requests for warming up")


def _warmup_requests(data: bytes) -> list[Request]:
    try:
        logs = warmup.parse_logs(data)
    except ValueError:
        return []
    return [
        Request(
            {key: tensor.numpy() for key, tensor in warmup.inputs_of(request).items()},
            warmup.signature_of(request),
        )
        for request in (log.predict_log.request for log in logs if log.HasField("predict_log"))
    ]


def _read_json(data: bytes) -> list[Request]:
    try:
        # Given bytes, the parser recognises UTF-16, UTF-32 and byte order marks.
        document = json.loads(data, object_hook=_decode_b64)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"it is neither an .npz file nor JSON nor a TFRecord file ({error})"
        ) from error
    bodies = document if isinstance(document, list) and document else [document]
    return [_read_body(body) for body in bodies]


def _decode_b64(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"b64"} or not isinstance(fields["b64"], str):
        return fields
    text = "".join(fields["b64"].split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"{text[:20]!r} is not base64") from error


def _read_body(body: Any) -> Request:
    """A request to the predict method of TF Serving's REST API, or its response."""
    keys = body.keys() & {*_REQUEST_KEYS, *_RESPONSE_KEYS} if isinstance(body, dict) else set()
    if len(keys) != 1:
        raise ValueError(
            'a predict request is an object with either "instances" or "inputs", and a response '
            'one with either "predictions" or "outputs"'
        )
    [key] = keys
    values = _columns(body[key], key) if key in _ROW_FORMATS else body[key]
    return Request(
        values if isinstance(values, dict) else {UNNAMED: values},
        str(body.get("signature_name") or "") or None,
        prefers_default=key in _REQUEST_KEYS,
    )


def _columns(rows: Any, key: str) -> Any:
    if not isinstance(rows, list) or not rows:
        raise ValueError(f'"{key}" must be a list of at least one instance')
    if not any(isinstance(row, dict) for row in rows):
        return rows
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        names = "inputs" if key in _REQUEST_KEYS else "outputs"
        raise ValueError(f"all {key} must name the same {names}")
    return {name: [row[name] for row in rows] for name in rows[0]}

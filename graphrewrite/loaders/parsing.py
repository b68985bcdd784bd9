"""Recognises a GraphDef, MetaGraphDef or SavedModel by its content."""

from __future__ import annotations

import re
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError

from graphrewrite.errors import ModelError
from graphrewrite.loaders import foreign
from graphrewrite.loaders.text import decode_text
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import MAX_MESSAGE_BYTES, Proto

_TYPES = ("GraphDef", "MetaGraphDef", "SavedModel")
_FIRST_FIELD = re.compile(r"(?:\s|#[^\n]*\n)*([a-z_]+)(?:\s|#[^\n]*\n)*[:{<]")
_OP_NAME = re.compile(r"[^\x00-\x1f]+")
_MAX_NESTING = 100  # The limit of protobuf's binary parser, which is what TensorFlow can read.


def read_message(path: Path) -> tuple[Proto, bool]:
    """The message in a file, and whether the file is text."""
    try:
        if not path.is_file():
            raise ModelError(f"{path} is not a regular file.")
        if path.stat().st_size > MAX_MESSAGE_BYTES:
            with path.open("rb") as file:
                description = foreign.describe_file(path, file.read(4096))
            raise ModelError(f"{path} is {description or 'past the 2 GiB that protobuf can read.'}")
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    if description := foreign.describe_file(path, data):
        raise ModelError(f"{path} is {description}")
    if (type_name := _type_of_text(data)) is not None:
        return _parse_text(path, data, type_name), True
    # A SavedModel begins with its schema version. Trying a wrong type first can copy the file.
    for type_name in reversed(_TYPES) if data[0] == 0x08 else _TYPES:
        try:
            message = getattr(schema, type_name).FromString(data)
        except DecodeError:
            continue
        if _is_plausible(message):
            return message, False
    raise ModelError(
        f"{path} is not a whole GraphDef, MetaGraphDef or SavedModel. "
        "It may be truncated, nested too deeply, or a file of another kind."
    )


def _type_of_text(data: bytes) -> str | None:
    """The message type that the first field of a text file belongs to."""
    start = decode_text(data[: 2**20], errors="replace")
    first = _FIRST_FIELD.match(start)
    # A binary graph can begin like text, but soon has the tag of its first node's op.
    if first is None or "\x12" in start[: first.end() + 256]:
        return None
    fits = (name for name in _TYPES if first[1] in getattr(schema, name).DESCRIPTOR.fields_by_name)
    return next(fits, None)


def _parse_text(path: Path, data: bytes, type_name: str) -> Proto:
    message = getattr(schema, type_name)()
    try:
        text_format.Parse(decode_text(data), message)
        # The round trip holds text to the binary parser's limit on nesting.
        return type(message).FromString(message.SerializeToString())
    except (text_format.ParseError, UnicodeDecodeError, ValueError) as error:
        raise ModelError(f"{path} is not a valid text {type_name}: {str(error)[:300]}") from None
    except (RecursionError, DecodeError, EncodeError):
        raise ModelError(f"{path} nests messages more than {_MAX_NESTING} deep.") from None


def _is_plausible(message: Proto) -> bool:
    """Protobuf parses much that is of another type, so look for a graph in the result."""
    match message.DESCRIPTOR.name:
        case "SavedModel":
            metas = message.meta_graphs
            return bool(metas) and all(meta.HasField("graph_def") for meta in metas)
        case "MetaGraphDef":
            return message.HasField("graph_def") and _is_plausible(message.graph_def)
    if message.node:
        return all(_OP_NAME.fullmatch(text) for text in (message.node[0].name, message.node[0].op))
    if functions := message.library.function:
        return _OP_NAME.fullmatch(functions[0].signature.name) is not None
    return message.versions.producer > 0

"""Messages as bytes."""

from __future__ import annotations

from google.protobuf import text_format, unknown_fields
from google.protobuf.message import EncodeError

from graphrewrite.errors import ModelError
from graphrewrite.ir.serde.serialize import TOO_LARGE
from graphrewrite.runtime.schema import MAX_MESSAGE_BYTES, Proto
from graphrewrite.runtime.varints import varint

_CONTAINERS = frozenset({"SavedModel", "MetaGraphDef", "GraphDef", "FunctionDefLibrary"})
_LENGTH_DELIMITED = 2


def encode_binary(message: Proto) -> list[bytes]:
    """The deterministic serialization, in pieces: all at once, it takes three times its size."""
    try:
        pieces = _pieces(message)
    except EncodeError:
        raise ModelError(TOO_LARGE) from None
    if sum(map(len, pieces)) > MAX_MESSAGE_BYTES:
        raise ModelError(TOO_LARGE)
    return pieces


def encode_text(message: Proto) -> list[bytes]:
    known = type(message).FromString(b"".join(encode_binary(message)))
    known.DiscardUnknownFields()
    if known.ByteSize() != message.ByteSize():
        raise ModelError(
            "The model has fields that the installed TensorFlow does not know, and text would "
            "lose them. Write a binary file."
        )
    return [text_format.MessageToString(message).encode()]


def _pieces(message: Proto) -> list[bytes]:
    if message.DESCRIPTOR.name not in _CONTAINERS or len(unknown_fields.UnknownFieldSet(message)):
        return [message.SerializeToString(deterministic=True)]
    pieces = []
    for field, value in message.ListFields():
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            pieces.append(
                type(message)(**{field.name: value}).SerializeToString(deterministic=True)
            )
            continue
        tag = varint(field.number << 3 | _LENGTH_DELIMITED)
        is_container = field.message_type.name in _CONTAINERS
        for item in [value] if hasattr(value, "DESCRIPTOR") else value:
            inner = _pieces(item) if is_container else (item.SerializeToString(deterministic=True),)
            pieces.append(tag + varint(sum(map(len, inner))))
            pieces += inner
    return pieces

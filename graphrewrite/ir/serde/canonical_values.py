"""One form for values that TensorFlow and Keras store in several ways."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np
from google.protobuf import empty_pb2
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from graphrewrite.errors import EditError
from graphrewrite.ir.types import tensors
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import read_shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

_KERAS_LIST = "_all_variables"


def tensor_form(tensor: Tensor) -> Hashable:
    """Equal when two tensors have the same bits, in whichever way they are stored."""
    proto, dtype = tensor._proto, tensor.dtype
    try:
        if tensors.is_lazy(tensor) or proto.tensor_content or dtype.numpy is None:
            elements = tensor.numpy().reshape(-1)
        else:  # Not expanded, since a few bytes can stand for gigabytes.
            elements = tensors._stored_elements(proto, dtype, dtype.numpy)
    except (EditError, ValueError, OverflowError):
        return proto.SerializeToString(deterministic=True)
    if len(elements) > tensor.size:
        return proto.SerializeToString(deterministic=True)
    if tensor.size and not len(elements):
        elements = np.array([b""], object) if dtype is DType.STRING else np.zeros(1, dtype.numpy)
    if dtype is DType.STRING and len(elements) == 1 and _KERAS_LIST.encode() in elements[0]:
        elements = np.array([_checkpoint_graph_form(elements[0])], object)
    digest = hashlib.sha256(_without_repeated_end(elements)).digest() if len(elements) else b""
    return int(dtype), str(read_shape(proto.tensor_shape)), digest


def _without_repeated_end(elements: tensors.Array) -> Any:
    """The bytes of the elements up to where the last one merely repeats."""
    is_text = elements.dtype.hasobject
    rows = elements if is_text else np.ascontiguousarray(elements).view(np.uint8)
    rows = rows.reshape(len(elements), -1)
    if len(rows) > 1 and (rows[-1] == rows[-2]).all():
        others = np.flatnonzero((rows != rows[-1]).any(axis=1))
        rows = rows[: others[-1] + 2 if len(others) else 1]
    return repr(rows.tolist()).encode() if is_text else rows


def config_form(text: str) -> Hashable:
    """A serialized ConfigProto, whose map of device counts comes in any order."""
    try:
        message = empty_pb2.Empty.FromString(text.encode("utf-8", "surrogateescape"))
    except DecodeError:
        return text
    unknown: Any = UnknownFieldSet(message)
    fields = [(field.field_number, repr(field.data)) for field in unknown]
    return tuple(sorted(fields, key=lambda field: field if field[0] == 1 else field[:1]))


def sort_keras_variables(objects: Proto) -> None:
    """Keras keeps the variables of an export alive in a private list, in the order of a set."""
    for child in objects[0].children if objects else ():
        if child.local_name == _KERAS_LIST and 0 <= child.node_id < len(objects):
            items = objects[child.node_id].children
            for item, node_id in zip(items, sorted(item.node_id for item in items), strict=True):
                item.node_id = node_id


def _checkpoint_graph_form(data: bytes) -> bytes:
    try:
        graph = schema.TrackableObjectGraph.FromString(data)
    except DecodeError:
        return data
    sort_keras_variables(graph.nodes)
    return graph.SerializeToString(deterministic=True)

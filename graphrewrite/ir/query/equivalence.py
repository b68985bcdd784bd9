"""What makes two nodes interchangeable, apart from their edges."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import ANNOTATIONS
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor, is_lazy

_SMALL_SIZE = 2**12


def special_marks(node: Node) -> list[str]:
    """The underscore attributes that may change how a node is run or compiled."""
    return sorted(node._marks())


def attrs_key(node: Node) -> Hashable:
    """Equal for nodes of one op whose attributes mean the same, a Const's elements aside."""
    defaults = node._attr_defaults()
    key: list[tuple[str, Hashable]] = []
    for name, attr in node._proto.attr.items():
        if name == "value" and node._op == "Const":
            key.append((name, tuple(dim.size for dim in attr.tensor.tensor_shape.dim)))
        elif name not in ANNOTATIONS:
            # Bytes, since 0.0 equals -0.0 and NaN does not equal itself.
            spelled = attr.SerializeToString(deterministic=True)
            if name not in defaults or spelled != defaults[name].SerializeToString():
                key.append((name, spelled))
    return frozenset(key)


def elements_digest(tensor: Tensor) -> bytes:
    """Equal only for tensors of one dtype and shape whose elements have the same bits."""
    proto = tensor._proto
    if not is_lazy(tensor) and not proto.tensor_content and tensor.size > _SMALL_SIZE:
        # Decoding could expand one stored element to millions.
        return b"stored" + hashlib.sha256(proto.SerializeToString(deterministic=True)).digest()
    array = tensor.numpy()
    if tensor.dtype is DType.STRING:
        return hashlib.sha256(repr(array.tolist()).encode()).digest()
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()

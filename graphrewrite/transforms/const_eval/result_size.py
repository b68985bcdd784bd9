"""How much memory a node's results would take, judged before it runs."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import serialized_size
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor, stored_bytes

# No shape function can size their results, but the size of their inputs bounds it.
BOUNDED_OPS = frozenset(
    {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "ListDiff", "DynamicPartition"}
    | {"BroadcastGradientArgs", "StringSplit", "StringSplitV2"}
)
MAX_EXPANSION = 2**24  # A few bytes of a file must not cost seconds.
# Their strings can be any number of times as long as those that they read.
_INFLATING_OPS = frozenset(
    {"DecodeCompressed", "RegexReplace", "StaticRegexReplace", "StringNGrams"}
)
_MAX_STRING_BYTES = 2**27


def bytes_of(values: Sequence[Value], shapes: Sequence[Shape]) -> int | None:
    """The memory that `values` take with these shapes, counting one byte for each string."""
    total = 0
    for value, shape in zip(values, shapes, strict=True):
        if shape.size is None or value.dtype is None or value.dtype.numpy is None:
            return None
        total += shape.size * (1 if value.dtype is DType.STRING else value.dtype.numpy.itemsize)
    return total


def is_narrow(dtype: DType | None) -> bool:
    """Whether a dtype is a number of 16 bits or fewer, as those of compressed weights are."""
    if dtype is None or dtype.numpy is None or dtype is DType.BOOL:
        return False
    return dtype.numpy.itemsize <= 2


def expansion(value: Value) -> int:
    """The bytes that a constant takes in memory beyond those that it takes in the file."""
    return tensor.nbytes - stored_bytes(tensor) if (tensor := value.constant) else 0


def are_strings_bounded(node: Node, count: int) -> bool:
    """Whether `count` new strings are few enough, even if each joins the longest of every input."""
    tensors = [tensor for value in node.inputs if (tensor := value.constant)]
    longest = serialized_size(node)  # It holds separators and templates.
    if node.op == "AsString":
        longest += max(node.attrs["width"], node.attrs["precision"], 0)
    for tensor in tensors:
        if tensor.dtype is DType.STRING:
            longest += max(map(len, tensor.numpy().flat), default=0)
    count = max([count, *(tensor.size for tensor in tensors)])
    return node.op not in _INFLATING_OPS and count * longest <= _MAX_STRING_BYTES


def payload(tensor: Tensor) -> int:
    """The bytes of a result that count as growth of the model."""
    return stored_bytes(tensor) if tensor.dtype is DType.STRING else tensor.nbytes

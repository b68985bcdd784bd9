"""Replaces the readers of a tensor list whose elements are each known to be some tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from graphrewrite import Builder, Context, Declined, Graph, Node, Value

_SOURCES = (
    *("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", "TensorListScatterV2"),
    "TensorListSplit",
)
_READERS = (
    *("TensorListGetItem", "TensorListPopBack", "TensorListGather", "TensorListStack"),
    *("TensorListConcat", "TensorListConcatV2", "TensorListLength"),
)
_MAX_LENGTH = 1024
"""A longer list stays, since each element may cost a node."""


class _Rows(NamedTuple):
    """`tensor[index]`, for one index or for a list of them."""

    tensor: Value
    rows: int | range


_Element: TypeAlias = Value | _Rows | None
"""None for one that was never written."""
_Elements: TypeAlias = tuple[_Element, ...]


def replace_static_lists(graph: Graph, ctx: Context) -> bool:
    """Says whether any reader was replaced."""
    # Under Switch and Merge, a list may be dead where its elements are not.
    if graph.has_v1_control_flow or not any(graph.find(*_SOURCES)):
        return False
    known: dict[Value, _Elements] = {}
    readers: list[tuple[Node, _Elements]] = []
    for node in graph.sorted():
        if node.can_be_fed:
            continue
        if (elements := _elements_after(node, known, ctx)) is not None:
            known[node.outputs[0]] = elements
        if node.op in _READERS and node.inputs[0] in known:
            readers.append((node, known[node.inputs[0]]))
    has_changed = False
    # Last first, since an element may be the result of an earlier reader.
    for node, elements in reversed(readers):
        if not node.is_removed:
            with ctx.attempt(node):
                _replace(node, elements, ctx)
            has_changed |= node.is_removed
    return has_changed


def _elements_after(node: Node, known: Mapping[Value, _Elements], ctx: Context) -> _Elements | None:
    """The elements of the list that is the node's first output, if they are known."""
    match node:
        case Node("EmptyTensorList"):
            return ()
        case Node("TensorListReserve", [_, size]):
            return _resized((), _integer(size))
        case Node("TensorListFromTensor", [tensor, _]):
            count = (ctx.shape(tensor).dims or (None,))[0]
            if count is not None and count <= _MAX_LENGTH:
                return tuple(_Rows(tensor, row) for row in range(count))
        case Node("TensorListSplit", [tensor, _, lengths]):
            if (sizes := _integers(lengths)) is not None and len(sizes) <= _MAX_LENGTH:
                starts = [sum(sizes[:index]) for index in range(len(sizes))]
                pairs = zip(starts, sizes, strict=True)
                return tuple(_Rows(tensor, range(start, start + size)) for start, size in pairs)
        case Node("TensorListScatterV2", [tensor, indices, _, size]):
            if (count := _integer(size)) is not None:
                return _scattered(_resized((), max(count, 0)), tensor, _integers(indices))
        case Node(op, [handle, *operands]) if handle in known:
            return _edited(known[handle], op, operands)
    return None


def _edited(elements: _Elements, op: str, operands: Sequence[Value]) -> _Elements | None:
    match op, operands:
        case "Identity", _:
            return elements
        case "TensorListPushBack", [item] if len(elements) < _MAX_LENGTH:
            return (*elements, item)
        case "TensorListPopBack", _ if elements:
            return elements[:-1]
        case "TensorListResize", [size]:
            return _resized(elements, _integer(size))
        case "TensorListSetItem", [index, item]:
            # Beyond the end it either grows the list or fails.
            if (at := _integer(index)) is not None and 0 <= at < _MAX_LENGTH:
                gap = (None,) * (at - len(elements))
                return (*elements[:at], *gap, item, *elements[at + 1 :])
        case "TensorListScatterIntoExistingList", [tensor, indices]:
            return _scattered(elements, tensor, _integers(indices))
    return None


def _resized(elements: _Elements, size: int | None) -> _Elements | None:
    if size is None or not 0 <= size <= _MAX_LENGTH:
        return None
    return (*elements[:size], *(None,) * (size - len(elements)))


def _scattered(
    elements: _Elements | None, tensor: Value, indices: list[int] | None
) -> _Elements | None:
    if elements is None or not indices or not 0 <= min(indices) <= max(indices) < _MAX_LENGTH:
        return None
    rows = {index: _Rows(tensor, row) for row, index in enumerate(indices)}
    padded = (*elements, *(None,) * (max(indices) + 1 - len(elements)))
    return tuple(rows.get(index, element) for index, element in enumerate(padded))


def _replace(node: Node, elements: _Elements, ctx: Context) -> None:
    b, read = Builder(node), _elements_read(node, elements)
    results: list[Value | None]
    if node.op == "TensorListLength":
        results = [b.constant(len(elements), node.outputs[0].dtype)]
    elif not any(read) or (None in read and node.op not in ("TensorListStack", "TensorListGather")):
        raise Declined("it reads an element that was never written")
    elif node.op == "TensorListGetItem":
        results = [*_values(b, read)]
    elif node.op == "TensorListPopBack":
        results = [None, *_values(b, read)]
    elif node.op in ("TensorListStack", "TensorListGather"):
        results = [_stacked(b, read)]
    else:
        parts = _values(b, read)
        results = [b.ConcatV2(parts, 0) if len(parts) > 1 else parts[0], None]
    pairs = zip(node.outputs, results, strict=True)
    ctx.require(all(new or not old.use_count for old, new in pairs), "its other output is read too")
    ctx.keep_effects(node, node.inputs, filter(None, results))
    node.graph.replace(node, results, ignoring=node.inputs)
    ctx.count("readers replaced")


def _elements_read(node: Node, elements: _Elements) -> _Elements:
    if node.op == "TensorListPopBack":
        return elements[-1:]
    if node.op not in ("TensorListGetItem", "TensorListGather"):
        return elements
    indices = _integers(node.inputs[1])
    if indices is None or not all(0 <= index < len(elements) for index in indices):
        raise Declined("it does not read at constant indices inside the list")
    return tuple(elements[index] for index in indices)


def _stacked(b: Builder, elements: _Elements) -> Value:
    """Rows of one tensor take one gather."""
    rows = [each for each in elements if isinstance(each, _Rows) and isinstance(each.rows, int)]
    if len(rows) == len(elements) and all(each.tensor is rows[0].tensor for each in rows):
        return b.GatherV2(rows[0].tensor, [each.rows for each in rows], 0)
    return b.Pack(_values(b, elements))


def _values(b: Builder, elements: _Elements) -> list[Value]:
    """An element that was never written is zeros, in the shape of the others."""

    def value(element: Value | _Rows) -> Value:
        if isinstance(element, Value):
            return element
        tensor, rows = element
        if isinstance(rows, int):
            return b.StridedSlice(tensor, [rows], [rows + 1], [1], shrink_axis_mask=1)
        return b.StridedSlice(tensor, [rows.start], [rows.stop], [1])

    values = [value(element) if element else None for element in elements]
    first = next(filter(None, values))
    return [each or b.ZerosLike(first) for each in values]


def _integers(value: Value) -> list[int] | None:
    """A list may be longer than `Value.literal` reads."""
    return value.constant.numpy().reshape(-1).tolist() if value.constant else None


def _integer(value: Value) -> int | None:
    return value.literal if isinstance(value.literal, int) else None

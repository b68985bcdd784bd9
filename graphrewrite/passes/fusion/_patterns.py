"""What the embedding rewrites share: a view of values for `match`, and the final edit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.pipeline.context import Context

INDEX_TYPES = (DType.INT32, DType.INT64)

_SYNONYMS = {"Add": "AddV2", "Div": "RealDiv", "SelectV2": "Select"}
_MAX_OPERANDS = 8  # A parser may have thousands, and no pattern looks at them.
_MAX_SMALL_SIZE = 64
_MAX_SIZE_DEPTH = 16


class Mismatch(Exception):
    """A candidate differs from the pattern. The message is the reason for the report."""


def source(value: Value) -> Value:
    """The value behind any Identity and IdentityN nodes, short of a variable that may change."""
    while not (found := value.source).is_ref:
        node = found.node
        if node.op != "IdentityN" or node.can_be_fed:
            return found
        value = node.inputs[found.index]
    return value


def view(value: Value) -> tuple[str, list[Value]]:
    """The op that computes a value, and the sources of its operands.

    An output after the first is spelled as in `Unique:1`. Synonyms get one name, and `Gather`
    stands for any gather of whole rows. The op is empty where the value can be fed.
    """
    value = source(value)
    node = value.node
    if node.can_be_fed:
        return "", []
    op, inputs = _SYNONYMS.get(node.op, node.op), node.inputs
    if op == "GatherV2" and literal(inputs[2]) == 0 and not node.attrs["batch_dims"]:
        op, inputs = "Gather", inputs[:2]
    operands = list(map(source, inputs)) if len(inputs) <= _MAX_OPERANDS else []
    return f"{op}:{value.index}" if value.index else op, operands


def literal(value: Value) -> Any:
    """A small constant as a Python scalar or list; None for any other value."""
    tensor = source(value).constant
    return tensor.numpy().tolist() if tensor and tensor.size <= _MAX_SMALL_SIZE else None


def readers(value: Value) -> list[Node]:
    """The nodes that read a value, directly or through Identity nodes that nothing names."""
    found, pending = [], [value]
    while pending:
        for node in pending.pop().consumers:
            if node.op == "Identity" and not node.named_by and node.consumers:
                pending += node.outputs
            else:
                found.append(node)
    return found


class Dimension(NamedTuple):
    """The size of an axis of a tensor."""

    tensor: Value
    axis: int


class Element(NamedTuple):
    """An element of an integer tensor that is computed at run time."""

    vector: Value
    position: int


Size: TypeAlias = int | Dimension | Element


def sizes(value: Value, ctx: Context, depth: int = 0) -> list[Size]:
    """The elements of a shape, or of a part of one, as symbols. Equal symbols are equal sizes.

    The list is empty where not even their number is known.
    """
    value = source(value)
    count = ctx.shape(value).size
    if value.dtype not in INDEX_TYPES or count is None or count > _MAX_SMALL_SIZE:
        return []
    found = _derived_sizes(value, ctx, depth + 1) if depth < _MAX_SIZE_DEPTH else []
    if len(found) != count:
        found = [Element(value, position) for position in range(count)]
    known = ctx.elements(value) or [None] * count
    return [symbol if size is None else size for symbol, size in zip(found, known, strict=True)]


def dimension(tensor: Value, axis: int, ctx: Context) -> Size:
    """The symbol that `sizes` has for an axis of a tensor."""
    dims = ctx.shape(tensor).dims
    size = dims[axis] if dims else None
    return Dimension(tensor, axis) if size is None else size


def _derived_sizes(value: Value, ctx: Context, depth: int) -> Sequence[Size]:
    def of(operand: Value) -> list[Size]:
        return sizes(operand, ctx, depth)

    match view(value):
        case "Shape", [tensor]:
            return [Dimension(tensor, axis) for axis in range(ctx.shape(tensor).rank or 0)]
        case "Cast" | "Reshape" | "Squeeze" | "ExpandDims" | "Prod", [x, *_]:
            return of(x)  # A product of several has fewer elements, and is thrown away.
        case "Pack", parts if ctx.shape(value).rank == 1:
            return [size for part in parts for size in of(part)]
        case "ConcatV2", [*parts, _] if ctx.shape(value).rank == 1:
            return [size for part in parts for size in of(part)]
        case "Gather", [vector, position] if isinstance(at := literal(position), int):
            return of(vector)[at : at + 1] if ctx.shape(vector).rank == 1 else []
        case "Slice", [vector, begin, _] if start := ctx.elements(begin):
            is_known = len(start) == 1 and start[0] is not None
            return of(vector)[start[0] :][: ctx.shape(value).size] if is_known else []
        case "StridedSlice", [vector, begin, _, step] if start := ctx.elements(begin):
            masks = [value.node.attrs[f"{kind}_mask"] for kind in ("begin", "ellipsis", "new_axis")]
            is_plain = ctx.shape(vector).rank == 1 and literal(step) == [1] and not any(masks)
            if is_plain and start[0] is not None:
                return of(vector)[start[0] :][: ctx.shape(value).size]
    return []


def supersede(nodes: Sequence[Node], values: Sequence[Value]) -> None:
    """Turns each node into an Identity of its new value, which still waits for the same effects.

    Unlike `Graph.replace`, this lets many nodes share one new computation, and leaves out the
    control edges that only lead back into the old one.
    """
    graph = nodes[0].graph

    def sure_to_have_run(node: Node) -> Sequence[Node]:
        return () if node.op in op_families.MERGES or node.can_be_fed else node.producers

    done = ancestors((value.node for value in values), sure_to_have_run)
    for node, value in zip(nodes, values, strict=True):

        def is_bypassed(other: Node, node: Node = node) -> bool:
            return other is node or (other.is_pure and not other.can_be_fed and other not in done)

        def is_needed(other: Node) -> bool:
            return other in graph and other not in done and not is_bypassed(other)

        bypassed = ancestors([node], lambda other: filter(is_bypassed, other.producers))
        waits = [c for other in bypassed for c in other.control_inputs if is_needed(c)]
        inputs = [v for other in bypassed for v in other.inputs if is_needed(v.node)]
        node.become("Identity", [value])
        node.control_inputs = [*waits, *graph.control_edges_for(inputs)]
        node.colocated_with = []  # A gather is colocated with its table, and would keep it alive.
        graph.remove_unused(other for other in bypassed if other is not node)

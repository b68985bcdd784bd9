"""A view of values for `match` that hides spelling, and an edit that many nodes can share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphrewrite import DType, Node, Value, ancestors, ops

INDEX_TYPES = (DType.INT32, DType.INT64)

_SYNONYMS = {"Add": "AddV2", "Div": "RealDiv", "SelectV2": "Select"}
_MAX_OPERANDS = 8  # A parser may have thousands, and no pattern looks at them.
MAX_SMALL_SIZE = 64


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
    return tensor.numpy().tolist() if tensor and tensor.size <= MAX_SMALL_SIZE else None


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


def supersede(nodes: Sequence[Node], values: Sequence[Value]) -> None:
    """Turns each node into an Identity of its new value, which still waits for the same effects.

    Unlike `Graph.replace`, this lets many nodes share one new computation, and leaves out the
    control edges that only lead back into the old one.
    """
    graph = nodes[0].graph

    def sure_to_have_run(node: Node) -> Sequence[Node]:
        return () if node.op in ops.MERGES or node.can_be_fed else node.producers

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

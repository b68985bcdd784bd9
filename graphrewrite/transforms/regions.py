"""Finds the largest groups of chosen nodes that can each be one call, and makes those calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from graphrewrite import ops
from graphrewrite.errors import Declined
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import INTERNAL_PREFIX
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import NO_INLINE
from graphrewrite.ir.types.dtypes import DType

_MAX_COPIED_BYTES = 1024  # A larger constant is passed in, so that it can stay in the checkpoint.


def outputs_by_signature(model: Model) -> dict[str, list[Node]]:
    """Declared outputs may be fetched apart, so they get a key for each set of inputs and state."""
    outputs = {
        key: [value.node for tensor in signature.outputs.values() for value in tensor.values]
        for key, signature in model.signatures.items()
    }
    declared: dict[frozenset[Node], list[Node]] = defaultdict(list)
    for node in (value.node for value in model.outputs):
        needed = ancestors([node], up_to_feeds)
        declared[frozenset(n for n in needed if n.can_be_fed or not n.is_pure)].append(node)
    return outputs | {f"{INTERNAL_PREFIX}{i}": nodes for i, nodes in enumerate(declared.values())}


def up_to_feeds(node: Node) -> Sequence[Node]:
    return () if node.can_be_fed else node.producers


def can_move(node: Node, *, is_output: bool) -> bool:
    """Not if it is named outside the graph, or colocated. An Identity can keep an output's name."""
    can_leave_name = is_output and len(node.outputs) == 1 and node.op not in ops.IDENTITIES
    is_named = node.named_by and not (can_leave_name and Call.of(node) is None)
    return not (node.can_be_fed or is_named or node.colocated_nodes or node.colocated_with)


def regions_of(
    graph: Graph, candidates: set[Node], outputs: dict[str, list[Node]]
) -> list[list[Node]]:
    """Groups of candidates that can each be one call, producers first.

    A group serves one set of signatures, or else one of them would need another's inputs. Its nodes
    have one stage, which rises with each boundary on the way to the outputs, so that no path leaves
    a group and comes back.
    """
    served: dict[Node, set[str | None]] = defaultdict(set)
    for key, nodes in outputs.items():
        for node in ancestors(nodes, up_to_feeds):
            served[node].add(key)
    for node in ancestors((node for node in graph if node not in served), up_to_feeds):
        served[node].add(None)

    def kind(node: Node) -> object:
        return (frozenset(served[node]), node.device) if node in candidates else None

    stages: dict[Node, int] = {}
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in reversed(graph.sorted()):
        own = kind(node)
        stages[node] = max((stages.get(n, 0) + (kind(n) != own) for n in node.users), default=0)
        if own:
            groups[own, stages[node]].append(node)
    return [group[::-1] for group in groups.values()]


def outline(region: list[Node], name: str, **marks: Any) -> Node:
    """Moves a region into a function that is not inlined. It and the new call get the `marks`."""
    graph, inside = region[0].graph, set(region)
    read = dict.fromkeys(v for node in region for v in node.inputs if v.node not in inside)
    copied = [value.node for value in read if _is_small_constant(value)]
    operands = [value for value in read if not _is_small_constant(value)]
    named = [node for node in region if node.named_by]
    computed = (value for node in region for value in node.outputs)
    results = [v for v in computed if v.node in named or not inside.issuperset(v.consumers)]
    if any(value.dtype is DType.VARIANT for value in (*operands, *results)):
        raise Declined("it shares a TensorList with a node that has to stay outside")
    if any(value.dtype is DType.RESOURCE for value in results):
        raise Declined("it returns a resource handle")
    before = dict.fromkeys(c for n in (*region, *copied) for c in n.control_inputs)
    before = {node: None for node in before if node not in inside and node not in copied}
    after = dict.fromkeys(c for node in region for c in node.control_consumers if c not in inside)

    def body(b: Builder, *arguments: Value) -> list[Value]:
        assert isinstance(b.graph, Function)
        b.graph.attrs.update(marks | {NO_INLINE: True})
        values = dict(zip(operands, arguments, strict=True))
        copies = b.graph.copy([*copied, *region], values=values, controls=dict.fromkeys(before, ()))
        return [copies[value.node].outputs[value.index] for value in results]

    if not results:
        raise Declined("nothing reads its results")
    outputs = Builder(region[-1]).call(body, *operands, name=name, **marks)
    call = outputs[0].node
    call.add_control_inputs(before)
    for old, new in zip(results, outputs, strict=True):
        for reader, slot in old.uses:
            if reader not in inside:
                reader.set_input(slot, new)
    for node in after:
        node.add_control_inputs([call])
        node.remove_control_inputs(region)
    for node in named:
        node.remove_control_inputs(node.control_inputs)
        node.become("Identity", [outputs[results.index(node.outputs[0])]])
    graph.remove(*(node for node in region if node not in named))
    graph.remove_unused(copied)
    return call


def _is_small_constant(value: Value) -> bool:
    tensor = value.constant
    return value.node.op == "Const" and tensor is not None and tensor.nbytes <= _MAX_COPIED_BYTES

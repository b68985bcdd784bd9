"""With oneDNN, a normalization by mean and variance runs as one kernel, which is often wrong.

A layer norm gets an epsilon of 0.001, whatever the graph says. Scale and offset are taken to have
one element for each channel. Intermediate results are lost, even if a caller fetches them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER
from graphrewrite.pipeline.context import Context

_KERNEL_EPSILON = 0.001
_SCALING = frozenset({"Mul", "Sub", "RealDiv", "Div"})


class _Norm(NamedTuple):
    root: Node
    total: Node  # Of the variance and the epsilon.
    variance: Node
    squares: Node
    mean: Node
    epsilon: Value


def separate_norms(graph: Graph, ctx: Context) -> None:
    for root in graph.find("Rsqrt", "Sqrt", "Pow"):
        if (norm := _find_norm(root)) and _is_fused_wrongly(norm, ctx):
            root.set_input(0, opaque(root.inputs[0], f"{root.name}/variance"))


def _find_norm(root: Node) -> _Norm | None:
    if not root.is_well_formed or root.inputs[0].node.attrs.get(KEPT_BY_GRAPPLER):
        return None
    total = _producer(root.inputs[0])
    if total.op not in ops.ADDS or not total.is_well_formed:
        return None
    for operand, epsilon in (total.inputs, total.inputs[::-1]):
        match _producer(operand):
            case Node("Mean", [squared, _]) as variance:
                squares = _producer(squared)
                for mean in map(_producer, _operands_of_difference(squares)):
                    if mean.op == "Mean" and mean.is_well_formed:
                        return _Norm(root, total, variance, squares, mean, epsilon)
    return None


def _producer(value: Value) -> Node:
    """Grappler removes a StopGradient, like an Identity."""
    while (node := value.source.node).op == "StopGradient" and node.is_well_formed:
        value = node.inputs[0]
    return node


def _operands_of_difference(squares: Node) -> tuple[Value, ...]:
    match squares:
        case Node("SquaredDifference"):
            return squares.inputs
        case Node("Square" | "Pow", [Value(Node("Sub") as sub), *_]) if sub.use_count == 1:
            return sub.inputs  # Grappler makes a SquaredDifference of the two.
    return ()


def _is_fused_wrongly(norm: _Norm, ctx: Context) -> bool:
    starts = [norm.mean, norm.squares, norm.variance, norm.total, norm.root]
    parts = ancestors(starts, lambda node: [n for n in node.consumers if n.op in _SCALING])
    if any(node.is_pinned for node in parts):
        return True
    literal = norm.mean.inputs[1].literal
    if literal is None:  # Grappler may compute it.
        return True
    axes = np.ravel(literal)
    if (axes < 0).any():  # The fusion does not recognize such an axis.
        return False
    shapes = [ctx.shape(weights).dims for weights in _weights(norm, set(parts))]
    if len(axes) == 1:
        epsilon = norm.epsilon.literal
        width = (ctx.shape(norm.mean.inputs[0]).dims or (None,))[-1]
        has_epsilon = isinstance(epsilon, float) and math.isclose(
            epsilon, _KERNEL_EPSILON, rel_tol=1e-6
        )
        return not has_epsilon or any(dims != (width,) for dims in shapes)
    channels = ctx.shape(norm.mean.outputs[0]).dims or (None,)
    per_channel = (1, *channels[1:])
    return any(d is None or (1,) * (len(channels) - len(d)) + d != per_channel for d in shapes)


def _weights(norm: _Norm, parts: set[Node]) -> list[Value]:
    """What the normalized values are scaled by, and what is then added to them."""
    steps = {node for node in parts if node.op in _SCALING}
    if not any(node.op == "Sub" and _producer(node.inputs[1]) in steps for node in steps):
        steps |= {n for node in steps for n in node.consumers if n.op in ops.ADDS} - parts
    known = {*parts, _producer(norm.mean.inputs[0])}
    return [value for node in steps for value in node.inputs if _producer(value) not in known]

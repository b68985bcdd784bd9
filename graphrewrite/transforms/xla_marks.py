"""Takes XLA's marks from one function and from its calls."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.calls import Call, plain_call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import CLUSTER, MUST_COMPILE
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import GROUPABLE_CONVOLUTIONS
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.call_ordering import Fencer
from graphrewrite.transforms.inline_call import Inliner, protection

# What Keras's wrapper holds besides the convolution and arithmetic on shapes.
_SUPPORTING_OPS = frozenset(
    {"Const", "ReadVariableOp", "Identity", "NoOp", "Cast", "Reshape", "ExpandDims", "Squeeze"}
    | {"Transpose", "Pad", "SpaceToBatchND", "BatchToSpaceND", "Shape"}
)


def must_compile(graph: Graph) -> bool:
    """Whether a graph is a function that is marked for XLA, itself or in one of its calls."""
    if not isinstance(graph, Function):
        return False
    marked = (graph.attrs, *(caller.attrs for caller in graph.callers))
    return any(attrs.get(MUST_COMPILE) for attrs in marked)


def is_convolution_wrapper(function: Function) -> bool:
    """Whether XLA must compile a function that holds just one convolution, as Keras makes them."""

    def is_supporting(node: Node) -> bool:
        is_index = (value.dtype is DType.INT32 for value in (*node.inputs, *node.outputs))
        return node.op in _SUPPORTING_OPS or (node.is_pure and all(is_index))

    if not any(function.find(*GROUPABLE_CONVOLUTIONS)) or not must_compile(function):
        return False
    return sum(not is_supporting(node) for node in function) == 1


def unmark_and_inline(functions: Sequence[Function], ctx: Context) -> None:
    """Takes XLA's marks from some functions, and inlines their calls where that is allowed."""
    fencer, inliner = Fencer(Effects.of(ctx.model)), Inliner(ctx.model)
    for function in functions:
        function.attrs.pop("_noinline", None)
        unmark(function, [*filter(plain_call, function.callers)], fencer)
        for call in filter(None, map(plain_call, function.callers)):
            if not protection(call):
                with ctx.attempt(call.node):
                    inliner.inline(call)


def unmark(function: Function, calls: list[Node], fencer: Fencer) -> None:
    """Removes XLA's marks from `function` and from `calls`, and unwraps their clusters."""
    if function.attrs.pop(MUST_COMPILE, None):
        function.attrs.pop("_noinline", None)
    for node in calls:
        node.attrs.pop(MUST_COMPILE, None)
        if node.attrs.pop(CLUSTER, None) and isinstance(node.graph, Function):
            _dissolve(node.graph, node, function)
            fencer.fence_callers(node.graph)
    fencer.fence_callers(function)


def _dissolve(cluster: Function, inner: Node, callee: Function) -> None:
    for mark in (CLUSTER, "_noinline"):
        cluster.attrs.pop(mark, None)
    only_forwards = cluster.arguments == inner.inputs and cluster.results == inner.outputs
    if only_forwards and cluster.node_count == 1:
        for call in filter(None, map(Call.of, cluster.callers)):
            call.retarget(call.functions.index(cluster), callee)

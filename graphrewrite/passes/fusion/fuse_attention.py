"""The pass that speeds up multi-head attention."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Declined,
    Dim,
    Graph,
    GraphPass,
    Guarantee,
    Linear,
    Node,
    Rules,
    Value,
    ops,
    rule,
    siblings,
)
from graphrewrite.passes.fusion._einsums import batch_matmul_as_matmul, einsum_as_matmul
from graphrewrite.passes.fusion._formulas import ALREADY_FASTEST
from graphrewrite.passes.fusion._scales import as_scale, fold_scale

_APART = "its queries and keys are not heads of one input, or the reason is given for those"
_MAX_DISTANCE = 24
_PRODUCTS = ops.MATMULS | {"Einsum"}
_BETWEEN_PRODUCTS = ops.ADDS | ops.PASS_THROUGH | ops.RESHAPES
_BETWEEN_PRODUCTS |= {"Cast", "Mul", "RealDiv", "Select", "SelectV2", "Sub"}


@dataclass(frozen=True, kw_only=True)
class FuseAttention(GraphPass):
    """Runs multi-head attention in fewer and larger matrix products.

    A float32 Einsum or BatchMatMul with constant weights becomes a MatMul, and an Einsum of two
    stacks of matrices a BatchMatMulV2. The constant factor on the queries, keys or scores goes into
    the weights, also into one part of a packed projection. Projections of one input that are split
    into heads in the same way, such as query, key and value, become one MatMul and one Transpose.
    Masks stay as they are, and lengths may be unknown.

    Freeze the variables first.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        products = [einsum_as_matmul, batch_matmul_as_matmul]
        Rules([*products, _stack_heads, fold_scale, _merge_projections, _explain]).run(graph, ctx)


@rule("ConcatV2", guarantee="inference")
def _stack_heads(node: Node, ctx: Context) -> None:
    """A projection that is split into heads, which are then stacked on the batch, is transposed."""
    match node.inputs:
        case [Value(Node("Split", [_, x]) as split), _, *_, axis] if axis.literal == 0:
            is_stack = node.inputs[:-1] == split.outputs and split.use_count == len(split.outputs)
        case _:
            return
    dims, count = ctx.dims(x) or (), len(split.outputs)
    if (
        is_stack
        and len(dims) == 3
        and split.inputs[0].literal in (2, -1)
        and (form := ctx.linear(x))
    ):
        b, depth = Builder(node), form.width // count
        heads = b.Transpose(b.reshape(x, [*dims[:2], count, depth]), [2, 0, 1, 3])
        node.graph.replace(node, b.reshape(heads, [dims[0] * count, dims[1], depth]))


def _projection_key(transpose: Node, ctx: Context) -> Hashable:
    if not transpose.is_well_formed:
        return None
    heads, order = transpose.inputs
    if (ctx.shape(heads).rank or 0) < 3 or not (form := ctx.linear(heads, axes=2)):
        return None
    return tuple(form.terms), ctx.dims(heads), ctx.require(order.literal, "its order varies")


@siblings("Transpose", key=_projection_key, guarantee="inference")
def _merge_projections(nodes: Sequence[Node], ctx: Context) -> Sequence[Value]:
    (heads, order), b = nodes[0].inputs, Builder(nodes[0])
    forms = [ctx.require(ctx.linear(node.inputs[0], axes=2), "it is no product") for node in nodes]
    joined = Linear.concat(forms)
    old = {*joined.nodes, *nodes}
    is_private = all(not node.named_by and old.issuperset(node.consumers) for node in joined.nodes)
    ctx.require(is_private, "other nodes read the projections that it would merge")
    *rows, count, depth = ctx.dims(heads) or ()
    # The new axis goes before that of the heads, and then to the front, where Unpack needs no copy.
    sizes = [*_row_sizes(heads, rows, old, ctx), len(nodes), count, depth]
    axes = [axis % (len(rows) + 2) for axis in order.literal]
    moved = [len(rows), *(axis + (axis >= len(rows)) for axis in axes)]
    product = b.linear(joined)
    stacked = b.Reshape(product, b.shape(sizes)) if -1 in sizes else b.reshape(product, sizes)
    ctx.count("projections merged", len(nodes))
    parts: Sequence[Value] = b.Unpack(b.Transpose(stacked, moved), num=len(nodes))
    return parts


def _row_sizes(
    heads: Value, rows: list[int | Dim], old: set[Node], ctx: Context
) -> Sequence[int | Dim]:
    """The leading sizes, in terms of tensors that stay. One of them may be -1."""

    def stay(sizes: Sequence[int | Dim]) -> bool:
        return not any(t.node in old for s in sizes if isinstance(s, Dim) for t in s.tensors)

    if stay(rows):
        return rows
    # What -1 stands for in an empty tensor depends on its axes, so those must stay too.
    match heads.source.node:
        case Node("Reshape", [matrix, target]) if ctx.shape(matrix).rank == 2:
            if (sizes := ctx.sizes(target)) and stay(sizes[:-2]):
                return sizes[:-2]
    raise Declined("the sizes of its heads cannot be told from its input")


@rule("Softmax")
def _explain(softmax: Node, ctx: Context) -> None:
    """Says what is left to do in an attention: a Softmax between two products."""

    def near(step: Callable[[Node], Iterable[Node]]) -> list[Node]:
        rim = [softmax]
        for node in itertools.islice(rim, _MAX_DISTANCE):
            rim += step(node) if node is softmax or node.op in _BETWEEN_PRODUCTS else ()
        return rim

    before = near(lambda node: (value.node for value in node.inputs))
    scores = [n for n in before if n.op in _PRODUCTS and not any(v.constant for v in n.inputs)]
    if scores and any(node.op in _PRODUCTS for node in near(lambda node: node.consumers)):
        operands = [value.source.node for value in scores[0].inputs]
        is_scaled = any(map(as_scale, (*before[: before.index(scores[0])], *operands)))
        ctx.require(not is_scaled, "no projection with constant weights can take its scale alone")
        is_merged = len({node.inputs[0] for node in operands if node.inputs}) == 1
        ctx.skip(softmax, ALREADY_FASTEST if is_merged else _APART)

"""Names the size that a Reshape leaves open, where a residual connection implies it."""

from __future__ import annotations

import math

from graphrewrite import Builder, Context, Node, Value, ops, rule
from graphrewrite.passes.motion._sizes import is_broadcast_of, reads_only_shape

_MAX_DISTANCE = 12


@rule("Reshape", guarantee="inference")
def name_open_length(node: Node, ctx: Context) -> None:
    """BERT joins its heads by `reshape(x, [batch, -1, width])`, and adds the result to its input.

    A mask may have broadcast the batch of `x`, so the -1 is not known to be the length. But if the
    batch has grown the sum fails, and so does a Reshape that names the length.
    """
    match node.inputs:
        case [x, Value(Node("Pack", [batch, length, *rest]))] if length.literal == -1:
            old, new = ctx.dims(x) or (), ctx.dims(node.outputs[0]) or ()
        case _:
            return
    if len(old) < 3 or len(new) < 3 or node.can_be_fed or old[1] == new[1]:
        return
    is_same_row = math.prod(old[2:]) == math.prod(new[2:]) != 0
    if is_same_row and is_broadcast_of(old[0], new[0], ctx):
        residual = _residual(node, ctx)
        dims = ctx.dims(residual) if residual else None
        if dims and dims[0] == new[0] and is_broadcast_of(old[1], dims[1], ctx):
            b = Builder(node)
            target, named = node.inputs[1], b.Pack([batch, b.size(old[1]), *rest])
            ctx.keep_effects(node, [target], [x, named])
            node.set_input(1, named)
            node.graph.remove_unused([target.node])


def _residual(reshape: Node, ctx: Context) -> Value | None:
    """What is added to the result after a dense layer, if nothing else reads it on the way."""
    node, dims = reshape, ctx.dims(reshape.outputs[0]) or ()
    for _ in range(_MAX_DISTANCE):
        readers = [reader for reader in node.consumers if not reads_only_shape(reader)]
        if len(readers) != 1 or node.named_by or readers[0].can_be_fed:
            return None
        value, (node,) = node.outputs[0], readers
        others = [x for x in node.inputs if x is not value and not x.constant]
        if node.op in ops.ADDS and others:
            found = ctx.dims(value) or ()
            is_aligned = len(found) == ctx.shape(others[0]).rank and found[:2] == dims[:2]
            return others[0] if is_aligned else None
    return None

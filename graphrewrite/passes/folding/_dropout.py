"""Folds the random mask of a dropout that keeps everything."""

from __future__ import annotations

from graphrewrite import Builder, Context, Node, Value, rule


@rule("Floor", "GreaterEqual", guarantee="inference")
def fold_dropout_mask(node: Node, ctx: Context) -> None:
    """For `u` in [0, 1), `floor(1 + u)` is 1 and `u >= 0` is true."""
    match node:
        case Node("Floor", [Value(Node("Add" | "AddV2", [x, y]), is_exclusive=True)]):
            noise = y if x.literal == 1 else x if y.literal == 1 else None
        case Node("GreaterEqual", [x, rate]) if rate.literal == 0:
            noise = x
        case _:
            return
    if noise and not node.can_be_fed and (random := _unit_uniform(noise)):
        b, (shape,) = Builder(node), random.inputs
        ones = b.Fill(shape, b.constant(1, node.outputs[0].dtype))
        # Any draw gives the same mask. With this one the op is pure, and goes with its reader.
        random.become("Fill", [shape, Builder(random).constant(0, noise.dtype)])
        node.graph.replace(node, ones)
        ctx.count("dropout masks")


def _unit_uniform(value: Value) -> Node | None:
    """The RandomUniform that only `value` needs, behind TF1's scaling to the range from 0 to 1."""
    while True:
        match value.node:
            case Node("RandomUniform", [_], use_count=1, named_by=(), can_be_fed=False):
                return value.node
            case _ if not value.sole_reader:
                return None
            case Node("Add" | "AddV2", [x, low]) if low.literal == 0:
                value = x
            case Node("Mul", [x, width]) if width.literal == 1:
                value = x
            case Node("Identity", [x]):
                value = x
            case _:
                return None

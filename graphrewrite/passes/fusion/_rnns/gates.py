"""Rules that save kernels in the step of a gated cell."""

from __future__ import annotations

from graphrewrite import Builder, Context, Match, Node, Value, ops, rule
from graphrewrite.formulas import Expr


@rule("Split", guarantee="inference")
def activate_before_split(split: Node, ctx: Context) -> None:
    gates = [part.consumers[0] for part in split.outputs if part.use_count == 1]
    if len(gates) == len(split.outputs) > 1 and all(gate.op == "Sigmoid" for gate in gates):
        split.set_input(1, Builder(split).Sigmoid(split.inputs[1]))
        for gate in gates:
            split.graph.replace(gate, gate.inputs)


@rule(*ops.ADDS, guarantee="inference")
def interpolate_in_three_kernels(node: Node, ctx: Context) -> None:
    """`z * h + (1 - z) * n` is `n + z * (h - n)`. A bounded `n` keeps the rounding error small."""
    if (found := interpolation(node.outputs[0], ctx)) and found.is_exclusive:
        b, z, h, n = Builder(node), found["z"], found["h"], found["n"]
        node.graph.replace(node, b.AddV2(n, b.Mul(z, b.Sub(h, n))))


def interpolation(value: Value, ctx: Context) -> Match | None:
    """Matches a sum of two products that is `z * h + (1 - z) * n`, where `n` is a Tanh."""
    is_candidate = all(term.node.op == "Mul" for term in value.node.inputs)
    found = ctx.formula(value, _interpolation) if is_candidate else None
    return found if found and found["n"].node.op == "Tanh" else None


def _interpolation(z: Expr, h: Expr, n: Expr) -> Expr:
    return z * h + (1 - z) * n

"""Rules that save kernels in the step of a gated cell."""

from __future__ import annotations

import itertools

from graphrewrite import Builder, Context, Node, Value, ops, rule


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
    if not all(term.node.op == "Mul" and term.is_exclusive for term in node.inputs):
        return
    for kept, added in itertools.permutations(term.node.inputs for term in node.inputs):
        for (z, h), (rest, n) in itertools.product(*map(itertools.permutations, (kept, added))):
            if n.node.op == "Tanh" and _is_one_minus(rest, z):
                b = Builder(node)
                node.graph.replace(node, b.AddV2(n, b.Mul(z, b.Sub(h, n))))
                return


def _is_one_minus(value: Value, z: Value) -> bool:
    match value.node:
        case Node("Sub", [Value(constant=one), same]) if one and not one.shape:
            return same is z and bool(one.numpy() == 1)
    return False

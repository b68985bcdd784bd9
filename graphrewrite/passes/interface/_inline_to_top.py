"""Brings tensors into the top graph by inlining the calls around them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphrewrite import Context, EditError, Node, UsageError, Value
from graphrewrite.analysis.addresses import Address
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.interprocedural.expose_values import ValueExposer
from graphrewrite.passes.interface._find_tensor import route_to
from graphrewrite.transforms.inline_call import Inliner, protection


def hoist(
    addresses: Sequence[Address], ctx: Context, *, fed: Collection[Address]
) -> dict[Address, Value]:
    """Each tensor as a value of the top graph.

    A call that should not or cannot be inlined returns the tensor instead, which does not do for
    one that is to be `fed`.
    """
    graph = ctx.model.graph
    # A reader keeps each tensor alive, and follows it when inlining replaces it.
    surfaced = ValueExposer().expose(graph, [route_to(address) for address in addresses])
    readers = {a: graph.add("Identity", [v]) for a, v in zip(addresses, surfaced, strict=True)}
    inliner = Inliner(ctx.model)
    calls = {address: address.top_node for address in addresses if address.path}
    depth = 0
    while calls:
        depth += 1
        inside: dict[Node, list[Address]] = {}
        for address, call in calls.items():
            inside.setdefault(call, []).append(address)
        calls = {}
        for call, group in inside.items():
            copies = _inline(call, inliner, [address for address in group if address in fed], ctx)
            for address in group if copies else ():
                if depth < len(address.path):
                    calls[address] = copies[address.path[depth].node.name]
                else:
                    value = copies[address.value.node.name].outputs[address.value.index]
                    readers[address].set_input(0, value)

    values = {address: reader.inputs[0] for address, reader in readers.items()}
    graph.remove(*readers.values())
    return values


def _inline(node: Node, inliner: Inliner, fed: Sequence[Address], ctx: Context) -> dict[str, Node]:
    """The copies of the body's nodes by their old names; none if the call stays."""
    call = plain_call(node)
    assert call is not None
    reason = protection(call)
    if reason and not fed:
        ctx.skip(node, f"it stays whole, since {reason}")
        return {}
    try:
        copies = inliner.inline(call)
    except EditError as refusal:
        if fed:
            raise UsageError(
                f"{fed[0]} cannot be an input, since '{node.name}' cannot be inlined: {refusal}."
            ) from None
        ctx.skip(node, f"it stays whole, since {refusal}")
        return {}
    if reason:
        ctx.warn(f"'{node.name}' is inlined to reach {fed[0]}, although {reason}.")
    return {original.name: copy for original, copy in copies.items()}

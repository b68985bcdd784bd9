from __future__ import annotations

from graphrewrite import Builder, Context, Node, Value


def shaped_like(b: Builder, flat: Value, original: Value, ctx: Context) -> Value:
    """Undoes the flattening of `original`, with a constant target where that is possible."""
    dims = ctx.dims(original)
    return b.Reshape(flat, b.Shape(original)) if dims is None else b.reshape(flat, dims)


def operands(node: Node, ctx: Context) -> tuple[Value, ...]:
    """The inputs of a candidate, which then has all that its op asks for."""
    ctx.require(node.is_well_formed, "its inputs or attributes do not fit its op")
    return node.inputs

from __future__ import annotations

from graphrewrite import Builder, Context, Value


def shaped_like(b: Builder, flat: Value, original: Value, ctx: Context) -> Value:
    """Undoes the flattening of `original`, with a constant target where that is possible."""
    dims = ctx.dims(original)
    return b.Reshape(flat, b.Shape(original)) if dims is None else b.reshape(flat, dims)

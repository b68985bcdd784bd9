"""The keys and values of a table, from constants, an asset file or the checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphrewrite import Context, Declined, DType, Node, Value
from graphrewrite.ir.core.module import checkpoint_of, meta_graph_of
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ir.saved_model.files import read_side_file
from graphrewrite.ir.saved_model.restore_spec import RestoreSpec
from graphrewrite.ir.types.tensors import Array

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def initial_contents(initializer: Node, table: Node, ctx: Context) -> tuple[Array, Array]:
    if initializer.op.startswith("InitializeTableFromTextFile"):
        return _parse(_read_asset(initializer.inputs[1], ctx), initializer, table, ctx)
    keys, values = (
        constant_behind(value, "its contents are computed", ctx) for value in initializer.inputs[1:]
    )
    return keys, values


def constant_behind(value: Value, reason: str, ctx: Context) -> Array:
    """The constant that a value is, even as the argument of a function."""
    aliases = ctx.aliases(value, direction="backward")
    ctx.require(len(aliases.sources) == 1 and not aliases.escapes, reason)
    return ctx.require(aliases.sources[0].constant, reason).numpy()


def restored_contents(specs: Sequence[RestoreSpec], ctx: Context) -> tuple[Array, Array]:
    checkpoint = checkpoint_of(ctx.model)
    keys, values = (
        ctx.require(spec.fetch(checkpoint), f"the checkpoint lacks '{spec.name}'").numpy()
        for spec in specs
    )
    return keys, values


def _only_source(path: Value, ctx: Context) -> Value:
    sources = ctx.aliases(path, direction="backward").sources
    ctx.require(len(sources) == 1, "its file's path varies")
    return sources[0]


def _read_asset(path: Value, ctx: Context) -> bytes:
    path = _only_source(path, ctx)
    if path.node.op == "ReadVariableOp":  # TF2's init op puts the path into a variable.
        users = (node for node, _ in ctx.aliases(path.node.inputs[0]).uses)
        writers = [n for n in users if n.op not in ("ReadVariableOp", "VarIsInitializedOp")]
        ctx.require([node.op for node in writers] == ["AssignVariableOp"], "its file's path varies")
        path = _only_source(writers[0].inputs[1], ctx)
    meta = meta_graph_of(ctx.model)
    for asset in assets(meta) if meta else ():
        if ctx.model.graph.value(asset.tensor_info.name) is path:
            contents = read_side_file(ctx.model, Path("assets", asset.filename))
            return ctx.require(contents, f"the asset '{asset.filename}' is missing")
    raise Declined("its file is no asset of the model")


def _parse(text: bytes, initializer: Node, table: Node, ctx: Context) -> tuple[Array, Array]:
    attrs = initializer.attrs
    lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
    if (size := attrs["vocab_size"]) != -1:
        ctx.require(len(lines) >= size, "its file is too short")
        del lines[size:]
    ctx.require(all(lines), "its file has an empty line")

    def column(index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            ctx.require(dtype is DType.INT64, f"it takes line numbers as {dtype}")
            return np.arange(len(lines), dtype=np.int64) + int(attrs.get("offset", 0))
        ctx.require(not (attrs.get("offset") and dtype.is_integer), "it offsets a column")
        fields = lines
        if index != _WHOLE_LINE:
            rows = [line.split(attrs["delimiter"].encode()) for line in lines]
            ctx.require(all(len(row) > index for row in rows), "its file lacks a column")
            fields = [row[index] for row in rows]
        try:
            return np.array([_field(field, dtype) for field in fields], dtype.numpy)
        except (ValueError, OverflowError):
            raise Declined(f"its file holds a field that is no {dtype}") from None

    return (
        column(attrs["key_index"], table.attrs["key_dtype"]),
        column(attrs["value_index"], table.attrs["value_dtype"]),
    )


def _field(text: bytes, dtype: DType) -> Any:
    if dtype is DType.STRING:
        return text
    if not re.fullmatch(rb"\s*[-+.\deE]+\s*", text):  # Python would take more than TensorFlow.
        raise ValueError(text)
    return float(text) if dtype.is_floating else int(text)

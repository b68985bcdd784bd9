"""Lookups whose results are concatenated side by side, and which so have one batch size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from graphrewrite import Builder, Context, Node, Value, rule
from graphrewrite.passes.fusion._embeddings.matching import readers

_MAX_CHUNKS_PER_COLUMN = 4  # Gathering more, and smaller, chunks is slower than the concatenation.


class Column(NamedTuple):
    """The place of a matrix in a concatenation on axis 1."""

    concat: Node
    position: int


def columns_of(concat: Node, ctx: Context) -> dict[Value, Column]:
    """The matrices that only `concat` reads, if it sets them side by side."""
    if not _joins_columns(concat, ctx):
        return {}
    parts = enumerate(part.source for part in concat.inputs[:-1])
    return {part: Column(concat, i) for i, part in parts if set(readers(part)) == {concat}}


@rule("ConcatV2", guarantee="inference")
def concatenate_without_unpacking(node: Node, ctx: Context) -> None:
    """Where all that an Unpack makes is concatenated again, its input is reshaped instead."""
    parts = node.inputs[:-1]
    if not (any(map(_is_unpacked, parts)) and _joins_columns(node, ctx)):
        return
    b, joined = Builder(node), []
    for is_unpacked, group in itertools.groupby(parts, _is_unpacked):
        run = list(group)
        whole = _rejoined(b, [part.source for part in run], ctx) if is_unpacked else None
        joined += [whole] if whole else run
    if len(joined) < len(parts):
        node.graph.replace(node, b.ConcatV2(joined, 1) if len(joined) > 1 else joined)


def _joins_columns(concat: Node, ctx: Context) -> bool:
    return concat.inputs[-1].literal in (1, -1) and ctx.shape(concat.outputs[0]).rank == 2


def _is_unpacked(value: Value) -> bool:
    node = value.source.node
    is_split = node.op == "Unpack" and len(node.outputs) > 1
    return is_split and node.attrs["axis"] == 1 and not node.can_be_fed


def _rejoined(b: Builder, parts: Sequence[Value], ctx: Context) -> Value | None:
    """The concatenation of `parts`, if they are all the outputs of some Unpack nodes."""
    unpacks = list(dict.fromkeys(part.node for part in parts))
    stored = [value for unpack in unpacks for value in unpack.outputs]
    widths = {value: (ctx.shape(value).dims or (0,))[-1] or 0 for value in stored}
    if not len(set(parts)) == len(parts) == len(stored) or not all(widths.values()):
        return None
    chunk, total = math.gcd(*widths.values()), sum(widths.values())
    if parts != stored and total // chunk > _MAX_CHUNKS_PER_COLUMN * len(parts):
        return None
    matrices = [b.Reshape(n.inputs[0], [-1, sum(widths[v] for v in n.outputs)]) for n in unpacks]
    matrix: Value = b.ConcatV2(matrices, 1) if len(matrices) > 1 else matrices[0]
    if parts == stored:
        return matrix
    starts = dict(zip(stored, itertools.accumulate([0, *widths.values()]), strict=False))
    order = [(starts[part] + i) // chunk for part in parts for i in range(0, widths[part], chunk)]
    chunks = b.GatherV2(b.Reshape(matrix, [-1, total // chunk, chunk]), order, 1)
    reordered: Value = b.Reshape(chunks, [-1, total])
    return reordered

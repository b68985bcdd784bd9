"""Runs a recurrent kernel on several blocks of a batch at once.

The kernel shares each step's product among the threads once it is large enough. The threads then
wait for each other in every step, which can take longer than the product. Rows are independent, so
it is faster to give each thread some rows for all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrewrite import Builder, Context, Value, ops

_MIN_ROWS = 16  # With fewer, a step spends its time reading the weights.
_MAX_MULTIPLICATIONS = 2**19  # In one step of a block, if it has more rows than that.
_BLOCKS_AT_ONCE = 64
_SWAP = [1, 0, 2]

Kernel = Callable[[Builder, Value, Sequence[Value]], Sequence[Value]]
"""From a sequence [steps, rows, n] and states [rows, n], it makes other sequences."""


def in_row_blocks(
    b: Builder,
    kernel: Kernel,
    x: Value,
    states: Sequence[Value],
    *,
    batch: Value,
    widths: Sequence[int],
    weights: int,
    ctx: Context,
) -> Sequence[Value]:
    """The kernel's results, which have these `widths`. A step multiplies a row by `weights`."""
    size = max(_MAX_MULTIPLICATIONS // weights // _MIN_ROWS, 1) * _MIN_ROWS
    length, rows, _ = ctx.shape(x).dims or (None, None, None)
    if rows is not None and rows <= size:
        return kernel(b, x, states)

    def one_block(b: Builder, index: Value, *lists: Value) -> list[Value]:
        start = b.Mul(index, size)
        count = b.Minimum(b.Sub(batch, start), size)
        results = kernel(
            b,
            b.Slice(x, [0, start, 0], [-1, count, -1]),
            [b.Slice(state, [start, 0], [count, -1]) for state in states],
        )
        pairs = zip(lists, results, strict=True)
        written = [b.TensorListSetItem(items, index, b.Transpose(y, _SWAP)) for items, y in pairs]
        return [b.AddV2(index, 1), *written]

    def all_blocks(b: Builder) -> list[Value]:
        count = b.FloorDiv(b.AddV2(batch, size - 1), size)
        shapes = [np.array([-1, length or -1, width], np.int32) for width in widths]
        lists = [b.TensorListReserve(shape, count, element_dtype=x.dtype) for shape in shapes]
        attrs: dict[str, Any] = {ops.LOWERED: True, "parallel_iterations": _BLOCKS_AT_ONCE}
        _, *lists = b.while_loop(
            lambda b, index, *_: b.Less(index, count),
            one_block,
            [np.int32(0), *lists],
            name="row_blocks",
            output_shapes=[()] * (1 + len(lists)),
            **attrs,
        )
        no_sizes = np.zeros(0, np.int64)
        return [
            b.Transpose(b.TensorListConcatV2(*pair, no_sizes, element_dtype=x.dtype)[0], _SWAP)
            for pair in zip(lists, shapes, strict=True)
        ]

    attrs: dict[str, Any] = {ops.LOWERED: True, ops.EQUAL_BRANCHES: True}
    return b.cond(
        b.LessEqual(batch, size),
        lambda b: kernel(b, x, states),
        all_blocks,
        name="rnn",
        output_shapes=[(length, rows, width) for width in widths],
        **attrs,
    )

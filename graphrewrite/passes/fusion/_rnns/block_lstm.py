"""Computes a scan of standard LSTM cells with one BlockLSTMV2 for each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite import Builder, Context, Declined, DType, Node, Tensor, Value
from graphrewrite.passes.fusion._rnns.lstm_cells import Cell, Mask, find_cells, selections
from graphrewrite.passes.fusion._rnns.row_blocks import in_row_blocks
from graphrewrite.passes.fusion._rnns.scans import Scan, Write

# The kernel reads all its weights in each step. With more, it is faster to multiply the inputs by
# theirs before a loop.
_MAX_WEIGHTS = 2**18


@dataclass(frozen=True)
class _StepOutput:
    """A value of each step: the new h or c, wherever the mask allows."""

    new: Value
    initial: Value | None = None  # A masked step repeats the last value, which starts as this.
    fill: Value | None = None  # Or else it gives this.


class BlockLstm:
    """Declines where the kernel cannot stand for the scan."""

    def __init__(self, scan: Scan, ctx: Context) -> None:
        dtypes = {state.argument.dtype for state in scan.states}
        ctx.require(DType.FLOAT64 not in dtypes, "that op does not take float64")
        self._scan, self._ctx, self._b = scan, ctx, Builder(scan.loop)
        self._cells = cells = find_cells(scan, ctx)
        ctx.require(
            _weights(cells[0]) <= _MAX_WEIGHTS, f"a loop is faster above {_MAX_WEIGHTS:,} weights"
        )
        self._mask = cells[0].mask
        self._cell_of = {value: cell for cell in cells for value in (cell.new_h, cell.new_c)}
        kept = [*(state.result for state in scan.states), *(write.item for write in scan.writes)]
        self._outputs = {value: self._output(value) for value in kept}
        rows = [(state.initial, cell) for cell in cells for state in (cell.h, cell.c)]
        for output in self._outputs.values():
            fill = None if output.fill and ctx.shape(output.fill).rank == 0 else output.fill
            rows += [(v, self._cell_of[output.new]) for v in (output.initial, fill) if v]
        for value, cell in rows:
            fits = (ctx.shape(value).dims or ())[1:] == (cell.units,)
            ctx.require(fits, f"its initial states are not known to be {cell.units} wide")
        self._rows = list(dict.fromkeys(value for value, _ in rows))

    def _output(self, value: Value) -> _StepOutput:
        scan = self._scan
        if self._mask is None and value in self._cell_of:
            return _StepOutput(value)
        for mask, new, old in selections(scan, value):
            if mask == self._mask and new in self._cell_of:
                for state in scan.states:
                    if state.argument is old and state.result is value:
                        return _StepOutput(new, initial=state.initial)
                if old in scan.invariants:
                    return _StepOutput(new, fill=scan.invariants[old])
                if old.constant:
                    return _StepOutput(new, fill=self._b.constant(old.constant))
        raise Declined("its steps compute more than that op returns")

    def run(self) -> list[Value]:
        """The final states and lists."""
        scan = self._scan
        steps = self._all_steps()
        states = [self._last(steps[state.result], state.initial) for state in scan.states]
        return [*states, *(self._written(write, steps[write.item]) for write in scan.writes)]

    def _all_steps(self) -> dict[Value, Value]:
        """For each value that the body keeps, its elements in all steps: [steps, batch, units]."""
        scan, b, first = self._scan, self._b, self._cells[0]
        x, mask = scan.sequences[first.x], self._mask and self._unmasked_rows(self._mask)
        batch, fitted = self._with_one_batch_size([x, mask] if mask else [x])
        if mask is None:
            new = self._kernels(fitted[x], scan.count, batch, fitted)
            return {value: new[output.new] for value, output in self._outputs.items()}

        # The kernel takes no mask. So each row's unmasked steps move to its front, and each step
        # then looks up the state after as many steps as were unmasked up to it.
        x, mask, width = fitted[x], fitted[mask], len(first.gates.terms[first.x])
        taken = b.Cumsum(b.Cast(b.Squeeze(mask, squeeze_dims=[2]), DstT=DType.INT32), 0)
        places = b.AddV2(b.Mul(taken, batch), b.Range(0, batch, 1))
        targets = b.SelectV2(b.Squeeze(mask, squeeze_dims=[2]), b.Sub(places, batch), -1)
        moved = b.UnsortedSegmentSum(x, targets, b.Mul(self._scan.count, batch))
        longest = b.Maximum(b.Max(taken, [0, 1]), 0)
        new = self._kernels(b.Reshape(moved, [scan.count, batch, width]), longest, batch, fitted)

        def moved_back(output: _StepOutput) -> Value:
            cell = self._cell_of[output.new]
            start = fitted[output.initial or cell.h.initial]
            rows = b.ConcatV2([start, b.Reshape(new[output.new], [-1, cell.units])], 0)
            repeated: Value = b.GatherV2(rows, places, 0)
            return b.SelectV2(mask, repeated, output.fill) if output.fill else repeated

        return {value: moved_back(output) for value, output in self._outputs.items()}

    def _unmasked_rows(self, mask: Mask) -> Value:
        """As [steps, batch, 1]."""
        b, flags = self._b, self._scan.sequences[mask.flags]
        flags = flags if self._ctx.shape(flags).rank == 3 else b.ExpandDims(flags, 2)
        return flags if mask.takes_step else b.LogicalNot(flags)

    def _with_one_batch_size(self, sequences: list[Value]) -> tuple[Value, dict[Value, Value]]:
        """The batch size, and the sequences and initial states with it.

        Unlike the kernel, the loop broadcasts a batch of 1 and may stop before a sequence ends.
        """
        b, length = self._b, self._scan.length
        fitted = {value: value for value in (*sequences, *self._rows)}
        for sequence in sequences:
            if not length or (self._ctx.shape(sequence).dims or [None])[0] != length:
                fitted[sequence] = b.Slice(sequence, [0, 0, 0], [self._scan.count, -1, -1])
        axes = dict.fromkeys(sequences, 1) | dict.fromkeys(self._rows, 0)
        sizes = {(self._ctx.dims(v) or ())[a : a + 1] or v: (v, a) for v, a in axes.items()}
        vectors = [b.Slice(b.Shape(value), [axis], [1]) for value, axis in sizes.values()]
        batch = b.Reshape(functools.reduce(b.BroadcastArgs, vectors), np.zeros(0, np.int32))
        if len(sizes) > 1:
            for value, axis in axes.items():
                shape = b.Pack([1, batch, 1] if axis else [batch, 1])
                shape = b.BroadcastArgs(b.Shape(fitted[value]), shape)
                fitted[value] = b.BroadcastTo(fitted[value], shape)
        return batch, fitted

    def _kernels(
        self, x: Value, steps: Value, batch: Value, fitted: dict[Value, Value]
    ) -> dict[Value, Value]:
        """The new h and c that are kept, in all steps."""
        cells, length = self._cells, self._b.Cast(steps, DstT=DType.INT64)
        parameters = [self._parameters(cell) for cell in cells]
        kept = list(dict.fromkeys(output.new for output in self._outputs.values()))

        def kernels(b: Builder, x: Value, states: Sequence[Value]) -> list[Value]:
            new = {}
            for cell, c, h, own in zip(cells, states[::2], states[1::2], parameters, strict=True):
                # No clipping. Unlike BlockLSTM, this op adds no forget bias.
                _, new[cell.new_c], *_, x = b.BlockLSTMV2(
                    length, x, c, h, *own, cell_clip=0.0, use_peephole=bool(cell.peepholes)
                )
                new[cell.new_h] = x
            return [new[value] for value in kept]

        results = in_row_blocks(
            self._b,
            kernels,
            x,
            [fitted[state.initial] for cell in cells for state in (cell.c, cell.h)],
            batch=batch,
            widths=[self._cell_of[value].units for value in kept],
            weights=max(map(_weights, cells)),
            ctx=self._ctx,
        )
        return dict(zip(kept, results, strict=True))

    def _parameters(self, cell: Cell) -> list[Value]:
        b, terms = self._b, cell.gates.terms
        return [
            b.constant(np.vstack([terms[cell.x], terms[cell.h.argument]]), name="kernel"),
            *map(b.constant, cell.peepholes or [Tensor(np.zeros(cell.units, "f"))] * 3),
            b.constant(cell.gates.bias, name="bias"),
        ]

    def _last(self, steps: Value, initial: Value) -> Value:
        b, length = self._b, self._scan.length
        if length is None:  # Without a step, the state stays the initial one.
            first = b.BroadcastTo(initial, b.Slice(b.Shape(steps), [1], [2]))
            steps = b.ConcatV2([b.ExpandDims(first, 0), _last_step(b, steps)], 0)
        last: Value = b.StridedSlice(steps, [-1], [0], [1], shrink_axis_mask=1)
        return last

    def _written(self, write: Write, steps: Value) -> Value:
        b, length = self._b, self._scan.length
        items = steps if write.keeps_all else _last_step(b, steps)
        written: Value
        match write.initial.source.node:
            case Node("TensorListReserve", [shape, size], can_be_fed=False) if (
                length and self._ctx.elements(size) == (length if write.keeps_all else 1,)
            ):
                written = b.TensorListFromTensor(items, shape)
            case _:
                count = self._scan.count if write.keeps_all else b.Minimum(self._scan.count, 1)
                indices = b.Range(0, count, 1)
                written = b.TensorListScatterIntoExistingList(write.initial, items, indices)
        return written


def _weights(cell: Cell) -> int:
    return sum(matrix.size for matrix in cell.gates.terms.values())


def _last_step(b: Builder, steps: Value) -> Value:
    """`steps[-1:]`."""
    last: Value = b.StridedSlice(steps, [-1], [0], [1], end_mask=1)
    return last

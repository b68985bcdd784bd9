"""Recognizes a scan as a standard LSTM, and computes it with one BlockLSTMV2."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from graphrewrite import Builder, Context, Declined, DType, Linear, Node, Value
from graphrewrite.formulas import Expr, sigmoid, tanh
from graphrewrite.passes.fusion._rnns.scans import Scan, State, Write

# The kernel reads all its weights in each step. With more, it is faster to multiply the inputs by
# theirs before a loop.
_MAX_WEIGHTS = 2**18
_SELECTS = {"Select", "SelectV2"}


@dataclass(frozen=True)
class _Cell:
    """A cell with sigmoid gates and tanh activations. Its values are those of the scan's body."""

    x: Value
    h: State
    c: State
    new_h: Value
    new_c: Value
    gates: Linear  # Input, forget, cell and output, as BlockLSTMV2 orders them.
    mask: Value | None  # Where it is false, a step keeps the old h and c.


@dataclass(frozen=True)
class _StepOutput:
    """A value of each step: the new h or c, wherever the mask allows."""

    new: Value
    initial: Value | None = None  # A masked step repeats the last value, which starts as this.
    fill: Value | None = None  # Or else it gives this.


def resembles_lstm(scan: Scan) -> bool:
    """Whether a scan computes with several states. One that only holds an output does not count."""
    readers = ({node.op for node in state.argument.consumers} for state in scan.states)
    return sum(bool(found - _SELECTS) for found in readers) > 1


def _new_c(c: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
    return sigmoid(f) * c + sigmoid(i) * tanh(g)


def _new_h(c: Expr, o: Expr) -> Expr:
    return sigmoid(o) * tanh(c)


def _find_cell(scan: Scan, ctx: Context) -> _Cell:
    for h, c in itertools.permutations(scan.states, 2):
        (mask, new_h), (c_mask, new_c) = _update(scan, h), _update(scan, c)
        output = ctx.formula(new_h, _new_h, c=new_c) if mask is c_mask else None
        if not output or not (update := ctx.formula(new_c, _new_c, c=c.argument)):
            continue
        gates = [*filter(None, map(scan.linear, [*(update[name] for name in "ifg"), output["o"]]))]
        if len(gates) != 4 or len({frozenset(gate.terms) for gate in gates}) > 1:
            continue
        inputs = [operand for operand in gates[0].terms if operand is not h.argument]
        if len(gates[0].terms) != 2 or len(inputs) != 1 or inputs[0] not in scan.sequences:
            continue
        if all(gate.width == len(gate.terms[h.argument]) for gate in gates):
            return _Cell(inputs[0], h, c, new_h, new_c, Linear.concat(gates), mask)
    raise Declined("it is not one LSTM cell with sigmoid gates, tanh and a mask for whole steps")


class BlockLstm:
    """Declines, before it adds any node, where the kernel cannot stand for the scan."""

    def __init__(self, scan: Scan, ctx: Context) -> None:
        dtypes = {state.argument.dtype for state in scan.states}
        ctx.require(DType.FLOAT64 not in dtypes, "that op does not take float64")
        cell = _find_cell(scan, ctx)
        self._scan, self._cell, self._ctx, self._b = scan, cell, ctx, Builder(scan.loop)
        self._units = cell.gates.width // 4
        size = sum(matrix.size for matrix in cell.gates.terms.values())
        ctx.require(
            size <= _MAX_WEIGHTS, f"a loop is faster for more than {_MAX_WEIGHTS:,} weights"
        )
        kept = [*(state.result for state in scan.states), *(write.item for write in scan.writes)]
        self._outputs = {value: self._output(value) for value in kept}
        starts = [v for o in self._outputs.values() for v in (o.initial, o.fill) if v]
        self._rows = list(dict.fromkeys([cell.h.initial, cell.c.initial, *starts]))
        fits = all((ctx.shape(v).dims or ())[1:] == (self._units,) for v in self._rows)
        ctx.require(fits, f"its initial states are not known to be {self._units} wide")

    def _output(self, value: Value) -> _StepOutput:
        scan, cell = self._scan, self._cell
        if cell.mask is None and value in (cell.new_h, cell.new_c):
            return _StepOutput(value)
        mask, new, old = _selection(scan, value)
        if mask and mask is cell.mask and new in (cell.new_h, cell.new_c):
            for state in scan.states:
                if state.argument is old and state.result is value:
                    return _StepOutput(new, initial=state.initial)
            if old in scan.invariants:
                return _StepOutput(new, fill=scan.invariants[old])
        raise Declined("its steps compute more than that op returns")

    def run(self) -> list[Value]:
        """The final states and lists."""
        scan, b = self._scan, self._b
        self._count = scan.step_count(b)
        steps = self._all_steps()
        states = [self._last(steps[state.result], state.initial) for state in scan.states]
        return [*states, *(self._written(write, steps[write.item]) for write in scan.writes)]

    def _all_steps(self) -> dict[Value, Value]:
        """For each value that the body keeps, its elements in all steps: [steps, batch, units]."""
        scan, cell, b = self._scan, self._cell, self._b
        sequences = [scan.sequences[read] for read in (cell.x, cell.mask) if read]
        batch, fitted = self._with_one_batch_size(sequences)
        x, states = fitted[sequences[0]], (fitted[cell.c.initial], fitted[cell.h.initial])
        if cell.mask is None:
            b.graph.remove_unused([batch.node])
            new = self._kernel(x, self._count, *states)
            return {value: new[output.new] for value, output in self._outputs.items()}

        # The kernel takes no mask. So each row's unmasked steps move to its front, and each step
        # then looks up the state after as many steps as were unmasked up to it.
        mask, width = fitted[sequences[1]], len(cell.gates.terms[cell.x])
        taken = b.Cumsum(b.Cast(b.Squeeze(mask, squeeze_dims=[2]), DstT=DType.INT32), 0)
        places = b.AddV2(b.Mul(taken, batch), b.Range(0, batch, 1))
        targets = b.SelectV2(b.Squeeze(mask, squeeze_dims=[2]), b.Sub(places, batch), -1)
        moved = b.UnsortedSegmentSum(x, targets, b.Mul(self._count, batch))
        longest = b.Maximum(b.Max(taken, [0, 1]), 0)
        new = self._kernel(b.Reshape(moved, [self._count, batch, width]), longest, *states)

        def moved_back(output: _StepOutput) -> Value:
            first = fitted[output.initial or cell.h.initial]
            rows = b.ConcatV2([first, b.Reshape(new[output.new], [-1, self._units])], 0)
            repeated: Value = b.GatherV2(rows, places, 0)
            return b.SelectV2(mask, repeated, output.fill) if output.fill else repeated

        return {value: moved_back(output) for value, output in self._outputs.items()}

    def _with_one_batch_size(self, sequences: list[Value]) -> tuple[Value, dict[Value, Value]]:
        """The batch size, and the sequences and initial states with it.

        Unlike the kernel, the loop broadcasts a batch of 1 and may stop before a sequence ends.
        """
        b, length = self._b, self._scan.length
        fitted = {value: value for value in (*sequences, *self._rows)}
        for sequence in sequences:
            if not length or (self._ctx.shape(sequence).dims or [None])[0] != length:
                fitted[sequence] = b.Slice(sequence, [0, 0, 0], [self._count, -1, -1])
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

    def _kernel(self, x: Value, steps: Value, c: Value, h: Value) -> dict[Value, Value]:
        cell, b = self._cell, self._b
        kernel = np.vstack([cell.gates.terms[cell.x], cell.gates.terms[cell.h.argument]])
        peepholes = [b.constant(np.zeros(self._units, np.float32))] * 3
        _, all_c, *_, all_h = b.BlockLSTMV2(
            *(b.Cast(steps, DstT=DType.INT64), x, c, h),
            *(b.constant(kernel, name="kernel"), *peepholes),
            b.constant(cell.gates.bias, name="bias"),
            cell_clip=0.0,  # No clipping. Unlike BlockLSTM, this op adds no forget bias.
            use_peephole=False,
        )
        return {cell.new_h: all_h, cell.new_c: all_c}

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
                count = self._count if write.keeps_all else b.Minimum(self._count, 1)
                indices = b.Range(0, count, 1)
                written = b.TensorListScatterIntoExistingList(write.initial, items, indices)
        return written


def _last_step(b: Builder, steps: Value) -> Value:
    """`steps[-1:]`."""
    last: Value = b.StridedSlice(steps, [-1], [0], [1], end_mask=1)
    return last


def _selection(scan: Scan, value: Value) -> tuple[Value | None, Value, Value]:
    """The parts of `where(mask, new, old)`, for a mask that is a sequence of single columns."""
    if value.node.op in _SELECTS:
        mask, new, old = map(scan.origin, value.node.inputs)
        match mask.node:
            case Node("Tile", [column, times]) if (times.literal or ())[:1] == (1,):
                mask = scan.origin(column)
        if mask in scan.sequences and (scan.dims(mask) or ())[1:] == (1,):
            return mask, new, old
    return None, value, value


def _update(scan: Scan, state: State) -> tuple[Value | None, Value]:
    """The mask on a state, if any, and the value that it takes in an unmasked step."""
    mask, new, old = _selection(scan, state.result)
    return (mask, new) if old is state.argument else (None, state.result)

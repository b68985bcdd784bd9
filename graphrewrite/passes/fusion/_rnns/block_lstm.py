"""Recognizes a scan as a standard LSTM, and computes it with one BlockLSTMV2."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphrewrite import Builder, Context, DType, EditError, Node, Value, ancestors, ops
from graphrewrite.passes.fusion._rnns.affine import Affine, side_by_side
from graphrewrite.passes.fusion._rnns.scans import Scan, State, Write
from graphrewrite.passes.fusion._sizes import SymbolicShapes

# The kernel reads all its weights in each step. With more, it is faster to multiply the inputs by
# theirs before a loop.
_MAX_WEIGHTS = 2**18


@dataclass(frozen=True)
class _Cell:
    """A cell with sigmoid gates and tanh activations. Its values are those of the scan's body."""

    x: Value
    h: State
    c: State
    new_h: Value
    new_c: Value
    gates: Affine  # Input, forget, cell and output, as BlockLSTMV2 orders them.
    mask: Value | None  # Where it is false, a step keeps the old h and c.


@dataclass(frozen=True)
class _StepOutput:
    """A value of each step: the new h or c, wherever the mask allows."""

    new: Value
    initial: Value | None = None  # A masked step repeats the last value, which starts as this.
    fill: Value | None = None  # Or else it gives this.


def resembles_lstm(scan: Scan, forms: dict[Value, Affine]) -> bool:
    """Whether a scan has several states, and multiplies one by the weights of four gates."""
    products = [form.terms for value, form in forms.items() if value.node.op == "MatMul"]
    for state in scan.states if len(scan.states) > 1 else ():
        matrices = [terms[state.argument] for terms in products if state.argument in terms]
        if matrices and sum(matrix.shape[1] for matrix in matrices) == 4 * len(matrices[0]):
            return True
    return False


def _find_cell(scan: Scan, forms: dict[Value, Affine]) -> _Cell:
    for h, c in itertools.permutations(scan.states, 2):
        (mask, new_h), (c_mask, new_c) = _update(scan, h), _update(scan, c)
        for gates in _gates(c.argument, new_c, new_h) if mask is c_mask else ():
            parts = [forms[gate] for gate in gates if gate in forms]
            if len(parts) != len(gates) or len({frozenset(part.terms) for part in parts}) > 1:
                continue
            inputs = [operand for operand in parts[0].terms if operand is not h.argument]
            if len(parts[0].terms) != 2 or len(inputs) != 1 or inputs[0] not in scan.sequences:
                continue
            units = len(parts[0].terms[h.argument])
            if all(part.width == units for part in parts):
                return _Cell(inputs[0], h, c, new_h, new_c, side_by_side(parts), mask)
    raise EditError("it is not one LSTM cell with sigmoid gates, tanh and a mask for whole steps")


class BlockLstm:
    """Raises EditError, before it adds any node, where the kernel cannot stand for the scan."""

    def __init__(self, scan: Scan, forms: dict[Value, Affine], ctx: Context) -> None:
        if any(value.dtype is DType.FLOAT64 for value in forms):
            raise EditError("that op does not take float64")
        cell = _find_cell(scan, forms)
        self._scan, self._cell, self._ctx, self._b = scan, cell, ctx, Builder(scan.loop)
        self._units = cell.gates.width // 4
        if sum(matrix.size for matrix in cell.gates.terms.values()) > _MAX_WEIGHTS:
            raise EditError(f"a loop is faster for more than {_MAX_WEIGHTS:,} weights")
        kept = [*(state.result for state in scan.states), *(write.item for write in scan.writes)]
        self._outputs = {value: self._output(value) for value in kept}
        starts = [v for o in self._outputs.values() for v in (o.initial, o.fill) if v]
        self._rows = list(dict.fromkeys([cell.h.initial, cell.c.initial, *starts]))
        if any((ctx.shape(v).dims or ())[1:] != (self._units,) for v in self._rows):
            raise EditError(f"its initial states are not known to be {self._units} wide")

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
        raise EditError("its steps compute more than that op returns")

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
        needed = ancestors(value.node for value in axes)
        shapes = SymbolicShapes((node for node in b.graph.sorted() if node in needed), self._ctx)
        sizes = {tuple(shapes.dims(v)[axis : axis + 1]) or v: (v, axis) for v, axis in axes.items()}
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
    if value.node.op in ("Select", "SelectV2"):
        mask, new, old = map(scan.origin, value.node.inputs)
        match mask.node:
            case Node("Tile", [column, times]) if times.constant and times.constant.numpy()[0] == 1:
                mask = scan.origin(column)
        if mask in scan.sequences and (scan.dims(mask) or ())[1:] == (1,):
            return mask, new, old
    return None, value, value


def _update(scan: Scan, state: State) -> tuple[Value | None, Value]:
    """The mask on a state, if any, and the value that it takes in an unmasked step."""
    mask, new, old = _selection(scan, state.result)
    return (mask, new) if old is state.argument else (None, state.result)


def _gates(c: Value, new_c: Value, new_h: Value) -> Iterator[list[Value]]:
    """What goes into i, f, g and o, if `new_c = f * c + i * g` and `new_h = o * tanh(new_c)`."""
    for o, activated in _operands(new_h, "Mul"):
        if _input_of(activated, "Tanh") is not new_c:
            continue
        for kept, added in _operands(new_c, *ops.ADDS):
            pairs = itertools.product(_operands(kept, "Mul"), _operands(added, "Mul"))
            for (f, old), (i, g) in pairs:
                wanted = [(i, "Sigmoid"), (f, "Sigmoid"), (g, "Tanh"), (o, "Sigmoid")]
                gates = [x for gate, op in wanted if (x := _input_of(gate, op))]
                if old is c and len(gates) == len(wanted):
                    yield gates


def _operands(value: Value, *ops: str) -> list[tuple[Value, Value]]:
    """The operands of a commutative op, in both orders."""
    if value.node.op not in ops:
        return []
    x, y = (operand.source for operand in value.node.inputs)
    return [(x, y), (y, x)]


def _input_of(value: Value, op: str) -> Value | None:
    return value.node.inputs[0].source if value.node.op == op else None

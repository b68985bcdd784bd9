"""Marks recurrent layers as ONNX's LSTM and GRU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Declined,
    Dim,
    DType,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    rule,
)
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.passes.fusion._rnns.lstm_cells import selections
from graphrewrite.passes.fusion._rnns.repeated_cells import (
    chains,
    stack_without_unpacking,
)
from graphrewrite.passes.fusion._rnns.replacement import (
    loops_with_products,
    replace_loop,
    replace_unrolled,
)
from graphrewrite.passes.fusion._rnns.scans import Scan, Write
from graphrewrite.targets.onnx.cells import OnnxCell, find_cells
from graphrewrite.targets.onnx.markers import onnx_op


@dataclass(frozen=True, kw_only=True)
class MarkRnns(GraphPass):
    """Replaces each loop or unrolled layer of standard LSTM or GRU cells with one op for a cell."""

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_zeros_without_operand]).run(graph, ctx)
        for call in loops_with_products(graph):
            with ctx.attempt(call.node):
                replace_loop(call, lambda scan: _Layers(scan, ctx).outputs(), ctx)
        while any(_mark_unrolled(chain, ctx) for chain in chains(graph)):
            pass
        Rules([_stack_of_tensor, stack_without_unpacking, _stack_of_split]).run(graph, ctx)


def _mark_unrolled(chain: Sequence[Node], ctx: Context) -> bool:
    with ctx.attempt(chain[0]):
        replace_unrolled(chain, lambda scan: _Layers(scan, ctx).outputs(), ctx)
        return True
    return False


@rule("ZerosLike")
def _zeros_without_operand(zeros: Node, ctx: Context) -> None:
    """Keras runs one more step before the loop, only for the shape of its output."""
    (x,), dims = zeros.inputs, ctx.dims(zeros.inputs[0])
    if dims is not None and x.dtype is DType.FLOAT32 and not zeros.graph.has_v1_control_flow:
        b = Builder(zeros)
        zeros.graph.replace(zeros, b.Fill(b.shape(dims), b.constant(0, DType.FLOAT32)))


@rule("TensorListStack")
def _stack_of_tensor(stack: Node, ctx: Context) -> None:
    match stack.inputs[0].source.node:
        case Node("TensorListFromTensor", [tensor, _], can_be_fed=False):
            stack.graph.replace(stack, tensor)


@rule("Pack")
def _stack_of_split(pack: Node, ctx: Context) -> None:
    """TF1 models give an unrolled layer its steps by splitting one matrix."""
    parts = tuple(value.source for value in pack.inputs)
    match parts[0].node, ctx.shape(parts[0]).dims:
        case Node("Split", [axis, whole], can_be_fed=False) as split, (_, int(width)) if width:
            if split.outputs == parts and axis.literal == pack.attrs["axis"] == 0:
                pack.graph.replace(pack, Builder(pack).Reshape(whole, [len(parts), -1, width]))


class _Kept(NamedTuple):
    """A value that a step keeps: the new h or c, wherever the mask allows."""

    new: Value
    initial: Value | None = None  # A masked step repeats the last value, which starts as this.
    fill: Value | None = None  # Or else it gives this.


class _Layers:
    """Adds the ops that stand for a scan, or declines.

    They take a length for each row, and no mask. So each row's unmasked steps move to its front,
    and each step then looks up the state after as many steps as were unmasked up to it.
    """

    def __init__(self, scan: Scan, ctx: Context) -> None:
        self._scan, self._ctx, self._b = scan, ctx, Builder(scan.loop)
        is_float = all(state.argument.dtype is DType.FLOAT32 for state in scan.states)
        ctx.require(is_float and scan.length != 0, "its states are not float32, or it has no step")
        cells = find_cells(scan, ctx)
        self._cell_of = {new: cell for cell in cells for new in cell.states}
        self._mask, self._count = cells[0].mask, _as_size(scan.count, ctx)

        x = self._sequence(cells[0].x)
        dims = ctx.dims(x) or ()
        ctx.require(len(dims) == 3, "the rank of its input is not known")
        self._steps, self._batch = dims[:2]
        initial = (ctx.shape(s.initial).dims for cell in cells for s in cell.states.values())
        rows = max((sizes[0] or 1 for sizes in initial if sizes), default=1)
        if rows not in (1, self._batch):  # Unlike the op, the loop broadcasts a batch of 1.
            x, self._batch = self._b.BroadcastTo(x, self._b.shape([dims[0], rows, dims[2]])), rows
        lengths = None
        if self._mask:
            x, lengths = self._move_to_front(x, cells[0].kernel.shape[1])
        self._all: dict[Value, Value] = {}
        self._last: dict[Value, Value] = {}
        for cell in cells:
            x = self._add_cell(cell, x, lengths)

    def outputs(self) -> list[Value]:
        """A new value for each output of the loop."""
        scan = self._scan
        states = [self._final(self._kept(state.result)) for state in scan.states]
        return scan.outputs([*states, *map(self._written, scan.writes)])

    def _sequence(self, element: Value) -> Value:
        whole = self._scan.sequences[element]
        dims = self._ctx.require(self._ctx.dims(whole), "the rank of a sequence is not known")
        if dims[0] == self._count:
            return whole
        sizes = [self._scan.count, *[-1] * (len(dims) - 1)]
        cut: Value = self._b.Slice(whole, [0] * len(dims), sizes)
        return cut

    def _move_to_front(self, x: Value, width: int) -> tuple[Value, Value]:
        """The input with its unmasked steps first, and their number in each row."""
        assert self._mask is not None
        b, batch = self._b, self._b.size(self._batch)
        flags = self._sequence(self._mask.flags)
        flags = flags if self._ctx.shape(flags).rank == 2 else b.Squeeze(flags, squeeze_dims=[2])
        flags = flags if self._mask.takes_step else b.LogicalNot(flags)
        ones = b.BroadcastTo(b.Cast(flags, DstT=DType.INT32), b.shape([self._steps, self._batch]))
        taken, lengths, rows = b.Cumsum(ones, 0), b.Sum(ones, 0), b.Range(0, batch, 1)
        self._flags, self._has_steps = (
            b.ExpandDims(flags, 2),
            b.ExpandDims(b.Greater(lengths, 0), 1),
        )
        self._places = b.AddV2(b.Mul(taken, batch), rows)

        times = b.ExpandDims(b.Range(0, b.size(self._steps), 1), 1)
        moved = b.SelectV2(flags, b.Sub(taken, 1), b.AddV2(b.Sub(times, taken), lengths))
        targets = b.Reshape(b.AddV2(b.Mul(moved, batch), rows), [-1, 1])
        order = b.Range(0, b.Size(ones), 1)
        sources = b.Reshape(b.TensorScatterUpdate(order, targets, order), b.Shape(ones))
        return b.GatherV2(b.Reshape(x, [-1, width]), sources, 0), lengths

    def _add_cell(self, cell: OnnxCell, x: Value, lengths: Value | None) -> Value:
        b, units = self._b, cell.units
        kernel, recurrent, bias, peepholes = (
            None if array is None else b.constant(array[None].astype(np.float32))
            for array in (cell.kernel, cell.recurrent_kernel, cell.bias, cell.peepholes)
        )
        initial = [
            None if s.initial.is_filled_with(0) else b.ExpandDims(self._rows(s.initial, units), 0)
            for s in cell.states.values()
        ]
        inputs = [x, kernel, recurrent, bias, lengths, *initial, peepholes]
        shapes = [Shape((None, 1, None, units)), *[Shape((1, None, units))] * len(initial)]
        steps, *last = onnx_op(b, cell.op, inputs, shapes, hidden_size=units, **cell.attrs)
        # Unlike a Squeeze, these tell later analyses the sizes.
        for new, value in zip(cell.states, last, strict=True):
            self._last[new] = b.Reshape(value, b.shape([self._batch, units]))
        self._all[cell.output] = b.Reshape(steps, b.shape([self._steps, self._batch, units]))
        return self._all[cell.output]

    def _rows(self, value: Value, units: int) -> Value:
        rows: Value = self._b.BroadcastTo(value, self._b.shape([self._batch, units]))
        return rows

    def _kept(self, value: Value) -> _Kept:
        scan = self._scan
        if self._mask is None and value in self._cell_of:
            return _Kept(value)
        for mask, new, old in selections(scan, value):
            if mask == self._mask and new in self._cell_of:
                for state in scan.states:
                    if state.argument is old and state.result is value:
                        return _Kept(new, initial=state.initial)
                if old in scan.invariants:
                    return _Kept(new, fill=scan.invariants[old])
                if old.constant:
                    return _Kept(new, fill=self._b.constant(old.constant))
        raise Declined("its steps compute more than ONNX's op returns")

    def _final(self, kept: _Kept) -> Value:
        """As the last step keeps it."""
        b, last = self._b, self._last[kept.new]
        if kept.initial:
            last = b.SelectV2(self._has_steps, last, kept.initial)
        elif kept.fill:
            flags = b.StridedSlice(self._flags, [-1], [0], [1], shrink_axis_mask=1)
            last = b.SelectV2(flags, last, kept.fill)
        return last

    def _every_step(self, kept: _Kept) -> Value:
        b, units = self._b, self._cell_of[kept.new].units
        steps = self._ctx.require(self._all.get(kept.new), "it keeps the cell state of each step")
        if self._mask:
            start = self._rows(kept.initial or b.constant(0, DType.FLOAT32), units)
            rows = b.ConcatV2([start, b.Reshape(steps, [-1, units])], 0)
            steps = b.GatherV2(rows, self._places, 0)
        return b.SelectV2(self._flags, steps, kept.fill) if kept.fill else steps

    def _written(self, write: Write) -> Value:
        b, kept, reserve = self._b, self._kept(write.item), write.initial.source.node
        is_new = reserve.op == "TensorListReserve" and not reserve.can_be_fed
        self._ctx.require(is_new, "it writes into a list that is not new")
        shape, size = reserve.inputs
        items = self._every_step(kept) if write.keeps_all else b.ExpandDims(self._final(kept), 0)
        if self._ctx.sizes(size) != (self._count if write.keeps_all else 1,):
            unwritten = b.Sub(size, self._scan.count if write.keeps_all else 1)
            items = b.Pad(items, b.Reshape(b.Pack([0, unwritten, 0, 0, 0, 0]), [3, 2]))
        written: Value = b.TensorListFromTensor(items, shape)
        return written


def _as_size(count: Value, ctx: Context) -> int | Dim | None:
    """The number of steps, which is the least of some limits and at least 0, as one size."""
    match count.node:
        case Node("Maximum", [limit, zero]) if zero.literal == 0:
            return _as_size(limit, ctx)
        case Node("Minimum", limits):
            first, second = (_as_size(limit, ctx) for limit in limits)
            return first if first == second else None
    return (ctx.sizes(count) or [None])[0]

"""Reads the step of a scan as the cells of ONNX's LSTM or GRU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrewrite import Context, Linear, Node, Value, ops
from graphrewrite.formulas import Expr
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.fusion._rnns import lstm_cells
from graphrewrite.passes.fusion._rnns.lstm_cells import Mask
from graphrewrite.passes.fusion._rnns.scans import Scan, State


@dataclass(frozen=True)
class OnnxCell:
    """One layer, with its weights as ONNX lays them out. Its values are of the scan's body."""

    op: str
    x: Value
    states: Mapping[Value, State]
    """By the value that each takes in an unmasked step: h, and for an LSTM c."""
    mask: Mask | None
    kernel: Array
    recurrent_kernel: Array
    bias: Array
    peepholes: Array | None
    attrs: Mapping[str, Any]

    @property
    def units(self) -> int:
        return int(self.recurrent_kernel.shape[1])

    @property
    def output(self) -> Value:
        return next(iter(self.states))


def find_cells(scan: Scan, ctx: Context) -> list[OnnxCell]:
    """The first cell reads a sequence, and each other the output of the one before."""
    by_input = {cell.x: cell for h in scan.states if (cell := _gru(scan, h, ctx))}
    cells = [cell for x, cell in by_input.items() if x in scan.sequences][:1]
    if not cells:
        return [_lstm(cell) for cell in lstm_cells.find_cells(scan, ctx)]
    while (cell := by_input.get(cells[-1].output)) and cell.mask == cells[0].mask:
        cells.append(cell)
    return cells


def _lstm(cell: lstm_cells.Cell) -> OnnxCell:
    i, f, g, o = np.split(np.arange(cell.gates.width), 4)
    gates = cell.gates[np.concatenate([i, o, f, g])]
    peepholes = [cell.peepholes[gate].numpy() for gate in (0, 2, 1) if cell.peepholes]
    return OnnxCell(
        op="LSTM",
        x=cell.x,
        states={cell.new_h: cell.h, cell.new_c: cell.c},
        mask=cell.mask,
        kernel=gates.terms[cell.x].T,
        recurrent_kernel=gates.terms[cell.h.argument].T,
        bias=np.concatenate([gates.bias, np.zeros_like(gates.bias)]),
        peepholes=np.concatenate(peepholes) if peepholes else None,
        attrs={},
    )


def _interpolation(z: Expr, h: Expr, n: Expr) -> Expr:
    return z * h + (1 - z) * n


def _gru(scan: Scan, state: State, ctx: Context) -> OnnxCell | None:
    (mask, new), h = lstm_cells._update(scan, state), state.argument
    step = ctx.formula(new, _interpolation, h=h)
    if not step or (candidate := step["n"].source.node).op != "Tanh":
        return None
    update = _gate(scan, step["z"])
    if not update or h not in update.terms or len(update.terms) != 2:
        return None
    (x,) = update.terms.keys() - {h}
    for reset, of_x, of_h, is_reset_after in _candidates(scan, candidate.inputs[0].source, x, h):
        forms = (update, reset, of_x, of_h)
        operands = [set(form.terms) for form in forms[1:]]
        if operands == [{x, h}, {x}, {h}] and {f.width for f in forms} == {len(update.terms[h])}:
            zeros = np.zeros_like(update.bias)
            biases = [update.bias, reset.bias, of_x.bias, zeros, zeros, of_h.bias]
            return OnnxCell(
                op="GRU",
                x=x,
                states={new: state},
                mask=mask,
                kernel=np.hstack([form.terms[x] for form in (update, reset, of_x)]).T,
                recurrent_kernel=np.hstack([form.terms[h] for form in (update, reset, of_h)]).T,
                bias=np.concatenate(biases),
                peepholes=None,
                attrs={"linear_before_reset": int(is_reset_after)},
            )
    return None


def _candidates(
    scan: Scan, total: Value, x: Value, h: Value
) -> Iterator[tuple[Linear, Linear, Linear, bool]]:
    """Each reading of what a GRU's tanh takes: the reset gate, the products of x and of h, and
    whether the gate applies after the product."""
    for summand, product in lstm_cells._operands(total, *ops.ADDS):
        for gate, factor in lstm_cells._operands(product, "Mul"):
            reset, of_x, of_h = _gate(scan, gate), scan.linear(summand), scan.linear(factor)
            if reset and of_x and of_h:
                yield reset, of_x, of_h, True
    form = scan.linear(total)
    if form and x in form.terms and len(form.terms) == 2:
        (product,) = form.terms.keys() - {x}
        for gate, factor in lstm_cells._operands(product, "Mul"):
            if scan.origin(factor) is h and (reset := _gate(scan, gate)):
                of_h = Linear({h: form.terms[product]}, np.zeros_like(form.bias))
                yield reset, Linear({x: form.terms[x]}, form.bias), of_h, False


def _gate(scan: Scan, value: Value) -> Linear | None:
    """The form that `value` is the sigmoid of. TF1's cell splits its gates after the sigmoid."""
    match (value := value.source).node:
        case Node("Sigmoid", [x]):
            return scan.linear(x.source)
        case Node("Split", [axis, whole]) as split if axis.literal in (1, -1):
            if form := _gate(scan, whole):
                return form[np.split(np.arange(form.width), len(split.outputs))[value.index]]
    return None

"""Reads the step of a scan as the cells of ONNX's LSTM or GRU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import Context, Linear, Node, Value, ops
from graphrewrite.formulas import Expr, tanh
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.fusion._rnns import lstm_cells
from graphrewrite.passes.fusion._rnns.lstm_cells import Mask
from graphrewrite.passes.fusion._rnns.scans import Scan, State

_GateReader: TypeAlias = Callable[[Scan, Value], Linear | None]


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
    found = [_gru(scan, h, gate, ctx) for h in scan.states for gate in (_gate, _hard_gate)]
    found += [_hard_lstm(scan, h, c, ctx) for h, c in itertools.permutations(scan.states, 2)]
    by_input = {cell.x: cell for cell in found if cell}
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


def _new_c(c: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
    return f * c + i * tanh(g)


def _new_h(c: Expr, o: Expr) -> Expr:
    return o * tanh(c)


def _hard_lstm(scan: Scan, h: State, c: State, ctx: Context) -> OnnxCell | None:
    """One with hard sigmoids, which were the default of Keras before 2.3."""
    (mask, new_h), (c_mask, new_c) = (lstm_cells.masked_update(scan, state) for state in (h, c))
    output = ctx.formula(new_h, _new_h, c=new_c) if mask == c_mask else None
    if not output or not (update := ctx.formula(new_c, _new_c, c=c.argument)):
        return None
    i, f, o = (_hard_gate(scan, value) for value in (update["i"], update["f"], output["o"]))
    gates = [*filter(None, (i, f, scan.linear(update["g"]), o))]
    if len(gates) != 4 or len({(frozenset(gate.terms), gate.width) for gate in gates}) > 1:
        return None
    inputs, recurrent = gates[0].terms.keys() - {h.argument}, gates[0].terms.get(h.argument, ())
    if len(inputs) != 1 or len(recurrent) != gates[0].width:
        return None
    cell = lstm_cells.Cell(inputs.pop(), h, c, new_h, new_c, Linear.concat(gates), [], mask)
    return replace(_lstm(cell), attrs=_with_hard_gates("Tanh", "Tanh"))


def _with_hard_gates(*others: str) -> dict[str, Any]:
    """The slope and the offset of the hard sigmoid are part of the weights."""
    return {
        "activations": ["HardSigmoid", *others],
        "activation_alpha": [1.0],
        "activation_beta": [0.0],
    }


def _interpolation(z: Expr, h: Expr, n: Expr) -> Expr:
    return z * h + (1 - z) * n


def _gru(scan: Scan, state: State, gate: _GateReader, ctx: Context) -> OnnxCell | None:
    (mask, new), h = lstm_cells.masked_update(scan, state), state.argument
    step = ctx.formula(new, _interpolation, h=h)
    if not step or (candidate := step["n"].source.node).op != "Tanh":
        return None
    update = gate(scan, step["z"])
    if not update or h not in update.terms or len(update.terms) != 2:
        return None
    (x,) = update.terms.keys() - {h}
    for reset, of_x, of_h, is_reset_after in _candidates(
        scan, candidate.inputs[0].source, x, h, gate
    ):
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
                attrs={"linear_before_reset": int(is_reset_after)}
                | (_with_hard_gates("Tanh") if gate is _hard_gate else {}),
            )
    return None


def _candidates(
    scan: Scan, total: Value, x: Value, h: Value, read: _GateReader
) -> Iterator[tuple[Linear, Linear, Linear, bool]]:
    """Each reading of what a GRU's tanh takes: the reset gate, the products of x and of h, and
    whether the gate applies after the product."""
    for summand, product in lstm_cells.operand_pairs(total, *ops.ADDS):
        for gate, factor in lstm_cells.operand_pairs(product, "Mul"):
            reset, of_x, of_h = read(scan, gate), scan.linear(summand), scan.linear(factor)
            if reset and of_x and of_h:
                yield reset, of_x, of_h, True
    form = scan.linear(total)
    if form and x in form.terms and len(form.terms) == 2:
        (product,) = form.terms.keys() - {x}
        for gate, factor in lstm_cells.operand_pairs(product, "Mul"):
            if scan.origin(factor) is h and (reset := read(scan, gate)):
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


def _hard_gate(scan: Scan, value: Value) -> Linear | None:
    """The form that `value` clips to the range from 0 to 1."""
    match value.source.node:
        case Node("ClipByValue", [x, low, high]) | Node(
            "Maximum", [Value(Node("Minimum", [x, high])), low]
        ):
            bounds = [scan.invariants.get(each.source, each).literal for each in (low, high)]
            return scan.linear(x.source) if bounds == [0, 1] else None
    return None

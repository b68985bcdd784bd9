"""Recognizes the step of a scan as a stack of LSTM cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphrewrite import Context, Linear, Node, Tensor, Value, ops
from graphrewrite.formulas import Expr, sigmoid, tanh
from graphrewrite.passes.fusion._rnns.scans import Scan, State

_SELECTS = {"Select", "SelectV2"}


class Mask(NamedTuple):
    """A flag for each row, which is an element of a sequence."""

    flags: Value
    takes_step: bool  # The flag of a row that is not masked.


@dataclass(frozen=True)
class Cell:
    """A cell with sigmoid gates and tanh activations. Its values are those of the scan's body."""

    x: Value
    h: State
    c: State
    new_h: Value
    new_c: Value
    gates: Linear  # Input, forget, cell and output, as BlockLSTMV2 orders them.
    peepholes: list[Tensor]  # Of the input, forget and output gates; or none.
    mask: Mask | None  # A masked step keeps the old h and c.

    @property
    def units(self) -> int:
        return self.gates.width // 4


def resembles_lstm(scan: Scan) -> bool:
    """Whether a scan computes with several states. One that only holds an output does not count."""
    readers = ({node.op for node in state.argument.consumers} for state in scan.states)
    return sum(bool(found - _SELECTS) for found in readers) > 1


def find_cells(scan: Scan, ctx: Context) -> list[Cell]:
    """The first cell reads a sequence, and each other the output of the one before."""
    pairs = itertools.permutations(scan.states, 2)
    by_input = {cell.x: cell for h, c in pairs if (cell := _cell(scan, h, c, ctx))}
    cells = [cell for x, cell in by_input.items() if x in scan.sequences][:1]
    reason = "it is not one LSTM cell with sigmoid gates, tanh and a mask for whole steps"
    ctx.require(bool(cells), reason)
    while (cell := by_input.get(cells[-1].new_h)) and cell.mask == cells[0].mask:
        cells.append(cell)
    return cells


def selections(scan: Scan, value: Value) -> Iterator[tuple[Mask, Value, Value]]:
    """Both ways to read a Select of whole rows as `new if mask else old`."""
    if value.node.op not in _SELECTS:
        return
    flags, first, second = map(scan.origin, value.node.inputs)
    is_by_row = value.node.op == "Select" and len(scan.dims(flags) or ()) == 1
    match flags.node:
        case Node("Tile", [column, times]) if (times.literal or ())[:1] == (1,) and not is_by_row:
            flags = scan.origin(column)
        case Node("ExpandDims", [row, axis]) if axis.literal in (1, -1) and not is_by_row:
            if len(scan.dims(scan.origin(row)) or ()) == 1:
                flags, is_by_row = scan.origin(row), True
    if flags in scan.sequences and (is_by_row or (scan.dims(flags) or ())[1:] == (1,)):
        yield Mask(flags, True), first, second
        yield Mask(flags, False), second, first


def _new_c(c: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
    return sigmoid(f) * c + sigmoid(i) * tanh(g)


def _new_h(c: Expr, o: Expr) -> Expr:
    return sigmoid(o) * tanh(c)


def _cell(scan: Scan, h: State, c: State, ctx: Context) -> Cell | None:
    (mask, new_h), (c_mask, new_c) = masked_update(scan, h), masked_update(scan, c)
    output = ctx.formula(new_h, _new_h, c=new_c) if mask == c_mask else None
    if not output or not (update := ctx.formula(new_c, _new_c, c=c.argument)):
        return None
    (i, for_i), (f, for_f) = (_peephole(scan, update[name], c.argument) for name in "if")
    o, for_o = _peephole(scan, output["o"], new_c)
    gates = [*filter(None, map(scan.linear, [i, f, update["g"], o]))]
    if len(gates) != 4 or len({frozenset(gate.terms) for gate in gates}) > 1:
        return None
    inputs = [operand for operand in gates[0].terms if operand is not h.argument]
    if len(gates[0].terms) != 2 or len(inputs) != 1:
        return None
    units, peepholes = len(gates[0].terms[h.argument]), [*filter(None, (for_i, for_f, for_o))]
    if any(gate.width != units for gate in gates):
        return None
    if [weights.shape for weights in peepholes] not in ([], [(units,)] * 3):
        return None
    return Cell(inputs[0], h, c, new_h, new_c, Linear.concat(gates), peepholes, mask)


def masked_update(scan: Scan, state: State) -> tuple[Mask | None, Value]:
    """The mask on a state, if any, and the value that it takes in an unmasked step."""
    for mask, new, old in selections(scan, state.result):
        if old is state.argument:
            return mask, new
    return None, state.result


def _peephole(scan: Scan, gate: Value, c: Value) -> tuple[Value, Tensor | None]:
    """`z` and `w`, if the gate is `z + w * c` with constant weights; else the gate alone."""
    for z, product in operand_pairs(gate, *ops.ADDS):
        for weights, state in operand_pairs(product, "Mul"):
            if state is c and (tensor := scan.invariants.get(weights, weights).constant):
                return z, tensor
    return gate, None


def operand_pairs(value: Value, *names: str) -> Iterator[tuple[Value, ...]]:
    """Those of a commutative op, in both orders."""
    if value.node.op in names:
        yield from itertools.permutations(operand.source for operand in value.node.inputs)

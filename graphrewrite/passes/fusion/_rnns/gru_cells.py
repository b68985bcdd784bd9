"""Recognizes TF1's GRUCell in the step of a scan. One GRUBlockCell computes it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from graphrewrite import Builder, Context, DType, Linear, Node, Value, ops
from graphrewrite.passes.fusion._rnns.gates import interpolation
from graphrewrite.passes.fusion._rnns.scans import Scan


class GruCell(NamedTuple):
    x: Value
    h: Value
    weights: list[Value]  # Beside the loop, in the order of the op's inputs.


def find_gru_cells(scan: Scan, ctx: Context) -> dict[Value, GruCell]:
    """Each cell by its new state. Adds the weights."""
    sums = (node.outputs[0] for node in scan.body.find(*ops.ADDS))
    floats = (value for value in sums if value.dtype is DType.FLOAT32)
    return {value: cell for value in floats if (cell := _cell(scan, value, ctx))}


def _cell(scan: Scan, value: Value, ctx: Context) -> GruCell | None:
    found = interpolation(value, ctx)
    if not found or not (candidate := _product(scan, found["n"].node.inputs[0])):
        return None
    h, update = found["h"].source, _gate(scan, found["z"], ctx)
    for x, kept in itertools.permutations(candidate.terms):
        factors = [factor.source for factor in kept.node.inputs] if kept.node.op == "Mul" else []
        if h not in factors or not (reset := _gate(scan, factors[factors[0] is h], ctx)):
            continue
        if not update or not set(reset.terms) == set(update.terms) == {x, h}:
            continue
        if reset.width == update.width == candidate.width == len(update.terms[h]):
            gates, b = Linear.concat([reset, update]), Builder(scan.loop)
            pairs = (gates, h), (candidate, kept)
            kernels = [np.vstack([form.terms[x], form.terms[state]]) for form, state in pairs]
            return GruCell(x, h, [*map(b.constant, [*kernels, gates.bias, candidate.bias])])
    return None


def _gate(scan: Scan, value: Value, ctx: Context) -> Linear | None:
    """What goes into the Sigmoid that a value is, or is some columns of."""
    whole, index = ctx.selection(value) or (value, (slice(None), slice(None)))
    match index:
        case (rows, slice() as columns) if rows == slice(None) and whole.node.op == "Sigmoid":
            form = _product(scan, whole.node.inputs[0])
            return form and form[columns]
    return None


def _product(scan: Scan, value: Value) -> Linear | None:
    """A form of two concatenated operands. They have one batch size, which the op needs."""
    form = scan.linear(value)
    match [node.inputs[0].node for node in (form.nodes if form else ()) if node.op == "MatMul"]:
        case [Node("ConcatV2", [*parts, _])] if form and len(form.terms) == 2:
            return form if set(map(scan.origin, parts)) == set(form.terms) else None
    return None

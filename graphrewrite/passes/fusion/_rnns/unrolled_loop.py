"""Builds a scan anew, with the products of its inputs before the loop and several steps a round."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphrewrite import Builder, Call, Context, EditError, Node, Rules, Shape, Value
from graphrewrite.ir.types.attr_names import LOWERED
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.fusion._rnns.affine import Affine, side_by_side
from graphrewrite.passes.fusion._rnns.gates import (
    activate_before_split,
    interpolate_in_three_kernels,
)
from graphrewrite.passes.fusion._rnns.scans import Scan

_MAX_STEPS_PER_ROUND = 10
_MAX_NODES_PER_ROUND = 300


@dataclass(eq=False)
class _AffineGroup:
    """Affine values with the same operands. They are computed side by side, and then split."""

    values: list[Value]
    widths: list[int]
    form: Affine
    projections: list[Value] = field(default_factory=list)  # Its terms that precede the loop.
    bias: Value | None = None  # Unless a projection includes it.


class UnrolledLoop:
    """Adds the nodes that precede the loop. `run` adds the loop."""

    def __init__(self, scan: Scan, forms: dict[Value, Affine], ctx: Context) -> None:
        self.scan, self._ctx = scan, ctx
        needed = _needed_values(scan, forms)
        self._values = [v for node in scan.body.sorted() for v in node.outputs if v in needed]
        self._groups = _grouped([value for value in self._values if value in forms], forms)
        groups = list(dict.fromkeys(self._groups.values()))
        _check_gain(scan, groups, forms)

        b = Builder(scan.loop)
        self.count = scan.step_count(b)
        self._invariants = {old: new for old, new in scan.invariants.items() if old in needed}
        self._reads = {old: new for old, new in scan.sequences.items() if old in needed}
        # Each operand that the loop still multiplies has one matrix, for all the groups.
        self._readers: dict[Value, list[_AffineGroup]] = defaultdict(list)
        for group in groups:
            bias = group.form.bias if group.form.bias.any() else None
            for operand, matrix in group.form.terms.items():
                if operand in scan.sequences:
                    group.projections.append(_project(b, scan.sequences[operand], matrix, bias))
                    bias = None
                else:
                    self._readers[operand].append(group)
            group.bias = None if bias is None else b.constant(bias, name="bias")
        self._sequences = [*self._reads.values(), *(p for g in groups for p in g.projections)]
        self._matrices = {
            operand: b.constant(np.hstack([g.form.terms[operand] for g in readers]), name="kernel")
            for operand, readers in self._readers.items()
        }
        self._shapes = [ctx.shape(state.final) for state in scan.states]

    def run(self, b: Builder, *, lowered: bool) -> Sequence[Value]:
        """The final states and lists. If `lowered`, TensorFlow makes a TF1 loop of it."""
        scan = self.scan
        variables = [
            b.constant(np.int32(0)),
            *(state.initial for state in scan.states),
            *(write.initial for write in scan.writes),
        ]
        size = self._steps_per_round()
        variables = self._loop(b, variables, size, lowered)
        if size > 1 and (scan.length is None or scan.length % size):
            variables = self._loop(b, variables, 1, lowered)
        return variables[1:]

    def _steps_per_round(self) -> int:
        """Where the length is known, one that leaves no steps over is preferred."""
        length = self.scan.length
        most = min(_MAX_STEPS_PER_ROUND, max(_MAX_NODES_PER_ROUND // len(self._values), 1))
        if length is None:
            return (most + 1) // 2
        most = min(most, length)
        return next((size for size in range(most, most // 3, -1) if length % size == 0), most)

    def _loop(self, b: Builder, variables: list[Value], size: int, lowered: bool) -> list[Value]:
        last_start = b.Sub(self.count, size)
        shapes = [Shape(()), *self._shapes, *[Shape(())] * len(self.scan.writes)]
        finals = b.while_loop(
            lambda b, start, *_: b.LessEqual(start, last_start),
            functools.partial(self._round, size),
            variables,
            name="rnn",
            output_shapes=shapes,
            parallel_iterations=self.scan.loop.attrs["parallel_iterations"],
            **({LOWERED: True} if lowered else {}),
        )
        call = Call.of(finals[0].node)
        assert call is not None
        rules = Rules([activate_before_split, interpolate_in_three_kernels])
        rules.run(call.functions[1], self._ctx)
        return list(finals)

    def _round(self, size: int, b: Builder, start: Value, *carried: Value) -> list[Value]:
        scan = self.scan
        states, lists = list(carried[: len(scan.states)]), list(carried[len(scan.states) :])
        times = b.AddV2(start, np.arange(size, dtype=np.int32))
        elements = {s: b.Unpack(b.GatherV2(s, times, 0), num=size) for s in self._sequences}
        # An Identity brings a value from outside into the body.
        invariants = {old: b.Identity(new) for old, new in self._invariants.items()}
        for offset, time in enumerate(b.Unpack(times, num=size)):
            current = {sequence: parts[offset] for sequence, parts in elements.items()}
            values = invariants | dict.fromkeys(scan.counters, time)
            values |= {read: current[sequence] for read, sequence in self._reads.items()}
            values |= {state.argument: new for state, new in zip(scan.states, states, strict=True)}
            self._step(b, values, current)
            states = [values[state.result] for state in scan.states]
            for slot, write in enumerate(scan.writes):
                if write.keeps_all or offset == size - 1:
                    index = time if write.keeps_all else 0
                    lists[slot] = b.TensorListSetItem(lists[slot], index, values[write.item])
        return [b.AddV2(start, size), *states, *lists]

    def _step(self, b: Builder, values: dict[Value, Value], current: dict[Value, Value]) -> None:
        """Adds one step, and the counterpart of each value of the old body to `values`."""

        @functools.cache
        def products(operand: Value) -> dict[_AffineGroup, Value]:
            readers = self._readers[operand]
            product = b.MatMul(values[operand], self._matrices[operand])
            parts = _split(b, product, [group.form.width for group in readers])
            return dict(zip(readers, parts, strict=True))

        for value in self._values:
            if value in values:
                continue
            if group := self._groups.get(value):
                terms = [current[projection] for projection in group.projections]
                terms += [products(x)[group] for x in group.form.terms if x in self._readers]
                total = functools.reduce(b.AddV2, terms)
                total = b.AddV2(total, group.bias) if group.bias else total
                values.update(zip(group.values, _split(b, total, group.widths), strict=True))
            else:
                copy = self._copy(b, value.node, values)
                for old, new in zip(value.node.outputs, copy.outputs, strict=True):
                    values.setdefault(old, new)

    def _copy(self, b: Builder, node: Node, values: dict[Value, Value]) -> Node:
        inputs = {value: values[self.scan.origin(value)] for value in node.inputs}
        # Nothing in the body has effects, so its control edges order nothing that can be seen.
        controls = dict.fromkeys(node.control_inputs, ())
        return b.graph.copy([node], values=inputs, controls=controls)[node]


def _needed_values(scan: Scan, forms: dict[Value, Affine]) -> set[Value]:
    """What a step must have, given that products with the sequences precede the loop."""
    pending = [*(state.result for state in scan.states), *(write.item for write in scan.writes)]
    needed = set()
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value in forms:
            pending += [operand for operand in forms[value].terms if operand not in scan.sequences]
        elif value not in scan.sequences:
            pending += map(scan.origin, value.node.inputs)
    return needed


def _grouped(values: list[Value], forms: dict[Value, Affine]) -> dict[Value, _AffineGroup]:
    by_operands: dict[frozenset[Value], list[Value]] = defaultdict(list)
    for value in values:
        by_operands[frozenset(forms[value].terms)].append(value)
    groups: dict[Value, _AffineGroup] = {}
    for members in by_operands.values():
        parts = [forms[value] for value in members]
        group = _AffineGroup(members, [part.width for part in parts], side_by_side(parts))
        groups |= dict.fromkeys(members, group)
    return groups


def _check_gain(scan: Scan, groups: list[_AffineGroup], forms: dict[Value, Affine]) -> None:
    if not any(operand in scan.sequences for group in groups for operand in group.form.terms):
        raise EditError("it multiplies no input by constant float32 or float64 weights")
    old = [form for value, form in forms.items() if value.node.op == "MatMul"]
    if _weight_count([group.form for group in groups]) > _weight_count(old):
        raise EditError("it uses one product in several sums, each of which would repeat it")


def _weight_count(forms: list[Affine]) -> int:
    return sum(matrix.size for form in forms for matrix in form.terms.values())


def _project(b: Builder, sequence: Value, matrix: Array, bias: Array | None) -> Value:
    """`sequence @ matrix + bias` for all steps in one product."""
    rows = b.MatMul(b.Reshape(sequence, [-1, len(matrix)]), b.constant(matrix, name="kernel"))
    if bias is not None:
        rows = b.BiasAdd(rows, b.constant(bias, name="bias"))
    steps_and_batch = b.Slice(b.Shape(sequence), [0], [2])
    projected: Value = b.Reshape(rows, b.ConcatV2([steps_and_batch, [matrix.shape[1]]], 0))
    return projected


def _split(b: Builder, value: Value, widths: list[int]) -> Sequence[Value]:
    parts: Sequence[Value] = [value]
    if len(set(widths)) > 1:
        parts = b.SplitV(value, np.array(widths, np.int32), 1, num_split=len(widths))
    elif len(widths) > 1:
        parts = b.Split(1, value, num_split=len(widths))
    return parts
